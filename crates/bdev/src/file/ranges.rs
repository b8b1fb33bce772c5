//! Keeps a read-modify-write apart from every other change to its blocks, on any channel.

use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;

use parking_lot::{Mutex, MutexGuard};

#[derive(Debug)]
struct Entry {
    number: u64,
    bytes: Range<u64>,
    is_exclusive: bool,
    waiter: Option<Waker>,
}

impl Entry {
    fn conflicts_with(&self, other: &Self) -> bool {
        (self.is_exclusive || other.is_exclusive)
            && self.bytes.start < other.bytes.end
            && other.bytes.start < self.bytes.end
    }
}

#[derive(Debug, Default)]
struct State {
    /// The entries, in the order of arrival. An entry waits only for earlier ones, so none waits
    /// for ever.
    entries: Vec<Entry>,
    next_number: u64,
    /// How many entries are exclusive. While none is, nothing needs comparing.
    exclusive: usize,
}

impl State {
    fn index_of(&self, number: u64) -> Option<usize> {
        self.entries.binary_search_by_key(&number, |entry| entry.number).ok()
    }

    fn is_granted(&mut self, index: usize, waker: &Waker) -> bool {
        let (earlier, [own, ..]) = self.entries.split_at_mut(index) else { return true };
        let waits = self.exclusive > 0 && earlier.iter().any(|entry| entry.conflicts_with(own));
        own.waiter = waits.then(|| waker.clone());
        !waits
    }
}

/// The changes that a file has in flight.
#[derive(Clone, Debug, Default)]
pub(super) struct RangeLocks(Arc<Mutex<State>>);

impl RangeLocks {
    /// Asks for `bytes`, and says whether they are granted. If not, `waker` is woken when they may
    /// be.
    pub(super) fn lock(
        &self,
        bytes: Range<u64>,
        is_exclusive: bool,
        waker: &Waker,
    ) -> (RangeLock, bool) {
        let mut state = self.state();
        let (number, index) = (state.next_number, state.entries.len());
        state.next_number += 1;
        state.exclusive += usize::from(is_exclusive);
        state.entries.push(Entry { number, bytes, is_exclusive, waiter: None });
        (RangeLock { locks: self.clone(), number }, state.is_granted(index, waker))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }
}

/// A range that is held or awaited, until this is dropped.
#[derive(Debug)]
pub(super) struct RangeLock {
    locks: RangeLocks,
    number: u64,
}

impl RangeLock {
    pub(super) fn is_granted(&self, waker: &Waker) -> bool {
        let mut state = self.locks.state();
        state.index_of(self.number).is_none_or(|index| state.is_granted(index, waker))
    }
}

impl Drop for RangeLock {
    fn drop(&mut self) {
        let mut state = self.locks.state();
        let Some(index) = state.index_of(self.number) else { return };
        let own = state.entries.remove(index);
        if state.exclusive > 0 {
            let later = state.entries[index..].iter_mut().filter(|it| it.conflicts_with(&own));
            later.filter_map(|entry| entry.waiter.take()).for_each(Waker::wake);
        }
        state.exclusive -= usize::from(own.is_exclusive);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exclusive_range_waits_for_earlier_overlaps_and_holds_up_later_ones() {
        let (locks, waker) = (RangeLocks::default(), Waker::noop());
        let asked = [(0..8, false), (0..8, false), (4..8, true), (6..9, false), (8..12, true)];
        let (mut held, granted): (Vec<_>, Vec<_>) =
            asked.into_iter().map(|(bytes, alone)| locks.lock(bytes, alone, waker)).unzip();
        assert_eq!(granted, [true, true, false, false, false]);
        for expected in [&[true, false, false, false][..], &[true, false, false], &[true, false]] {
            held.remove(0);
            assert_eq!(Vec::from_iter(held.iter().map(|it| it.is_granted(waker))), expected);
        }
    }
}
