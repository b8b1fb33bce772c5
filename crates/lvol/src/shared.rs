//! What a pool's channels, its keeper and its managers all reach.
//!
//! Locks are taken in this order: the catalog, one volume's map, then any one lock of these.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use bdev::IoError;

use crate::backing::Backing;
use crate::epoch::Epochs;
use crate::format::Geometry;
use crate::health::Health;
use crate::journal::Journal;
use crate::space::{Booking, Space};
use crate::store::Alarm;
use crate::{Error, Options};

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct Shared {
    pub(crate) geometry: Geometry,
    pub(crate) label: String,
    pub(crate) epochs: Arc<Epochs>,
    pub(crate) journal: Journal,
    pub(crate) health: Health,
    /// Wakes the keeper.
    pub(crate) keeper: Arc<Alarm>,
    /// Whether something was discarded, whose space the next commit will return.
    pub(crate) has_discards: AtomicBool,
    pub(crate) is_closing: AtomicBool,
    /// Whether the keeper's requests are to wait for nothing, since the pool is about to close.
    pub(crate) is_hurried: AtomicBool,
    pub(crate) passes_discards: AtomicBool,
    pub(crate) warning_level: AtomicU8,
    /// The number of the last commit that a manager asked for, of the last that is durable, and
    /// of the last whose space has been returned.
    pub(crate) asked: AtomicU64,
    pub(crate) committed: AtomicU64,
    pub(crate) reclaimed: AtomicU64,
    /// The ids of the volumes that are dirty, so that a commit need not look at the rest.
    pub(crate) dirty: Mutex<BTreeSet<u64>>,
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
        keeper: Arc<Alarm>,
    ) -> Self {
        Self {
            geometry,
            label: options.label.clone(),
            epochs: Arc::default(),
            journal,
            keeper,
            has_discards: false.into(),
            is_closing: false.into(),
            passes_discards: true.into(),
            warning_level: 80.into(),
            asked: 0.into(),
            committed: 0.into(),
            reclaimed: 0.into(),
            dirty: Mutex::default(),
            space: Mutex::new(space),
            health: Health::default(),
            backing: Backing::default(),
            is_hurried: false.into(),
            progress: Default::default(),
        }
    }

    pub(crate) fn space(&self) -> MutexGuard<'_, Space> {
        lock(&self.space)
    }

    /// Replaces a booking if the pool has room.
    pub(crate) fn book(&self, booking: &mut Booking, new: Booking) -> Result<(), Error> {
        let mut space = self.space();
        match space.shortfall(*booking, new) {
            0 => space.rebook(booking, new),
            lacking => return Err(Error::NoSpace(self.geometry.bytes(lacking))),
        }
        Ok(())
    }

    /// Has the keeper recover, unless the error says that nothing is lost.
    #[cold]
    pub(crate) fn flush_failed(&self, error: IoError) {
        if !error.is_transient() {
            self.health.suspend(&self.journal);
            self.keeper.ring();
        }
    }

    /// Has [`wait_for`](Self::wait_for) look again.
    pub(crate) fn announce(&self) {
        drop(lock(&self.progress.0));
        self.progress.1.notify_all();
    }

    /// Waits until `outcome` has one. Channels announce nothing, so it also looks now and then.
    pub(crate) fn wait_for(
        &self,
        limit: Option<Duration>,
        mut outcome: impl FnMut() -> Option<Result<(), Error>>,
    ) -> Result<(), Error> {
        let (start, mut guard) = (Instant::now(), lock(&self.progress.0));
        loop {
            if let Some(outcome) = outcome() {
                return outcome;
            }
            if limit.is_some_and(|limit| start.elapsed() > limit) {
                return Err(Error::Stalled);
            }
            let woken = self.progress.1.wait_timeout(guard, backoff(start));
            guard = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// Has the keeper commit, and returns the number of that commit.
    pub(crate) fn ask_commit(&self) -> u64 {
        let number = self.asked.fetch_add(1, Ordering::AcqRel) + 1;
        self.keeper.ring();
        number
    }

    /// Waits until what has been changed is durable, and returns the number of that commit. After
    /// an error the changes stay, and the keeper tries again.
    pub(crate) fn commit(&self) -> Result<u64, Error> {
        let number = self.ask_commit();
        let outcome = || match self.committed.load(Ordering::Acquire) >= number {
            true => Some(Ok(())),
            false => self.health.trouble_with(number).map(|error| Err(Error::Failed(error))),
        };
        self.wait_for(None, outcome).map(|()| number)
    }
}

/// How long to sleep before looking again for what has been awaited since `start`.
pub(crate) fn backoff(start: Instant) -> Duration {
    (start.elapsed() / 4).clamp(Duration::from_micros(50), Duration::from_millis(100))
}
