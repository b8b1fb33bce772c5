//! Frames to the peers: wrapped one after another in a buffer, sealed together, and sent together.

use std::ops::Range;
use std::sync::Arc;
use std::thread::Thread;
use std::time::Instant;

use arrayvec::ArrayVec;
use zerocopy::IntoBytes;

use super::TunnelError;
use super::esp::{Outbound, Sealer, Unsealed};
use super::plan::{Plan, Time};
use super::wire::{Udp, Vxlan};
use crate::frame::BURST;
use crate::{Packet, Reason, Sink};

/// Holds a burst of ordinary frames, and stays in the cache.
const BUFFER_BYTES: usize = 128 << 10;

/// A datagram that waits in the buffer.
struct Staged {
    peer: usize,
    place: Range<usize>,
    /// With ESP: which of the peer's keys it is for, its sequence number, and its payload's length.
    key: usize,
    sequence: u64,
    payload: usize,
}

/// It takes no offloads, since no kernel would finish them inside our datagrams.
pub(super) struct Sender {
    plan: Arc<Plan>,
    buffer: Vec<u8>,
    staged: ArrayVec<Staged, BURST>,
    sealer: Sealer,
    /// Reserves more sequence numbers when it is woken.
    keeper: Thread,
    time: Time,
}

impl Sender {
    pub(super) fn new(plan: Arc<Plan>, keeper: Thread) -> Result<Self, TunnelError> {
        let (buffer, staged) = (vec![0; BUFFER_BYTES], ArrayVec::new());
        Ok(Self { plan, buffer, staged, sealer: Sealer::new()?, keeper, time: Time::default() })
    }

    fn used(&self) -> usize {
        self.staged.last().map_or(0, |last| last.place.end)
    }

    #[inline]
    fn stage(&mut self, packet: &Packet<'_>, nth: usize) -> Result<(), Reason> {
        let len = self.plan.wrapped_len(packet.size());
        if self.staged.is_full() || self.used() + len > BUFFER_BYTES {
            self.flush();
        }
        let (plan, peer, place) =
            (&*self.plan, &self.plan.peers[nth], self.used()..self.used() + len);
        peer.path.check_fit(len, self.time.second)?;
        let datagram = self.buffer.get_mut(place.clone()).ok_or(Reason::TooBig)?;
        let wrap = |bytes: &mut [u8]| {
            let (header, frame) = bytes.split_at_mut(size_of::<Vxlan>());
            header.copy_from_slice(Vxlan::new(plan.vni).as_bytes());
            packet.read(frame);
        };
        let payload = size_of::<Udp>() + size_of::<Vxlan>() + packet.size();
        let (key, sequence) = if let Some(cipher) = plan.cipher {
            let inner = &mut datagram[cipher.header_len()..][..payload];
            wrap(&mut inner[size_of::<Udp>()..]);
            Udp::write(inner, plan.local.port(), [plan.local.ip(), peer.ip()])
                .ok_or(Reason::TooBig)?;
            Outbound::next(&peer.outbound, &self.keeper).ok_or(Reason::NoSequence)?
        } else {
            wrap(datagram);
            (0, 0)
        };
        self.staged.push(Staged { peer: nth, place, key, sequence, payload });
        Ok(())
    }

    /// Succeeds if any peer is to get its copy. Each copy that is not made counts as a drop.
    fn flood(&mut self, packet: &Packet<'_>) -> Result<(), Reason> {
        let mut outcome = self.stage(packet, 0);
        for nth in 1..self.plan.peers.len() {
            let copy = self.stage(packet, nth);
            if let Err(reason) = outcome.and(copy) {
                self.plan.count(reason, 1);
            }
            outcome = outcome.or(copy);
        }
        outcome
    }

    fn flush(&mut self) {
        let plan = &*self.plan;
        if plan.cipher.is_some() {
            let (mut rest, mut packets) = (&mut self.buffer[..], ArrayVec::<_, BURST>::new());
            for &Staged { peer, ref place, key, sequence, payload } in &self.staged {
                let packet;
                (packet, rest) = rest.split_at_mut(place.len());
                let association = &plan.peers[peer].outbound[key].association;
                packets.push(Unsealed { association, sequence, payload, packet });
            }
            if self.sealer.seal(&mut packets).is_err() {
                plan.count(Reason::Broken, packets.len() as u64);
                return self.staged.clear();
            }
        }
        self.staged.sort_unstable_by_key(|staged| (staged.peer, staged.place.start));
        for own in self.staged.chunk_by(|a, b| a.peer == b.peer) {
            let places: ArrayVec<_, BURST> = own.iter().map(|one| one.place.clone()).collect();
            let lost = |reason, frames| plan.count(reason, frames);
            plan.peers[own[0].peer].path.send(&self.buffer, &places, self.time.second, &lost);
        }
        self.staged.clear();
    }
}

impl Sink for Sender {
    fn begin(&mut self, _: usize) {
        self.time = self.plan.time(Instant::now());
    }

    #[inline]
    fn put(&mut self, packet: &Packet<'_>) -> Result<(), Reason> {
        match self.plan.route(packet.head(), self.time) {
            Some(peer) => self.stage(packet, peer),
            None => self.flood(packet),
        }
    }

    fn end(&mut self) {
        self.flush();
    }
}
