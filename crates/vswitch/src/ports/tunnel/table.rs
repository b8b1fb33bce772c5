//! A tunnel's settings, as the cores use them. A change makes a new table, which takes over from the
//! old one all that has a history: paths, learned addresses and sequence numbers.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Instant;

use zeroize::Zeroizing;

use super::esp::{self, Cipher, Inbound, Outbound};
use super::path::Path;
use super::wire::{Udp, Vxlan};
use super::{TunnelConfig, TunnelError, TunnelState, Underlay};
use crate::fdb::{Fdb, FdbValue, Key, LearnPolicy};
use crate::frame::{ADDRESS_BYTES, ETHERNET_BYTES};
use crate::port::Queues;
use crate::table::PortId;
use crate::vlan::{ID_MASK, is_tag};
use crate::{MacAddr, Port, Reason, Saved, SavedMacs, Switch};

pub(super) struct Peer {
    pub(super) path: Arc<Path>,
    /// In the order in which they are used up.
    pub(super) outbound: Vec<Outbound>,
    pub(super) inbound: Vec<Inbound>,
}

pub(super) struct TunnelTable {
    switch: Switch,
    pub(super) queues: Arc<Queues>,
    pub(super) vni: u32,
    /// The local address, with VXLAN's UDP port.
    pub(super) local: SocketAddr,
    plain: Underlay,
    protected: Option<Underlay>,
    pub(super) cipher: Option<Cipher>,
    /// The text of the keys in use, for a process that takes over.
    pub(super) key_lines: Zeroizing<Vec<u8>>,
    /// Sorted by address.
    pub(super) peers: Vec<Peer>,
    /// Which peer has which MAC address. A peer's index takes the place of a port's.
    macs: Arc<Fdb>,
    max_macs: u32,
    /// The switch's ageing time, as last seen.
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

impl TunnelTable {
    pub(super) fn new(
        port: &Port,
        config: &TunnelConfig<'_>,
        old: Option<&Self>,
        saved: Option<&Saved<TunnelState>>,
    ) -> Result<Self, TunnelError> {
        config.check()?;
        let (local, mut addresses) = (config.underlay.binding().address(), config.peers.clone());
        addresses.sort_unstable();
        let protected = config.esp.map(|(underlay, _)| underlay.clone());
        let carrier = protected.as_ref().unwrap_or(config.underlay);

        let mut peers = Vec::new();
        for &address in &addresses {
            let same = old.filter(|old| old.carrier().is(carrier));
            let old_path = same.and_then(|old| Some(old.peers[old.find(address)?].path.clone()));
            let socket = saved.and_then(|saved| Some(saved.fd(*saved.state.peers.get(&address)?)));
            let is_adopted = socket.is_some();
            let path = match (old_path, socket) {
                (Some(path), _) => Ok(path),
                (None, Some(socket)) => {
                    socket.map(|it| Path::on(it.into(), carrier, address).into())
                }
                (None, None) => Path::open(carrier, address).map(Arc::new),
            };
            let path = path.map_err(TunnelError::of("opening a socket"))?;
            if !is_adopted && path.is_loop() {
                let cause = "it is this host's own address";
                return Err(TunnelError::Peer { peer: address, cause });
            }
            peers.push(Peer { path, outbound: Vec::new(), inbound: Vec::new() });
        }
        let old_peers = old.map_or(&[][..], |old| &old.peers);
        let assign = |(_, esp)| esp::assign_keys(&esp, local.ip(), &mut peers, old_peers, saved);
        let key_lines = config.esp.map(assign).transpose()?.unwrap_or_default();

        let max_macs = port.switch.table().port(port.id).map_or(0, |own| own.config.max_macs);
        let has_same_peers =
            |old: &&Self| old.peers.iter().map(Peer::ip).eq(addresses.iter().copied());
        let macs = match old.filter(has_same_peers).filter(|old| old.max_macs == max_macs) {
            Some(old) => old.macs.clone(),
            None => {
                let macs = Fdb::new(max_macs);
                macs.reconfigure(0, peers.len(), |_, _| false);
                macs.into()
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
            key_lines,
            peers,
            macs,
            max_macs,
            ageing: port.switch.table().ageing.into(),
            mtu: port.mtu(),
        })
    }

    pub(super) fn underlays(&self) -> impl Iterator<Item = &Underlay> {
        std::iter::once(&self.plain).chain(&self.protected)
    }

    pub(super) fn outbound(&self) -> impl Iterator<Item = &Outbound> {
        self.peers.iter().flat_map(|peer| &peer.outbound)
    }

    pub(super) fn inbound(&self) -> impl Iterator<Item = &Inbound> {
        self.peers.iter().flat_map(|peer| &peer.inbound)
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
    fn lookup(&self, key: Key) -> Option<FdbValue> {
        let index = self.macs.index();
        index.find(key, index.prefetch(key))
    }

    /// The peer that has a frame's destination, unless it is to be flooded.
    #[inline]
    pub(super) fn route(&self, frame: &[u8], time: Time) -> Option<usize> {
        let seen = self.lookup(mac_key(frame, 0)?)?;
        (seen.second() >= time.oldest).then_some(seen.port().into())
    }

    /// Notes that `peer` has a frame's source.
    #[inline]
    pub(super) fn learn(&self, frame: &[u8], peer: usize, time: Time) {
        let (Some(key), Ok(peer)) = (mac_key(frame, ADDRESS_BYTES / 2), PortId::try_from(peer))
        else {
            return;
        };
        let here = FdbValue::new(peer, time.second);
        if self.lookup(key) != Some(here) && key.mac().is_station() {
            let policy =
                LearnPolicy { generation: 0, max_macs: self.max_macs, oldest: time.oldest };
            self.macs.learn(key, here, &policy);
        }
    }

    pub(super) fn save_macs(&self) -> SavedMacs {
        let Time { second, oldest } = self.time(Instant::now());
        let name = |peer| Some(self.peers.get(usize::from(peer))?.ip().to_string());
        self.macs.save((oldest, second), name)
    }

    pub(super) fn restore_macs(&self, saved: &SavedMacs) {
        let Time { second, oldest } = self.time(Instant::now());
        let policy = LearnPolicy { generation: 0, max_macs: self.max_macs, oldest };
        for (id, peer) in (0..).zip(&self.peers) {
            if let Some(macs) = saved.0.get(&peer.ip().to_string()) {
                self.macs.restore(macs, (id, second), &policy, |_| true);
            }
        }
    }

    /// How many addresses each peer is known to have.
    pub(super) fn macs_by_peer(&self, time: Time) -> Vec<usize> {
        let mut counts = vec![0; self.peers.len()];
        for (_, seen) in self.macs.entries() {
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
fn mac_key(frame: &[u8], offset: usize) -> Option<Key> {
    let word = |at: usize| Some(u16::from_be_bytes(*frame.get(at..)?.first_chunk()?));
    let vlan = if is_tag(word(ADDRESS_BYTES)?) { word(ETHERNET_BYTES)? & ID_MASK } else { 0 };
    Some(Key::new(MacAddr::from(*frame.get(offset..)?.first_chunk::<6>()?), vlan))
}
