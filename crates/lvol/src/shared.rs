//! The state that a pool's channels, its commit thread and the callers of its methods share.
//!
//! Locks are taken in this order: the catalog, one volume's map, then any one lock in this module.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use bdev::IoError;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::backing::Backing;
use crate::epoch::Epochs;
use crate::format::Geometry;
use crate::health::Health;
use crate::journal::Journal;
use crate::space::{Reservation, Space};
use crate::store::Notifier;
use crate::{Error, Options};

pub(crate) struct Shared {
    pub(crate) geometry: Geometry,
    pub(crate) label: String,
    pub(crate) epochs: Arc<Epochs>,
    pub(crate) journal: Journal,
    pub(crate) health: Health,
    /// Wakes the commit thread.
    pub(crate) commit_thread: Arc<Notifier>,
    /// Whether something was discarded, whose space the next checkpoint will return.
    pub(crate) has_discards: AtomicBool,
    pub(crate) is_closing: AtomicBool,
    /// Whether the commit thread's requests are to wait for nothing, since the pool is about to close.
    pub(crate) is_draining: AtomicBool,
    pub(crate) passes_discards: AtomicBool,
    pub(crate) warning_level: AtomicU8,
    /// The number of the last commit that a caller asked for.
    pub(crate) asked: AtomicU64,
    /// The number of the last requested commit that is durable.
    pub(crate) committed: AtomicU64,
    /// The number of the last requested commit whose space has been freed.
    pub(crate) reclaimed: AtomicU64,
    /// The ids of the volumes whose flush takes a commit, so that one need not look at the rest.
    pub(crate) dirty: Mutex<BTreeSet<u64>>,
    /// The ids of the volumes that have changed since the last checkpoint.
    pub(crate) changed: Mutex<BTreeSet<u64>>,
    /// The ids of the volumes that have copies for the commit thread to make.
    pub(crate) copying: Mutex<BTreeSet<u64>>,
    /// Whether a flush can go to the log now.
    pub(crate) has_log: AtomicBool,
    pub(crate) backing: Backing,
    space: Mutex<Space>,
    progress: (Mutex<()>, Condvar),
}

impl Shared {
    pub(crate) fn new(
        geometry: Geometry,
        options: &Options,
        space: Space,
        journal: Journal,
        commit_thread: Arc<Notifier>,
    ) -> Self {
        Self {
            geometry,
            label: options.label.clone(),
            epochs: Arc::default(),
            journal,
            commit_thread,
            has_discards: false.into(),
            is_closing: false.into(),
            passes_discards: true.into(),
            warning_level: 80.into(),
            asked: 0.into(),
            committed: 0.into(),
            reclaimed: 0.into(),
            dirty: Mutex::default(),
            changed: Mutex::default(),
            copying: Mutex::default(),
            has_log: false.into(),
            space: Mutex::new(space),
            health: Health::default(),
            backing: Backing::default(),
            is_draining: false.into(),
            progress: Default::default(),
        }
    }

    pub(crate) fn space(&self) -> MutexGuard<'_, Space> {
        self.space.lock()
    }

    /// Replaces a reservation if the pool has room.
    pub(crate) fn reserve(
        &self,
        reservation: &mut Reservation,
        new: Reservation,
    ) -> Result<(), Error> {
        let mut space = self.space();
        match space.shortfall(*reservation, new) {
            0 => space.update_reservation(reservation, new),
            lacking => return Err(Error::NoSpace(self.geometry.bytes(lacking))),
        }
        Ok(())
    }

    /// Has a checkpoint come soon, to free what has been retired.
    pub(crate) fn note_discard(&self) {
        if !self.has_discards.swap(true, Ordering::Relaxed) {
            self.commit_thread.notify();
        }
    }

    /// Has the commit thread recover, unless the error says that nothing is lost.
    #[cold]
    pub(crate) fn flush_failed(&self, error: IoError) {
        if !error.is_transient() {
            self.health.suspend(&self.journal);
            self.commit_thread.notify();
        }
    }

    /// Wakes the callers of [`wait_for`](Self::wait_for).
    pub(crate) fn notify_waiters(&self) {
        drop(self.progress.0.lock());
        self.progress.1.notify_all();
    }

    /// Waits until `outcome` returns a result. Channels wake no one, so this also polls.
    pub(crate) fn wait_for(
        &self,
        limit: Option<Duration>,
        mut outcome: impl FnMut() -> Option<Result<(), Error>>,
    ) -> Result<(), Error> {
        let (start, mut guard) = (Instant::now(), self.progress.0.lock());
        loop {
            if let Some(outcome) = outcome() {
                return outcome;
            }
            if limit.is_some_and(|limit| start.elapsed() > limit) {
                return Err(Error::Stalled);
            }
            self.progress.1.wait_for(&mut guard, backoff(start));
        }
    }

    /// Has the commit thread make a checkpoint, and returns the number of that commit.
    pub(crate) fn ask_commit(&self) -> u64 {
        let number = self.asked.fetch_add(1, Ordering::AcqRel) + 1;
        self.commit_thread.notify();
        number
    }

    /// Waits until what has been changed is durable, and returns the number of that commit. After
    /// an error the changes stay, and the commit thread tries again.
    pub(crate) fn commit(&self) -> Result<u64, Error> {
        self.health.allow_conversion();
        self.commit_or_flush()
    }

    /// Like [`commit`](Self::commit), but only flushes a pool whose conversion is deferred.
    pub(crate) fn commit_or_flush(&self) -> Result<u64, Error> {
        let number = self.ask_commit();
        let outcome = || match self.committed.load(Ordering::Acquire) >= number {
            true => Some(Ok(())),
            false => self.health.failure_of(number).map(|error| Err(Error::Failed(error))),
        };
        self.wait_for(None, outcome).map(|()| number)
    }
}

/// How long to sleep before looking again for what has been awaited since `start`.
pub(crate) fn backoff(start: Instant) -> Duration {
    (start.elapsed() / 4).clamp(Duration::from_micros(50), Duration::from_millis(100))
}
