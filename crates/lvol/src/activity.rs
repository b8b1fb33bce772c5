//! The state of a volume that channels update without its lock.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use bdev::{Op, Request};
use parking_lot::Mutex;

/// A disk that holds a request tries it again well within this time.
const RETRIED_WITHIN: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(crate) struct Activity {
    /// Set from any change of the map until all changes are durable.
    pub(crate) is_dirty: AtomicBool,
    /// Set from a loss of writes until a flush has reported that.
    pub(crate) has_loss: AtomicBool,
    /// How often the volume has lost writes.
    pub(crate) losses: AtomicU64,
    /// Rises to an odd number when a change completes, and to an even one when a flush begins.
    written: AtomicU64,
    /// The value of `written` when the last flush that succeeded began.
    flushed: AtomicU64,
    /// Identifies the last request for which the base had no space, until that succeeds, or is 0.
    refused: AtomicU64,
    refused_at: Mutex<Option<Instant>>,
}

#[inline]
fn name_of(request: &Request) -> u64 {
    if request.op() == Op::Flush { u64::MAX } else { request.offset() + 1 }
}

impl Activity {
    #[inline]
    pub(crate) fn note_change(&self) {
        if self.written.load(Ordering::SeqCst).is_multiple_of(2) {
            self.written.fetch_or(1, Ordering::SeqCst);
        }
    }

    /// Called before a flush of the base. Returns a mark for [`end_flush`](Self::end_flush).
    #[inline]
    pub(crate) fn begin_flush(&self) -> u64 {
        let even = |count: u64| (count % 2 == 1).then_some(count + 1);
        let before = self.written.fetch_update(Ordering::SeqCst, Ordering::SeqCst, even);
        before.map_or_else(|count| count, |count| count + 1)
    }

    /// Notes that the flush with this mark succeeded, and returns whether it made any change
    /// durable.
    #[inline]
    pub(crate) fn end_flush(&self, mark: u64) -> bool {
        self.flushed.load(Ordering::Acquire) < mark
            && self.flushed.fetch_max(mark, Ordering::AcqRel) < mark
    }

    #[cold]
    pub(crate) fn note_no_space(&self, request: &Request) {
        *self.refused_at.lock() = Some(Instant::now());
        self.refused.store(name_of(request), Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn note_success(&self, request: &Request) {
        if self.refused.load(Ordering::Relaxed) == name_of(request) {
            self.refused.store(0, Ordering::Relaxed);
        }
    }

    /// Whether the volume's user is holding a request for which the base had no space.
    pub(crate) fn awaits_space(&self) -> bool {
        self.refused.load(Ordering::Relaxed) != 0
            && self.refused_at.lock().is_some_and(|at| at.elapsed() < RETRIED_WITHIN)
    }
}
