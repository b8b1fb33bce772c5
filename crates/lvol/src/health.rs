//! Whether a pool can store changes, and whether its base has lost writes.

use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering};

use bdev::IoError;
use parking_lot::Mutex;

use crate::journal::Journal;

/// The pool is of version 2, or the next commit is to convert it.
const CONVERT: u8 = 0;
/// The pool is of version 1, and stays that until something is to be changed.
const CONVERT_ON_CHANGE: u8 = 1;
/// The pool is of version 1, and the release that had it open may take it back.
const CONVERT_AFTER_UPGRADE: u8 = 2;

#[derive(Default)]
struct State {
    /// Why the last commit failed, and the number of the last commit that a caller had asked for.
    failure: Option<(IoError, u64)>,
    /// How many flushes of the base have failed for good.
    losses: u64,
}

#[derive(Default)]
pub(crate) struct Health {
    /// Set from a failed flush until the commit thread has dropped what that may have lost. Changes and
    /// flushes wait meanwhile.
    is_suspended: AtomicBool,
    /// Set once the stored pool says that it is open, and names this journal. Until then, no
    /// volume may change.
    is_marked_open: AtomicBool,
    /// How often the commit thread has dropped what a failed flush may have lost.
    recoveries: AtomicU64,
    conversion: AtomicU8,
    state: Mutex<State>,
}

impl Health {
    #[inline]
    pub(crate) fn is_suspended(&self) -> bool {
        self.is_suspended.load(Ordering::Acquire)
    }

    #[inline]
    pub(crate) fn recoveries(&self) -> u64 {
        self.recoveries.load(Ordering::Acquire)
    }

    pub(crate) fn losses(&self) -> u64 {
        self.state.lock().losses
    }

    /// Suspends changes after a failed flush. The journal is void meanwhile, since it describes
    /// writes that the base may have dropped.
    pub(crate) fn suspend(&self, journal: &Journal) {
        let mut state = self.state.lock();
        state.losses += 1;
        journal.set_void(true);
        self.is_suspended.store(true, Ordering::Release);
    }

    /// Ends the suspension, unless there have been more than so many `losses`.
    pub(crate) fn resume(&self, losses: u64, journal: &Journal) {
        let state = self.state.lock();
        self.recoveries.fetch_add(1, Ordering::AcqRel);
        if state.losses == losses {
            journal.set_void(false);
            self.is_suspended.store(false, Ordering::Release);
        }
    }

    /// Leaves a pool of version 1 as it is for now.
    pub(crate) fn defer_conversion(&self, is_upgrading: bool) {
        let when = if is_upgrading { CONVERT_AFTER_UPGRADE } else { CONVERT_ON_CHANGE };
        self.conversion.store(when, Ordering::SeqCst);
    }

    pub(crate) fn defers_conversion(&self) -> bool {
        self.conversion.load(Ordering::SeqCst) != CONVERT
    }

    #[inline]
    pub(crate) fn awaits_upgrade(&self) -> bool {
        self.conversion.load(Ordering::Relaxed) == CONVERT_AFTER_UPGRADE
    }

    pub(crate) fn allow_conversion(&self) {
        if self.defers_conversion() {
            self.conversion.store(CONVERT, Ordering::SeqCst);
        }
    }

    pub(crate) fn is_marked_open(&self) -> bool {
        self.is_marked_open.load(Ordering::Acquire)
    }

    /// Notes that the stored pool says that it is open. Returns whether it did not before.
    pub(crate) fn mark_open(&self) -> bool {
        !self.is_marked_open.swap(true, Ordering::AcqRel)
    }

    /// Why the last commit failed, if it did.
    pub(crate) fn failure(&self) -> Option<IoError> {
        self.failure_of(0)
    }

    /// Why the last commit failed, if that commit was to satisfy the caller who asked for `number`.
    pub(crate) fn failure_of(&self, number: u64) -> Option<IoError> {
        self.state.lock().failure.filter(|&(_, last)| last >= number).map(|(error, _)| error)
    }

    pub(crate) fn set_failure(&self, failure: Option<(IoError, u64)>) {
        self.state.lock().failure = failure;
    }
}
