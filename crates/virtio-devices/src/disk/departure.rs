//! Makes a disk ready for its guest to go on elsewhere, once the guest's rings have stopped.
//!
//! A VMM does not say whether a paused guest will be saved or migrated, so every stop counts.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use bdev::IoError;
use executor::Local;
use futures_channel::oneshot;
use futures_lite::future::{or, pending};

use super::GuestDisk;
use super::batch::{self, STOP_TIMEOUT};
use super::fingerprint::{Contents, Fingerprint};
use crate::report::Report;

/// The time between attempts at a migration's flush, while the storage is full or out of reach.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// The departures that a disk remembers.
const MAX_DEPARTURES: usize = 32;

/// How a guest's rings have stopped.
#[derive(Clone)]
pub(crate) struct Departure {
    pub(crate) local: Local,
    pub(crate) report: Arc<Report>,
    /// Whether the VMM is known to be migrating the guest.
    pub(crate) is_migration: bool,
}

impl Departure {
    /// Flushes the disk if that is called for, and describes it with up to `samples` samples, unless
    /// that is `None`. This starts at once, so that a device's disks do not take turns.
    pub(crate) fn start(
        &self,
        disk: GuestDisk,
        samples: Option<usize>,
    ) -> impl Future<Output = Option<Fingerprint>> + use<> {
        let departure = self.clone();
        let described = self.spawn(async move {
            let is_unflushed = !departure.flush(&disk).await;
            Some(departure.describe(&disk, samples?, is_unflushed).await)
        });
        async { described.await.flatten() }
    }

    /// Returns false if the guest has written something that the next host might not see. A flush
    /// there does not reach a cache here.
    async fn flush(&self, disk: &GuestDisk) -> bool {
        let GuestDisk { bdev, meter, prefix, .. } = disk;
        if bdev.info().read_only() || bdev.is_exclusive() && !self.is_migration {
            return true;
        }
        let deadline = Instant::now() + STOP_TIMEOUT;
        let error = loop {
            let flushed = self.spawn(self.clone().flush_once(disk.clone()));
            // A large cache takes long to write, which a migration must wait for.
            let result =
                if self.is_migration { flushed.await } else { self.in_time(flushed).await };
            match result.unwrap_or(Err(IoError::Unavailable)) {
                Ok(()) => return true,
                Err(error) if !error.is_transient() => break error,
                Err(_) if !meter.is_unflushed() => return true,
                Err(_) if !self.is_migration => return false,
                Err(error) if Instant::now() >= deadline => break error,
                Err(_) => self.local.sleep(RETRY_INTERVAL).await,
            }
        };
        let occasion = if self.is_migration { "migration" } else { "pause" };
        self.report.error(format_args!("{prefix}the flush for a {occasion} failed: {error}"));
        false
    }

    /// A bdev may report lost writes only once, so the guest's own next flush must fail too.
    async fn flush_once(self, disk: GuestDisk) -> Result<(), IoError> {
        let (start, Self { local, is_migration, .. }) = (Instant::now(), self);
        let hurry =
            async { if is_migration { pending().await } else { local.sleep(STOP_TIMEOUT).await } };
        let result = batch::flush(&local, &*disk.bdev, hurry).await;
        match result {
            Ok(()) => disk.meter.was_flushed(start),
            Err(error) if error.is_transient() => {}
            Err(_) => disk.meter.lose_writes(),
        }
        result
    }

    async fn describe(&self, disk: &GuestDisk, samples: usize, is_unflushed: bool) -> Fingerprint {
        let GuestDisk { bdev, meter, .. } = disk;
        let (expected, was_replaced, has_lost_writes) = meter.with_admission(|it| {
            (it.unconfirmed().cloned(), it.guest.other_disk.is_some(), it.guest.has_lost_writes)
        });
        // A guest that has not been served here still expects what it did when it came.
        if let Some(expected) = expected {
            return Fingerprint { has_lost_writes, ..expected };
        }
        let size = bdev.info().size();
        let is_current = bdev.claim_writing().is_none_or(|claim| claim.is_granted(Waker::noop()));
        let mut contents = None;
        if is_current && bdev.is_reachable() && !is_unflushed {
            let (local, bdev) = (self.local.clone(), bdev.clone());
            let blocks = meter.last_written(samples);
            let read = async move {
                Contents::read(&local, &*bdev, size, &blocks, local.sleep(STOP_TIMEOUT)).await.ok()
            };
            contents = self.in_time(self.spawn(read)).await.flatten();
        }
        let content_id = bdev.content_id();
        let fingerprint = Fingerprint {
            size,
            content_id,
            nonce: content_id.map_or_else(|| RandomState::new().hash_one(size), |_| 0),
            was_read: contents.is_some(),
            contents: contents.unwrap_or_default(),
            is_unflushed,
            has_lost_writes,
            was_replaced,
        };
        let departure = (fingerprint.clone(), meter.changes());
        meter.with_admission(|admission| {
            admission.departures.push_back(departure);
            if admission.departures.len() > MAX_DEPARTURES {
                admission.departures.pop_front();
            }
        });
        fingerprint
    }

    /// Runs `work` in a task, which goes on if no one waits for it.
    fn spawn<T: 'static, F: Future<Output = T> + 'static>(
        &self,
        work: F,
    ) -> impl Future<Output = Option<T>> + use<T, F> {
        let (reply, done) = oneshot::channel();
        self.local.spawn(async move { _ = reply.send(work.await) });
        async { done.await.ok() }
    }

    async fn in_time<T>(&self, outcome: impl Future<Output = Option<T>>) -> Option<T> {
        let too_late = async {
            self.local.sleep(STOP_TIMEOUT).await;
            None
        };
        or(outcome, too_late).await
    }
}
