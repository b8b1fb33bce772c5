//! A disk's counters.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bdev::{IoError, Op, Request};

use super::histogram::{self, BUCKETS, Histogram, UNIT_NANOS};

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
}

/// The requests of one kind that succeeded.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct OpStats {
    /// How many there were.
    pub count: u64,
    /// The bytes that they covered.
    pub bytes: u64,
    /// The sum of their latencies.
    pub time: Duration,
    /// From the core's turn that found each in the ring to its completion, limits included.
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
    /// 0, or a stamp since before which the bdev has had a request.
    pub(super) waiting_since: AtomicU64,
}

impl Counters {
    /// Counts a request that succeeded after this many of the histogram's units.
    #[inline(always)]
    pub(super) fn count(&self, request: &Request, units: u64) {
        let counters = match request.op() {
            Op::Read => &self.reads,
            Op::Write => &self.writes,
            Op::Flush => &self.flushes,
            Op::Discard { .. } => &self.discards,
            _ => &self.write_zeroes,
        };
        add(&counters.bytes, request.size());
        add(&counters.units, units);
        add(&counters.buckets[histogram::bucket(units)], 1);
    }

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
