//! Tunnels and their peers in `status`.

use super::super::{AnyPort, report};
use super::{Carrier, EspCipher, OpenTunnel, VxlanSpec};
use crate::Context;
use control_api::status::{Details, PeerStatus, PortStatus, TunnelStatus};

pub(super) fn status(spec: &VxlanSpec, cx: &Context) -> Details {
    let peers = match AnyPort::own_as::<OpenTunnel>(cx) {
        Some(own) => own.tunnel.status().peers,
        _ => Vec::new(),
    };
    let why_down = match () {
        () if peers.iter().all(|peer| peer.mtu.is_none()) => Some("it has no route to any peer"),
        () if peers.iter().all(|peer| peer.packets_left == Some(0)) => Some("its keys are used up"),
        () => None,
    };
    let peers = peers.into_iter().map(|peer| PeerStatus {
        address: peer.address.to_string(),
        mtu: peer.mtu,
        macs: peer.macs,
        frames_in: peer.frames_in,
        frames_out: peer.frames_out,
        spi_out: peer.spi_out,
        spis_in: peer.spis_in,
        packets_left: peer.packets_left,
        has_second_record: peer.has_second_record,
    });
    let esp = spec.key_file.as_ref();
    let own = TunnelStatus {
        vni: spec.vni.0,
        local: spec.local().to_string(),
        udp_port: spec.udp_port.0,
        cipher: esp.map(|_| spec.cipher.unwrap_or(EspCipher::Gcm).word().into()),
        esn: esp.map(|_| spec.esn != Some(false)),
        esp_over: esp.map(|_| spec.esp_over.unwrap_or(Carrier::Udp).word().into()),
        peers: peers.collect(),
    };
    PortStatus { tunnel: Some(own), ..report::status(&spec.wiring(), cx, why_down.map(Into::into)) }
        .into()
}
