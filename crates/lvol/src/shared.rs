//! What a pool's channels, its keeper and its managers all reach.
//!
//! Locks are taken in this order: the catalog, one volume's map, then any one lock of these.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use bdev::IoError;

use crate::epoch::Epochs;
use crate::format::Geometry;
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
    /// Wakes the keeper.
    pub(crate) keeper: Arc<Alarm>,
    /// Whether something was discarded, whose space the next commit will return.
    pub(crate) has_discards: AtomicBool,
    pub(crate) is_closing: AtomicBool,
    pub(crate) passes_discards: AtomicBool,
    pub(crate) warning_level: AtomicU8,
    /// The number of the last commit that a manager asked for, of the last that is durable, and
    /// of the last whose space has been returned.
    pub(crate) asked: AtomicU64,
    pub(crate) committed: AtomicU64,
    pub(crate) reclaimed: AtomicU64,
    /// The ids of the volumes that are dirty, so that a commit need not look at the rest.
    pub(crate) dirty: Mutex<BTreeSet<u64>>,
    space: Mutex<Space>,
    failure: OnceLock<IoError>,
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
            failure: OnceLock::new(),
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

    /// Fails from the first failed flush or commit on.
    #[inline]
    pub(crate) fn health(&self) -> Result<(), IoError> {
        self.failure.get().map_or(Ok(()), |&error| Err(error))
    }

    pub(crate) fn fail(&self, error: IoError) {
        if self.failure.set(error).is_ok() {
            tracing::error!("{}: {}", self.label, Error::Failed(error));
            self.keeper.ring();
        }
    }

    /// The base may have dropped what new clusters were given, and must not show what they had.
    pub(crate) fn flush_failed(&self, error: IoError) {
        self.journal.void();
        self.fail(error);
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
            self.health().map_err(Error::Failed)?;
            if limit.is_some_and(|limit| start.elapsed() > limit) {
                return Err(Error::Stalled);
            }
            let woken = self.progress.1.wait_timeout(guard, backoff(start));
            guard = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// Waits until what has been changed is durable, and returns the number of that commit.
    pub(crate) fn commit(&self) -> Result<u64, Error> {
        let number = self.asked.fetch_add(1, Ordering::AcqRel) + 1;
        self.keeper.ring();
        let is_done = || self.committed.load(Ordering::Acquire) >= number;
        self.wait_for(None, || is_done().then_some(Ok(()))).map(|()| number)
    }
}

/// How long to sleep before looking again for what has been awaited since `start`.
pub(crate) fn backoff(start: Instant) -> Duration {
    (start.elapsed() / 4).clamp(Duration::from_micros(50), Duration::from_millis(100))
}
