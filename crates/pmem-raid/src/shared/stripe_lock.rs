//! Row locks and log lanes, which a transaction holds while it writes.
//!
//! Row locks are only ever tried, and a transaction that waits for one holds none, so there is no
//! deadlock.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::{io, mem, ptr};

use parking_lot::{Mutex, MutexGuard};

use super::{Intents, Shared};
use crate::format::record::Entry;
use crate::format::table::random_id;
use crate::geometry::{Geometry, bytes};
use crate::kernels::prefetch_for_write;

/// Rows that are this far apart share a lock.
const MAX_LOCKS: u64 = 1 << 16;
const NO_LOCK: usize = usize::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RowId {
    pub(crate) group: usize,
    pub(crate) row: u64,
}

#[derive(Debug, Default)]
#[repr(align(128))]
pub(crate) struct Lane {
    /// Rises when the lane is claimed and when it is released, so it is odd while held.
    turns: AtomicU64,
    intents: Mutex<Intents>,
    /// The barrier of the view whose members have the intents in their headers, or 0.
    pub(crate) logged_under: AtomicU64,
}

impl Lane {
    pub(crate) fn intents(&self) -> MutexGuard<'_, Intents> {
        self.intents.lock()
    }
}

#[derive(Debug)]
#[repr(align(128))]
pub(crate) struct Locks {
    rows: Box<[AtomicBool]>,
    groups: u64,
    /// The row lock that is reserved for a waiter, which a busy core could otherwise starve.
    reserved: AtomicUsize,
    lanes: Box<[Lane]>,
    /// Makes transaction numbers differ from those of earlier runs.
    base: u64,
    /// The number of the next flush of the mirrors.
    pub(crate) next_flush: AtomicU64,
    /// The number of the last flush that all mirrors in service have completed.
    pub(crate) flushed: AtomicU64,
}

impl Locks {
    pub(super) fn new(geometry: &Geometry) -> io::Result<Self> {
        let groups = geometry.groups().len() as u64;
        let count = (geometry.rows[0] * groups).min(MAX_LOCKS).next_power_of_two();
        Ok(Self {
            rows: (0..count).map(|_| AtomicBool::new(false)).collect(),
            groups,
            reserved: NO_LOCK.into(),
            lanes: (0..geometry.lanes).map(|_| Lane::default()).collect(),
            base: random_id()?,
            next_flush: 1.into(),
            flushed: 0.into(),
        })
    }

    #[inline]
    fn index(&self, id: RowId) -> usize {
        bytes((id.row * self.groups + id.group as u64) & (self.rows.len() as u64 - 1))
    }

    /// Lets the cache misses of a batch's locks overlap.
    #[inline]
    pub(crate) fn prefetch(&self, id: RowId) {
        prefetch_for_write(ptr::from_ref(&self.rows[self.index(id)]).cast());
    }

    pub(crate) fn each_unflushed(&self, mut visit: impl FnMut(Entry)) {
        let flushed = self.flushed.load(SeqCst);
        for lane in &self.lanes {
            lane.intents().unflushed(flushed).for_each(&mut visit);
        }
    }

    /// Visits every extent that was written, whatever has been flushed.
    pub(super) fn each_written(&self, mut visit: impl FnMut(Entry)) {
        for lane in &self.lanes {
            lane.intents().unflushed(0).for_each(&mut visit);
        }
    }

    pub(crate) fn is_wide(&self, lane: usize) -> bool {
        self.lanes[lane].intents().is_wide()
    }

    /// The extents of the first lane that has wide ones.
    pub(crate) fn wide_extents(&self) -> Option<Vec<Entry>> {
        let mut intents = self.lanes.iter().map(Lane::intents);
        intents.find(|it| it.is_wide()).map(|it| it.entries().collect())
    }

    /// How many transactions there have been since the array was opened.
    pub(crate) fn transactions(&self) -> u64 {
        self.lanes.iter().map(|lane| lane.turns.load(Relaxed) / 2).sum()
    }

    /// Unlocks and forgets `rows`, and releases `lane`. The caller wakes the waiters.
    #[inline]
    pub(super) fn unlock(&self, rows: &mut Vec<RowId>, lane: Option<usize>) {
        for id in rows.drain(..) {
            self.rows[self.index(id)].store(false, Release);
        }
        if let Some(lane) = lane {
            let turns = &self.lanes[lane].turns;
            turns.store(turns.load(Relaxed) + 1, Release);
        }
    }

    /// All lanes from this one on have had no transaction since the array was opened.
    pub(crate) fn lanes_used(&self) -> usize {
        self.lanes.iter().rposition(|lane| lane.turns.load(SeqCst) > 0).map_or(0, |last| last + 1)
    }

    /// A test of whether every transaction that is under way now has ended.
    pub(crate) fn under_way(&self) -> impl Fn() -> bool {
        let turns = self.turns();
        move || self.have_ended(&turns)
    }

    pub(super) fn turns(&self) -> Vec<u64> {
        self.lanes.iter().map(|lane| lane.turns.load(SeqCst)).collect()
    }

    /// Whether every transaction has ended that was under way when the lanes had these `turns`.
    pub(super) fn have_ended(&self, turns: &[u64]) -> bool {
        let mut lanes = self.lanes.iter().zip(turns);
        lanes.all(|(lane, &turn)| turn % 2 == 0 || lane.turns.load(SeqCst) != turn)
    }
}

/// The rows and the lane of a transaction whose channel was dropped, or that has met an error. The
/// manager finishes it.
#[derive(Debug)]
pub(crate) struct Orphan {
    pub(super) lane: usize,
    pub(super) rows: Vec<RowId>,
}

impl Shared {
    pub(super) fn add_orphan(&self, orphan: Orphan) {
        let mut state = self.state();
        state.orphans.push_back(orphan);
        state.manager.wake_by_ref();
    }
}

/// The rows and the lane that one transaction holds.
pub(crate) struct StripeGuard {
    shared: Arc<Shared>,
    rows: Vec<RowId>,
    /// The lane that the guard holds, or else the one that it tries first, so that each core keeps
    /// one.
    lane: usize,
    has_lane: bool,
    reserved: usize,
    /// Whether the rows may be inconsistent, or a record of them is still in the log.
    pub(crate) is_live: bool,
}

impl StripeGuard {
    pub(crate) fn new(shared: &Arc<Shared>) -> Self {
        let (shared, rows) = (shared.clone(), Vec::with_capacity(shared.geometry.lane_rows));
        Self { shared, rows, lane: 0, has_lane: false, reserved: NO_LOCK, is_live: false }
    }

    pub(crate) fn adopt(&mut self, orphan: Orphan) {
        (self.lane, self.has_lane, self.rows) = (orphan.lane, true, orphan.rows);
    }

    /// A guard that tries `lane` first.
    pub(crate) fn preferring(mut self, lane: usize) -> Self {
        self.lane = lane;
        self
    }

    #[inline]
    pub(crate) fn rows(&self) -> &[RowId] {
        &self.rows
    }

    #[inline]
    pub(crate) fn lane(&self) -> usize {
        self.lane
    }

    #[inline]
    pub(crate) fn lane_state(&self) -> &Lane {
        &self.shared.locks.lanes[self.lane]
    }

    /// A number that no other transaction in this lane has had.
    #[inline]
    pub(crate) fn transaction(&self) -> u64 {
        self.shared.locks.base.wrapping_add(self.lane_state().turns.load(Relaxed))
    }

    /// Claims any lane, unless the guard has one.
    #[inline]
    pub(crate) fn claim_lane(&mut self) -> bool {
        let (first, count) = (self.lane, self.shared.locks.lanes.len());
        self.has_lane || (first..count).chain(0..first).any(|lane| self.claim(lane))
    }

    /// Claims `lane` if it is free. The guard has none.
    #[inline]
    pub(crate) fn claim(&mut self, lane: usize) -> bool {
        let turns = &self.shared.locks.lanes[lane].turns;
        let turn = turns.load(Relaxed);
        self.has_lane = turn.is_multiple_of(2)
            && turns.compare_exchange(turn, turn + 1, SeqCst, Relaxed).is_ok();
        if self.has_lane {
            self.lane = lane;
        }
        self.has_lane
    }

    #[inline]
    pub(crate) fn try_lock(&mut self, id: RowId) -> bool {
        let locks = &self.shared.locks;
        let index = locks.index(id);
        let locked = (index == self.reserved || index != locks.reserved.load(Relaxed))
            && !locks.rows[index].swap(true, Acquire);
        if locked {
            self.rows.push(id);
        }
        locked
    }

    /// Asks that no one else take this row next, unless some row is reserved already.
    pub(crate) fn reserve(&mut self, id: RowId) {
        let (locks, index) = (&self.shared.locks, self.shared.locks.index(id));
        if locks.reserved.compare_exchange(NO_LOCK, index, SeqCst, Relaxed).is_ok() {
            self.reserved = index;
        }
    }

    #[inline]
    pub(crate) fn unreserve(&mut self) {
        if mem::replace(&mut self.reserved, NO_LOCK) != NO_LOCK {
            self.shared.locks.reserved.store(NO_LOCK, SeqCst);
            self.shared.waiters.wake();
        }
    }

    #[inline]
    pub(crate) fn release(&mut self) {
        self.unreserve();
        self.is_live = false;
        if self.rows.is_empty() && !self.has_lane {
            return;
        }
        let lane = mem::take(&mut self.has_lane).then_some(self.lane);
        self.shared.locks.unlock(&mut self.rows, lane);
        self.shared.waiters.wake();
    }

    /// Gives up the lane and the rows, which stay locked, and goes on with `empty` as its list.
    pub(super) fn hand_over(&mut self, empty: Vec<RowId>) -> Orphan {
        (self.has_lane, self.is_live) = (false, false);
        Orphan { lane: self.lane, rows: mem::replace(&mut self.rows, empty) }
    }

    /// Releases the rows and the lane, except that a transaction which is live goes to the manager.
    pub(crate) fn abandon(&mut self) {
        if self.is_live {
            let orphan = self.hand_over(Vec::new());
            self.shared.add_orphan(orphan);
        }
        self.release();
    }
}

impl Drop for StripeGuard {
    fn drop(&mut self) {
        self.abandon();
    }
}
