//! A tunnel's settings, as the cores use them. A change makes a new plan, which takes over from the
//! old one all that has a history: paths, learned addresses and sequence numbers.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Instant;

use super::esp::{self, Cipher, Inbound, Outbound};
use super::path::Path;
use super::wire::{Udp, Vxlan};
use super::{TunnelConfig, TunnelError, Underlay};
use crate::fdb::{Fdb, Key, Licence, Sighting};
use crate::frame::{ADDRESS_BYTES, ETHERNET_BYTES};
use crate::port::Queues;
use crate::table::PortId;
use crate::vlan::{ID_MASK, is_tag};
use crate::{MacAddr, Port, Reason, Switch};

pub(super) struct Peer {
    pub(super) path: Arc<Path>,
    /// In the order in which they are used up.
    pub(super) outbound: Vec<Outbound>,
    pub(super) inbound: Vec<Inbound>,
}

pub(super) struct Plan {
    switch: Switch,
    pub(super) queues: Arc<Queues>,
    pub(super) vni: u32,
    /// With VXLAN's UDP port.
    pub(super) local: SocketAddr,
    plain: Underlay,
    protected: Option<Underlay>,
    pub(super) cipher: Option<Cipher>,
    /// By address.
    pub(super) peers: Vec<Peer>,
    /// Which peer has which address. Each stands where a switch's table has a port.
    stations: Arc<Fdb>,
    max_macs: u32,
    /// The switch's, as last seen.
    ageing: AtomicU32,
    pub(super) mtu: u16,
}

/// The switch's clock, read once for a burst.
#[derive(Clone, Copy, Default)]
pub(super) struct Time {
    pub(super) second: u32,
    /// Addresses from before this second have aged.
    oldest: u32,
}

impl Plan {
    pub(super) fn new(
        port: &Port,
        config: &TunnelConfig<'_>,
        old: Option<&Self>,
    ) -> Result<Self, TunnelError> {
        config.check()?;
        let (local, mut addresses) = (config.underlay.binding().address(), config.peers.clone());
        addresses.sort_unstable();
        let protected = config.esp.map(|(underlay, _)| underlay.clone());
        let carrier = protected.as_ref().unwrap_or(config.underlay);

        let mut peers = Vec::new();
        for &address in &addresses {
            let same = old.filter(|old| old.carrier().is(carrier));
            let path = match same.and_then(|old| Some(&old.peers[old.find(address)?])) {
                Some(peer) => peer.path.clone(),
                None => Path::open(carrier, address)
                    .map_err(TunnelError::of("opening a socket"))?
                    .into(),
            };
            if path.is_loop() {
                return Err(TunnelError::Peer {
                    peer: address,
                    cause: "it is this host's own address",
                });
            }
            peers.push(Peer { path, outbound: Vec::new(), inbound: Vec::new() });
        }
        if let Some((_, esp)) = &config.esp {
            esp::give_keys(esp, local.ip(), &mut peers, old.map_or(&[], |old| &old.peers))?;
        }

        let max_macs = port.switch.table().port(port.id).map_or(0, |own| own.config.max_macs);
        let has_same_peers =
            |old: &&Self| old.peers.iter().map(Peer::ip).eq(addresses.iter().copied());
        let stations = match old.filter(has_same_peers).filter(|old| old.max_macs == max_macs) {
            Some(old) => old.stations.clone(),
            None => {
                let stations = Fdb::new(max_macs);
                stations.reconfigure(0, peers.len(), |_, _| false);
                stations.into()
            }
        };
        Ok(Self {
            switch: port.switch.clone(),
            queues: port.queues.clone(),
            vni: config.vni,
            local,
            plain: config.underlay.clone(),
            protected,
            cipher: config.esp.map(|(_, esp)| esp.cipher),
            peers,
            stations,
            max_macs,
            ageing: port.switch.table().ageing.into(),
            mtu: port.mtu(),
        })
    }

    pub(super) fn underlays(&self) -> impl Iterator<Item = &Underlay> {
        std::iter::once(&self.plain).chain(&self.protected)
    }

    fn carrier(&self) -> &Underlay {
        self.protected.as_ref().unwrap_or(&self.plain)
    }

    #[inline]
    pub(super) fn find(&self, address: IpAddr) -> Option<usize> {
        self.peers.binary_search_by_key(&address, Peer::ip).ok()
    }

    #[inline]
    pub(super) fn count(&self, reason: Reason, frames: u64) {
        self.queues.events.dropped(reason, frames);
    }

    /// The length of the datagram that carries a frame of `len` bytes.
    #[inline]
    pub(super) fn wrapped_len(&self, len: usize) -> usize {
        let len = size_of::<Vxlan>() + len;
        self.cipher.map_or(len, |cipher| cipher.sealed_len(size_of::<Udp>() + len))
    }

    /// The largest payload of an untagged frame that reaches `peer`, if that is known.
    pub(super) fn mtu_to(&self, peer: &Peer) -> Option<usize> {
        let room = peer.path.room()?;
        let room = self.cipher.map_or(room, |c| c.capacity(room).saturating_sub(size_of::<Udp>()));
        Some(room.saturating_sub(size_of::<Vxlan>() + ETHERNET_BYTES))
    }

    pub(super) fn follow_switch(&self) {
        self.ageing.store(self.switch.table().ageing, Relaxed);
    }

    #[inline]
    pub(super) fn time(&self, now: Instant) -> Time {
        let second = self.switch.second(now);
        Time { second, oldest: second.saturating_sub(self.ageing.load(Relaxed)) }
    }

    #[inline]
    fn sighting(&self, key: Key) -> Option<Sighting> {
        let index = self.stations.index();
        index.find(key, index.approach(key))
    }

    /// The peer that has a frame's destination, unless it is to be flooded.
    #[inline]
    pub(super) fn route(&self, frame: &[u8], time: Time) -> Option<usize> {
        let seen = self.sighting(station(frame, 0)?)?;
        (seen.second() >= time.oldest).then_some(seen.port().into())
    }

    /// Notes that `peer` has a frame's source.
    #[inline]
    pub(super) fn learn(&self, frame: &[u8], peer: usize, time: Time) {
        let (Some(key), Ok(peer)) = (station(frame, ADDRESS_BYTES / 2), PortId::try_from(peer))
        else {
            return;
        };
        let here = Sighting::new(peer, time.second);
        if self.sighting(key) != Some(here) && key.mac().is_station() {
            let licence = Licence { generation: 0, max_macs: self.max_macs, oldest: time.oldest };
            self.stations.learn(key, here, &licence);
        }
    }

    /// How many addresses each peer is known to have.
    pub(super) fn census(&self, time: Time) -> Vec<usize> {
        let mut counts = vec![0; self.peers.len()];
        for (_, seen) in self.stations.entries() {
            counts[usize::from(seen.port())] += usize::from(seen.second() >= time.oldest);
        }
        counts
    }
}

impl Peer {
    #[inline]
    pub(super) fn ip(&self) -> IpAddr {
        self.path.peer.ip()
    }
}

/// The address at `offset`, in the VLAN of the frame's outer tag.
#[inline]
fn station(frame: &[u8], offset: usize) -> Option<Key> {
    let word = |at: usize| Some(u16::from_be_bytes(*frame.get(at..)?.first_chunk()?));
    let vlan = if is_tag(word(ADDRESS_BYTES)?) { word(ETHERNET_BYTES)? & ID_MASK } else { 0 };
    Some(Key::new(MacAddr::from(*frame.get(offset..)?.first_chunk::<6>()?), vlan))
}
