//! A packed ring's log: the used position, and a copy of each descriptor in flight, since the
//! ring's own are overwritten when a later chain completes first.

use guest_mem::GuestAddr;

use super::{
    DESCRIPTOR_ADDRESS, DESCRIPTOR_REST, InflightLog, NEXT, ORDER, PROGRESS, field, get, set,
};
use crate::descriptor::Descriptor;
use crate::packed::Cursor;
use crate::{Chain, Position, QueueConfig, RingError};

#[derive(Debug)]
pub(crate) struct PackedLog {
    log: InflightLog,
    order: u64,
    /// Entries not in use, one for each vacant place in the ring. The last is taken first.
    free: Vec<u16>,
    /// Our own copy of the entries' links.
    next: Vec<u16>,
    /// Chains to pop again, as first entry and length, oldest last.
    replay: Vec<(u16, u16)>,
}

impl PackedLog {
    /// Opens the log, and returns with it the used position and the number of descriptors in flight.
    /// `position` counts only if the log is new. `is_on_offer` tells whether a place in the ring
    /// still holds what the driver put there.
    pub(crate) fn open(
        log: &InflightLog,
        config: &QueueConfig,
        position: Option<Position>,
        is_on_offer: impl Fn(Cursor) -> bool,
    ) -> Result<(Self, Cursor, u16), RingError> {
        let size = config.size;
        if !log.describes(config) {
            log.begin(config, Cursor::new(position, size)?.position().0.into());
        }
        let progress = get(&log.header[PROGRESS]);
        let (position, entry, count) = (field(progress, 0), field(progress, 1), field(progress, 2));
        let mut used =
            Cursor::new(Some(Position(position)), size).map_err(|_| RingError::Inflight)?;
        if (1..=size).contains(&count) && !is_on_offer(used) {
            // The crash came between publishing this chain and logging that.
            log.set_order(entry.into(), 0);
            used = used.advanced(count);
        }
        set(&log.header[PROGRESS], used.position().0.into());

        let (heads, order) = log.heads(size);
        let (mut next, mut taken) = (vec![0; size.into()], vec![false; size.into()]);
        let (mut replay, mut in_flight) = (Vec::new(), 0);
        for head in heads {
            let (mut entry, before) = (usize::from(head), in_flight);
            loop {
                *taken.get_mut(entry).filter(|taken| !**taken).ok_or(RingError::Inflight)? = true;
                in_flight += 1;
                if !saved(log, entry).packed_flags().has_next() {
                    break;
                }
                next[entry] = field(get(&log.entries[entry][NEXT]), 0);
                entry = next[entry].into();
            }
            replay.push((head, in_flight - before));
        }
        let mut free = Vec::with_capacity(size.into());
        free.extend((0..size).rev().filter(|&entry| !taken[usize::from(entry)]));
        Ok((Self { log: log.clone(), order, free, next, replay }, used, in_flight))
    }

    #[inline]
    pub(crate) fn replays(&self) -> usize {
        self.replay.len()
    }

    /// The first entry and the length of the next chain to pop again.
    #[inline]
    pub(crate) fn next_replay(&self) -> Option<(u16, u16)> {
        self.replay.last().copied()
    }

    /// Yields the descriptors of the chain that starts at `entry`.
    pub(crate) fn reader(&self, mut entry: u16) -> impl FnMut() -> Descriptor {
        move || {
            let descriptor = saved(&self.log, entry.into());
            entry = self.next[usize::from(entry)];
            descriptor
        }
    }

    pub(crate) fn replayed(&mut self) {
        self.replay.pop();
    }

    /// The first entry and the length of each chain that is still to be popped again, oldest first.
    pub(crate) fn take_replays(&mut self) -> impl Iterator<Item = (u16, u16)> {
        self.replay.drain(..).rev()
    }

    /// Called once the chains that start at these entries are in the ring again. The last is cleared
    /// first, so that after a crash the ring goes on with just those that the log no longer has.
    pub(crate) fn put_back(&self, chains: &[(u16, u16)]) {
        chains.iter().rev().for_each(|&(entry, _)| self.log.set_order(entry.into(), 0));
    }

    /// Copies the `nth` descriptor of the chain being popped. It counts only once committed.
    #[inline]
    pub(crate) fn save(&self, nth: usize, descriptor: Descriptor) {
        if let Some(&entry) = self.free.iter().rev().nth(nth) {
            let entry = &self.log.entries[usize::from(entry)];
            set(&entry[DESCRIPTOR_ADDRESS], descriptor.addr.0);
            set(&entry[DESCRIPTOR_REST], descriptor.rest);
        }
    }

    /// Makes the `count` descriptors just saved a chain in flight, and returns its first entry.
    #[inline]
    pub(crate) fn commit(&mut self, count: u16) -> u16 {
        let mut first = 0;
        // This drains the chain's entries from its last to its first.
        for entry in self.free.drain(self.free.len().saturating_sub(count.into())..) {
            self.next[usize::from(entry)] = first;
            set(&self.log.entries[usize::from(entry)][NEXT], first.into());
            first = entry;
        }
        self.order = self.order.saturating_add(1);
        set(&self.log.entries[usize::from(first)][ORDER], self.order);
        first
    }

    /// Logs the return of a chain around `write_used`, which does it.
    #[inline]
    pub(crate) fn publish(&mut self, at: Cursor, chain: &Chain, write_used: impl FnOnce()) {
        let (mut entry, count) = (chain.log_entry, chain.ring_slots);
        let intent = u64::from(at.position().0) | u64::from(entry) << 16 | u64::from(count) << 32;
        set(&self.log.header[PROGRESS], intent);
        write_used();
        self.log.set_order(entry.into(), 0);
        set(&self.log.header[PROGRESS], at.advanced(count).position().0.into());
        for _ in 0..count {
            self.free.push(entry);
            entry = self.next[usize::from(entry)];
        }
    }
}

fn saved(log: &InflightLog, entry: usize) -> Descriptor {
    let entry = &log.entries[entry];
    Descriptor {
        addr: GuestAddr(get(&entry[DESCRIPTOR_ADDRESS])),
        rest: get(&entry[DESCRIPTOR_REST]),
    }
}
