//! Frames to the peers: wrapped one after another in a buffer, sealed together, and sent together.

use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use arrayvec::ArrayVec;
use zerocopy::IntoBytes;

use super::TunnelError;
use super::esp::{Outbound, Sealer, Unsealed};
use super::table::{Time, TunnelTable};
use super::wire::{Udp, Vxlan};
use crate::frame::BURST;
use crate::{Packet, Reason, Sink};

/// The buffer holds a burst of ordinary frames, and stays in the cache.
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

/// A tunnel's sink. It takes no offloads, since no kernel would finish them inside our datagrams.
pub(super) struct Sender {
    table: Arc<TunnelTable>,
    buffer: Vec<u8>,
    staged: ArrayVec<Staged, BURST>,
    sealer: Sealer,
    /// Wakes the task that reserves more sequence numbers.
    top_up: Waker,
    time: Time,
}

impl Sender {
    pub(super) fn new(table: Arc<TunnelTable>, top_up: Waker) -> Result<Self, TunnelError> {
        let (buffer, staged) = (vec![0; BUFFER_BYTES], ArrayVec::new());
        Ok(Self { table, buffer, staged, sealer: Sealer::new()?, top_up, time: Time::default() })
    }

    fn used(&self) -> usize {
        self.staged.last().map_or(0, |last| last.place.end)
    }

    #[inline]
    fn stage(&mut self, packet: &Packet<'_>, nth: usize) -> Result<(), Reason> {
        let len = self.table.wrapped_len(packet.size());
        if self.staged.is_full() || self.used() + len > BUFFER_BYTES {
            self.flush();
        }
        let (table, peer, place) =
            (&*self.table, &self.table.peers[nth], self.used()..self.used() + len);
        peer.path.check_fit(len, self.time.second)?;
        let datagram = self.buffer.get_mut(place.clone()).ok_or(Reason::TooBig)?;
        let wrap = |bytes: &mut [u8]| {
            let (header, frame) = bytes.split_at_mut(size_of::<Vxlan>());
            header.copy_from_slice(Vxlan::new(table.vni).as_bytes());
            packet.read(frame);
        };
        let payload = size_of::<Udp>() + size_of::<Vxlan>() + packet.size();
        let (key, sequence) = if let Some(cipher) = table.cipher {
            let inner = &mut datagram[cipher.header_len()..][..payload];
            wrap(&mut inner[size_of::<Udp>()..]);
            Udp::write(inner, table.local.port(), [table.local.ip(), peer.ip()])
                .ok_or(Reason::TooBig)?;
            Outbound::next(&peer.outbound, &self.top_up).ok_or(Reason::NoSequence)?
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
        for nth in 1..self.table.peers.len() {
            let copy = self.stage(packet, nth);
            if let Err(reason) = outcome.and(copy) {
                self.table.count(reason, 1);
            }
            outcome = outcome.or(copy);
        }
        outcome
    }

    fn flush(&mut self) {
        let table = &*self.table;
        if table.cipher.is_some() {
            let (mut rest, mut packets) = (&mut self.buffer[..], ArrayVec::<_, BURST>::new());
            for &Staged { peer, ref place, key, sequence, payload } in &self.staged {
                let packet;
                (packet, rest) = rest.split_at_mut(place.len());
                let association = &table.peers[peer].outbound[key].association;
                packets.push(Unsealed { association, sequence, payload, packet });
            }
            if self.sealer.seal(&mut packets).is_err() {
                table.count(Reason::Broken, packets.len() as u64);
                return self.staged.clear();
            }
        }
        self.staged.sort_unstable_by_key(|staged| (staged.peer, staged.place.start));
        for own in self.staged.chunk_by(|a, b| a.peer == b.peer) {
            let places: ArrayVec<_, BURST> = own.iter().map(|one| one.place.clone()).collect();
            let lost = |reason, frames| table.count(reason, frames);
            table.peers[own[0].peer].path.send(&self.buffer, &places, self.time.second, &lost);
        }
        self.staged.clear();
    }
}

impl Sink for Sender {
    fn begin(&mut self, _: usize) {
        self.time = self.table.time(Instant::now());
    }

    #[inline]
    fn put(&mut self, packet: &Packet<'_>) -> Result<(), Reason> {
        match self.table.route(packet.head(), self.time) {
            Some(peer) => self.stage(packet, peer),
            None => self.flood(packet),
        }
    }

    fn end(&mut self) {
        self.flush();
    }
}
