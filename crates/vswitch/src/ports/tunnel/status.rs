//! A tunnel's status and warnings.

use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::esp::Outbound;
use super::table::{Peer, Time, TunnelTable};

/// A peer with fewer packets left than this is warned of. It is a quarter of a 32-bit key's.
const FEW_PACKETS: u64 = 1 << 30;

/// A tunnel, at one moment.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TunnelStatus {
    /// The peers, sorted by address.
    pub peers: Vec<PeerStatus>,
    /// The problems that need attention, each with its remedy.
    pub warnings: Vec<String>,
}

/// One of a tunnel's peers, at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PeerStatus {
    /// The peer's address.
    pub address: IpAddr,
    /// The largest payload of an untagged frame that reaches the peer. `None` if there is no route.
    pub mtu: Option<usize>,
    /// How many MAC addresses the peer is known to have.
    pub macs: usize,
    /// Frames received from the peer.
    pub frames_in: u64,
    /// Frames sent to the peer.
    pub frames_out: u64,
    /// With ESP, the SPI of packets to the peer, unless all of its keys are used up.
    pub spi_out: Option<u32>,
    /// With ESP, the SPIs that are accepted from the peer.
    pub spis_in: Vec<u32>,
    /// With ESP, how many more packets the peer's keys can send.
    pub packets_left: Option<u64>,
    /// With ESP, whether the peer's keys have second records.
    pub has_second_record: Option<bool>,
}

impl TunnelStatus {
    pub(super) fn of(table: &TunnelTable) -> Self {
        table.peers.iter().for_each(|peer| peer.path.measure());
        let time = table.time(Instant::now());
        let describe = |(peer, macs): (&Peer, usize)| PeerStatus {
            address: peer.ip(),
            mtu: table.mtu_to(peer),
            macs,
            frames_in: peer.path.frames_in.load(Relaxed),
            frames_out: peer.path.frames_out.load(Relaxed),
            spi_out: peer.outbound.iter().find(|key| key.left() > 0).map(|key| key.association.spi),
            spis_in: peer.inbound.iter().map(|key| key.association.spi).collect(),
            packets_left: packets_left(peer),
            has_second_record: peer.outbound.first().map(|key| key.counter.has_second_record()),
        };
        let peers = table.peers.iter().zip(table.macs_by_peer(time)).map(describe).collect();
        Self { peers, warnings: warnings(table, time) }
    }
}

fn packets_left(peer: &Peer) -> Option<u64> {
    (!peer.outbound.is_empty()).then(|| peer.outbound.iter().map(Outbound::left).sum())
}

/// A warning's words stay the same for as long as its cause does, so that it is logged once.
pub(super) fn warnings(table: &TunnelTable, time: Time) -> Vec<String> {
    let mut all = Vec::new();
    for peer in &table.peers {
        let (ip, path) = (peer.ip(), &peer.path);
        if let Some(error) = path.error(time.second) {
            all.push(format!("cannot send to {ip}: {error}; check the host's routes and firewall"));
        }
        if let Some((outer, inner)) = path.mtu().zip(table.mtu_to(peer))
            && path.too_big.is_recent(time.second)
        {
            all.push(format!(
                "frames were too big for the path to {ip}, whose MTU is {outer}; give guests an \
                 MTU of {inner} ({} with a VLAN tag), or raise the path's",
                inner.saturating_sub(crate::vlan::TAG_BYTES)
            ));
        }
        match packets_left(peer) {
            Some(0) => all.push(format!(
                "the keys to {ip} have no sequence numbers left, so nothing is sent; add a new key"
            )),
            Some(..FEW_PACKETS) => {
                all.push(format!(
                    "the keys to {ip} are running out of sequence numbers; add a new key"
                ));
            }
            _ => {}
        }
        all.extend(peer.outbound.iter().filter_map(|key| key.counter.failure()));
        for key in &peer.inbound {
            all.extend(key.guard.failure());
            if key.guard.is_failing() {
                all.push(format!(
                    "packets from {ip} with SPI {:#x} keep being refused; check that both ends have \
                     the same key, cipher and esn, and replace the key if that end has started its \
                     sequence numbers afresh",
                    key.association.spi
                ));
            }
        }
    }
    all
}
