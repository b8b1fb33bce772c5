//! A copy of the changes that the server has not made durable, for a server that comes back
//! without them.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use crate::client::handshake::ExportParams;
use crate::client::link::PIECE;
use crate::wire::{Order, can, command, flag};

/// The size that an entry with no data counts as, which bounds the number of entries.
const LEAST_COST: usize = 512;

/// A request with its payload.
pub(in crate::client) struct Change {
    pub(in crate::client) order: Order,
    pub(in crate::client) data: Vec<u8>,
}

impl Change {
    /// Cuts the change up for a server, which may now take less at a time than it did, or no zeroing.
    pub(in crate::client) fn cut(self, params: ExportParams, block: u32) -> Vec<Self> {
        let Self { order: whole, data } = self;
        let (command, flags) = match whole.command {
            command::TRIM if !params.has(can::TRIM) => return Vec::new(),
            command::WRITE_ZEROES if !params.has(can::WRITE_ZEROES) => (command::WRITE, 0),
            command => (command, whole.flags & !flag::FUA),
        };
        let most = params.most.min(if command == command::WRITE { PIECE } else { whole.len });
        let most = (most & !(block - 1)).max(block);
        let piece = |skip: u32| {
            let (offset, len) = (whole.offset + u64::from(skip), most.min(whole.len - skip));
            let order = Order { command, flags, offset, len };
            let part = data.get(skip as usize..(skip + len) as usize);
            Self { order, data: part.map_or_else(|| vec![0; order.payload()], <[u8]>::to_vec) }
        };
        (0..whole.len).step_by(most as usize).map(piece).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Sent,
    /// Acknowledged, when this many flushes had been sent.
    Done(u64),
    Durable,
    /// The change failed, or was given up, or its owner is to send it again.
    Void,
}

/// Changes in the order of sending. One may leave only from the front, since a durable
/// one must still hide the older ones under it.
#[derive(Default)]
pub(in crate::client) struct Unflushed {
    entries: VecDeque<(Order, State)>,
    /// The entries' payloads, end to end.
    data: VecDeque<u8>,
    /// The number of the entry at the front.
    first: u64,
    cost: usize,
    capacity: usize,
    /// The numbers of the last flush to be sent, and of the highest to succeed.
    flushes: u64,
    flushed: u64,
}

impl Unflushed {
    pub(in crate::client) fn new(capacity: usize) -> Self {
        Self { data: VecDeque::with_capacity(capacity), capacity, ..Self::default() }
    }

    #[inline]
    pub(in crate::client) fn has_room(&self, order: Order) -> bool {
        self.cost + order.payload().max(LEAST_COST) <= self.capacity
    }

    /// Returns the entry's number.
    #[inline]
    pub(in crate::client) fn push(&mut self, order: Order, payload: &[u8]) -> u64 {
        self.entries.push_back((order, State::Sent));
        self.data.extend(payload);
        self.cost += payload.len().max(LEAST_COST);
        self.first + self.entries.len() as u64 - 1
    }

    #[inline]
    pub(in crate::client) fn settle(&mut self, number: u64, has_succeeded: bool) {
        let index = usize::try_from(number.wrapping_sub(self.first)).unwrap_or(usize::MAX);
        if let Some((order, state)) = self.entries.get_mut(index) {
            *state = match has_succeeded {
                true if order.flags & flag::FUA != 0 => State::Durable,
                true => State::Done(self.flushes),
                false => State::Void,
            };
        }
        self.trim();
    }

    /// Adds a change that has been acknowledged, room or not. It takes the place of the newest
    /// entry if that has the same range, so that a heartbeat does not pile up. The heartbeats of
    /// several leases do, until a flush is due.
    pub(super) fn add_done(&mut self, order: Order, payload: &[u8], is_durable: bool) {
        let is_same = |old: &Order| (old.command, old.range()) == (order.command, order.range());
        if self.entries.pop_back_if(|(old, state)| is_same(old) && *state != State::Sent).is_some()
        {
            self.data.truncate(self.data.len() - payload.len());
            self.cost -= payload.len().max(LEAST_COST);
        }
        let flags = if is_durable { order.flags | flag::FUA } else { order.flags & !flag::FUA };
        let number = self.push(Order { flags, ..order }, payload);
        self.settle(number, true);
    }

    /// Whether a flush should be sent unasked, so that there is room again before it is needed.
    #[inline]
    pub(in crate::client) fn is_flush_due(&self) -> bool {
        self.cost >= self.capacity / 2
            && self.entries.front().is_some_and(|(_, state)| *state != State::Sent)
    }

    /// Returns the number of a flush that is being sent.
    pub(in crate::client) fn begin_flush(&mut self) -> u64 {
        self.flushes += 1;
        self.flushes
    }

    /// The number that the next flush will have.
    pub(in crate::client) fn next_flush(&self) -> u64 {
        self.flushes + 1
    }

    /// Whether the flush with this number, or a later one, has succeeded.
    pub(in crate::client) fn has_flushed(&self, number: u64) -> bool {
        self.flushed >= number
    }

    pub(in crate::client) fn end_flush(&mut self, number: u64) {
        self.flushed = self.flushed.max(number);
        self.trim();
    }

    pub(in crate::client) fn forget(&mut self, range: &Range<u64>) {
        for (order, state) in &mut self.entries {
            if range.contains(&order.offset) {
                *state = State::Void;
            }
        }
        self.trim();
    }

    pub(in crate::client) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The bytes of data that are kept.
    pub(in crate::client) fn size(&self) -> usize {
        self.data.len()
    }

    #[inline]
    fn is_at_risk(&self, state: State) -> bool {
        matches!(state, State::Done(flushes) if flushes >= self.flushed)
    }

    #[inline]
    fn trim(&mut self) {
        while let Some(&(order, state)) = self.entries.front()
            && state != State::Sent
            && !self.is_at_risk(state)
        {
            self.entries.pop_front();
            self.data.drain(..order.payload());
            self.cost -= order.payload().max(LEAST_COST);
            self.first += 1;
        }
        if self.entries.is_empty() {
            // Back to the start, so that a guest which flushes often touches few of the pages.
            self.data.clear();
        }
    }

    /// The changes to make again, each with the place of its payload: writes and zeroings, and then
    /// discards. The first do not overlap and hold only the newest data, so any order will do and
    /// an interruption undoes nothing durable. A discard hides nothing, as it may do nothing.
    fn to_replay(&self) -> [Vec<(Order, usize)>; 2] {
        let (mut hidden, mut at) = (BTreeMap::new(), self.data.len());
        let mut replay = [Vec::new(), Vec::new()];
        for &(order, state) in self.entries.iter().rev() {
            at -= order.payload();
            if matches!(state, State::Sent | State::Void) {
                continue;
            }
            let is_discard = order.command == command::TRIM;
            for gap in gaps(&hidden, order.offset..order.offset + u64::from(order.len)) {
                let within = |offset| u32::try_from(offset - order.offset).unwrap_or(order.len);
                let (skip, end) = (within(gap.start), within(gap.end));
                if is_discard || self.is_at_risk(state) {
                    let part = Order { offset: gap.start, len: end - skip, ..order };
                    replay[usize::from(is_discard)].push((part, at + skip as usize));
                }
                hidden.extend((!is_discard).then_some((gap.start, gap.end)));
            }
        }
        replay[0].reverse();
        replay
    }

    /// The changes that [`to_replay`](Self::to_replay) gives, with their data.
    pub(in crate::client) fn changes(&mut self) -> Vec<Change> {
        let (all, data) = (self.to_replay().concat(), self.data.make_contiguous());
        let with_data = |(order, at): (Order, usize)| Change {
            order,
            data: data.get(at..at + order.payload()).unwrap_or_default().to_vec(),
        };
        all.into_iter().map(with_data).collect()
    }

    /// Puts the acknowledged writes and zeroings over what a read at `offset` has returned.
    pub(in crate::client) fn overlay(&mut self, offset: u64, read: &mut [u8]) {
        let (mut rest, end) = (&*self.data.make_contiguous(), offset + read.len() as u64);
        for &(order, state) in &self.entries {
            let payload;
            (payload, rest) = rest.split_at(order.payload());
            let both = offset.max(order.offset)..end.min(order.range().end);
            let is_done = matches!(state, State::Done(_) | State::Durable);
            if both.is_empty() || !is_done || order.command == command::TRIM {
                continue;
            }
            let within = |start| {
                let index = |it: u64| usize::try_from(it - start).unwrap_or(0);
                index(both.start)..index(both.end)
            };
            match payload.get(within(order.offset)) {
                Some(part) => read[within(offset)].copy_from_slice(part),
                None => read[within(offset)].fill(0),
            }
        }
    }
}

/// The parts of `range` that are not in a set of disjoint ranges.
fn gaps(set: &BTreeMap<u64, u64>, range: Range<u64>) -> Vec<Range<u64>> {
    let (mut gaps, mut rest) = (Vec::new(), range.end);
    for (&start, &end) in set.range(..range.end).rev().take_while(|(_, end)| **end > range.start) {
        gaps.extend((end < rest).then_some(end..rest));
        rest = start;
    }
    gaps.extend((range.start < rest).then_some(range.start..rest));
    gaps
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(offset: u8, len: u8, flags: u16) -> Order {
        Order { command: command::WRITE, flags, offset: offset.into(), len: len.into() }
    }

    #[test]
    fn a_replay_onto_what_was_durable_gives_what_was_acknowledged() {
        for seed in 0..200 {
            let (mut rng, mut log) = (fastrand::Rng::with_seed(seed), Unflushed::new(1 << 20));
            let (mut acknowledged, mut durable) = ([0; 64], [0; 64]);
            for value in 1..40 {
                let (offset, len) = (rng.u8(..48), rng.u8(1..16));
                let (flags, succeeds) = (u16::from(rng.u8(..4) == 0), rng.u8(..6) > 0);
                let number = log.push(write(offset, len, flags), &vec![value; len.into()]);
                log.settle(number, succeeds);
                let range = usize::from(offset)..usize::from(offset + len);
                if succeeds {
                    acknowledged[range.clone()].fill(value);
                }
                if succeeds && flags == flag::FUA {
                    durable[range].fill(value);
                }
                if rng.u8(..15) == 0 {
                    let flush = log.begin_flush();
                    log.end_flush(flush);
                    durable = acknowledged;
                    assert_eq!(log.size(), 0);
                }
            }
            let mut read = durable;
            log.overlay(8, &mut read[8..]);
            assert_eq!(read[8..], acknowledged[8..], "overlay, seed {seed}");
            for Change { order, data } in log.changes() {
                let start = usize::try_from(order.offset).unwrap();
                let range = start..start + order.payload();
                durable[range.clone()].copy_from_slice(&data);
                assert_eq!(durable[range.clone()], acknowledged[range], "old data, seed {seed}");
            }
            assert_eq!(durable, acknowledged, "seed {seed}");
        }
    }

    #[test]
    fn a_flush_covers_only_what_was_acknowledged_before_it_was_sent() {
        let mut log = Unflushed::new(1 << 20);
        let [slow, quick] = [0, 1].map(|offset| log.push(write(offset, 1, 0), &[7]));
        log.settle(quick, true);
        let flush = log.begin_flush();
        log.settle(slow, true);
        log.end_flush(flush);
        assert_eq!(log.to_replay().concat(), [(write(0, 1, 0), 0)]);
    }
}
