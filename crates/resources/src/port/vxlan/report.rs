//! Tunnels and their peers in `status`.

use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use super::super::report;
use super::{Carrier, EspCipher, Served, VxlanSpec};
use crate::Context;
use control_api::tables::{Rows, or_dash, table};

#[derive(Deserialize, Serialize)]
struct TunnelStatus {
    vni: u32,
    local: String,
    udp_port: u16,
    /// These three are null without ESP.
    cipher: Option<String>,
    esn: Option<bool>,
    esp_over: Option<String>,
    peers: Vec<PeerStatus>,
}

#[derive(Deserialize, Serialize)]
struct PeerStatus {
    address: String,
    /// The largest that a guest's may be.
    mtu: Option<usize>,
    macs: usize,
    frames_in: u64,
    frames_out: u64,
    spi_out: Option<u32>,
    spis_in: Vec<u32>,
    packets_left: Option<u64>,
    has_second_record: Option<bool>,
}

pub(super) fn status(spec: &VxlanSpec, cx: &Context) -> Json {
    let peers = match cx.own() {
        Some(Served::Tunnel(own)) => own.tunnel.status().peers,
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
    report::status(&spec.wiring(), cx, why_down.map(Into::into), json!(own))
}

/// What a tunnel is attached by, in the table of ports.
pub(crate) fn place(port: &Json) -> Option<String> {
    let TunnelStatus { vni, cipher, .. } = TunnelStatus::deserialize(port).ok()?;
    Some(format!("VNI {vni}, {}", cipher.as_deref().unwrap_or("not encrypted")))
}

pub(crate) fn peers_table(rows: &Rows) -> String {
    let peers = rows.each().flat_map(|(name, port): (String, Json)| {
        let peers = TunnelStatus::deserialize(&port).map(|tunnel| tunnel.peers);
        peers.into_iter().flatten().map(move |peer| {
            [
                name.clone(),
                peer.address,
                or_dash(peer.mtu),
                peer.macs.to_string(),
                peer.frames_in.to_string(),
                peer.frames_out.to_string(),
                or_dash(peer.spi_out.map(|spi| format!("{spi:#x}"))),
            ]
        })
    });
    table(["TUNNEL", "PEER", "MTU", "MACS", "FRAMES IN", "FRAMES OUT", "SPI OUT"], peers)
}
