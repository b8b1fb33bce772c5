//! A disk's counters.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bdev::{IoError, Op, Request};

use super::histogram::{self, BUCKETS, Histogram, UNIT_NANOS};
use super::{RECENT_CHANGES, Refusal};

/// What a disk has done since it was made.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiskStats {
    /// Reads.
    pub reads: OpStats,
    /// Writes.
    pub writes: OpStats,
    /// Flushes.
    pub flushes: OpStats,
    /// Discards.
    pub discards: OpStats,
    /// Writes of zeroes.
    pub write_zeroes: OpStats,
    /// Requests that failed, were malformed or are not supported.
    pub errors: u64,
    /// Requests that had to wait for a [`Limit`](crate::Limit).
    pub throttled: u64,
    /// For how long, at least, the bdev has had a request that it has not completed yet.
    pub longest_wait: Duration,
    /// Why requests are held until the trouble passes, if any are.
    pub held: Option<IoError>,
    /// Why the guest that is attached is not served, if it is not.
    pub refusal: Option<Refusal>,
}

/// The requests of one kind that succeeded.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct OpStats {
    /// The number of requests.
    pub count: u64,
    /// The bytes that the requests covered.
    pub bytes: u64,
    /// The sum of the requests' latencies.
    pub time: Duration,
    /// The time from the core's turn that found each request to its completion, limits included.
    pub latency: Histogram,
}

#[derive(Debug)]
#[repr(C)]
struct OpCounters {
    bytes: AtomicU64,
    units: AtomicU64,
    buckets: [AtomicU64; BUCKETS],
}

impl Default for OpCounters {
    fn default() -> Self {
        Self { bytes: 0.into(), units: 0.into(), buckets: [0; BUCKETS].map(AtomicU64::new) }
    }
}

impl OpCounters {
    fn add_to(&self, total: &mut OpStats) {
        total.bytes = total.bytes.wrapping_add(self.bytes.load(Relaxed));
        total.time += Duration::from_nanos(self.units.load(Relaxed)) * UNIT_NANOS;
        total.latency.0.resize(BUCKETS, 0);
        for (sum, bucket) in total.latency.0.iter_mut().zip(&self.buckets) {
            let count = bucket.load(Relaxed);
            *sum += count;
            total.count += count;
        }
    }
}

/// One queue's latest changes to the disk. Times are in the histogram's units.
#[derive(Debug, Default)]
pub(super) struct Changes {
    pub(super) count: AtomicU64,
    /// When the last change that needs a flush completed.
    pub(super) changed_at: AtomicU64,
    /// When the last flush that succeeded had arrived.
    pub(super) flushed_from: AtomicU64,
    /// One more than the offset of each change, indexed by its count. A discard has 0, since what it
    /// leaves may vary.
    offsets: [AtomicU64; RECENT_CHANGES],
}

impl Changes {
    #[inline(always)]
    fn record(&self, request: &Request, is_discard: bool, now: u64) {
        let offset = if is_discard { 0 } else { request.offset() + 1 };
        self.slot(self.count.load(Relaxed)).store(offset, Relaxed);
        add(&self.count, 1);
        if !request.is_fua() {
            self.changed_at.store(now, Relaxed);
        }
    }

    /// The offset of the change that `age` others have followed.
    pub(super) fn offset(&self, age: usize) -> Option<u64> {
        let count = self.count.load(Relaxed).checked_sub(age as u64 + 1)?;
        self.slot(count).load(Relaxed).checked_sub(1)
    }

    #[inline(always)]
    fn slot(&self, count: u64) -> &AtomicU64 {
        &self.offsets[usize::from(count.to_le_bytes()[0]) % RECENT_CHANGES]
    }
}

/// One queue's counters, in cache lines of their own. Only that queue's core writes them, so
/// counting needs no locked instruction.
#[derive(Debug, Default)]
#[repr(align(64))]
pub(super) struct Counters {
    reads: OpCounters,
    writes: OpCounters,
    flushes: OpCounters,
    discards: OpCounters,
    write_zeroes: OpCounters,
    errors: AtomicU64,
    throttled: AtomicU64,
    /// A stamp that the oldest request in flight is older than, or 0 if none is in flight.
    pub(super) waiting_since: AtomicU64,
    pub(super) changes: Changes,
}

impl Counters {
    /// Counts a request that succeeded at `now`, after this many of the histogram's units.
    #[inline(always)]
    pub(super) fn count(&self, request: &Request, units: u64, now: u64) {
        let changed = |counters, is_discard| {
            self.changes.record(request, is_discard, now);
            counters
        };
        let counters = match request.op() {
            Op::Read => &self.reads,
            Op::Write => changed(&self.writes, false),
            Op::Flush => {
                self.changes.flushed_from.store(now.saturating_sub(units), Relaxed);
                &self.flushes
            }
            Op::Discard { .. } => changed(&self.discards, true),
            _ => changed(&self.write_zeroes, false),
        };
        add(&counters.bytes, request.size());
        add(&counters.units, units);
        add(&counters.buckets[histogram::bucket(units)], 1);
    }

    #[inline]
    pub(super) fn count_error(&self) {
        add(&self.errors, 1);
    }

    pub(super) fn count_throttled(&self) {
        add(&self.throttled, 1);
    }

    pub(super) fn add_to(&self, total: &mut DiskStats) {
        self.reads.add_to(&mut total.reads);
        self.writes.add_to(&mut total.writes);
        self.flushes.add_to(&mut total.flushes);
        self.discards.add_to(&mut total.discards);
        self.write_zeroes.add_to(&mut total.write_zeroes);
        total.errors += self.errors.load(Relaxed);
        total.throttled += self.throttled.load(Relaxed);
    }
}

#[inline(always)]
fn add(counter: &AtomicU64, amount: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed);
}
