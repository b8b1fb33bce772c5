//! A disk's counters.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bdev::{Op, Request};

/// What a disk has done since it was made. Only `errors` counts requests that failed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlkStats {
    /// Reads.
    pub reads: u64,
    /// Writes.
    pub writes: u64,
    /// Flushes.
    pub flushes: u64,
    /// Discards.
    pub discards: u64,
    /// Writes of zeroes.
    pub write_zeroes: u64,
    /// The bytes of all reads.
    pub bytes_read: u64,
    /// The bytes of all writes.
    pub bytes_written: u64,
    /// Requests that failed, were malformed or are not supported.
    pub errors: u64,
    /// Times that a queue could not start or had to stop.
    pub ring_errors: u64,
}

/// One queue's counters, in a cache line of their own. Only that queue's core writes them, so
/// counting needs no locked instruction.
#[derive(Debug, Default)]
#[repr(align(64))]
pub(super) struct Counters {
    reads: AtomicU64,
    writes: AtomicU64,
    flushes: AtomicU64,
    discards: AtomicU64,
    write_zeroes: AtomicU64,
    bytes_read: AtomicU64,
    bytes_written: AtomicU64,
    errors: AtomicU64,
}

impl Counters {
    /// Counts a request that succeeded.
    #[inline(always)]
    pub(super) fn count(&self, request: &Request) {
        match request.op() {
            Op::Read => {
                add(&self.reads, 1);
                add(&self.bytes_read, request.size());
            }
            Op::Write => {
                add(&self.writes, 1);
                add(&self.bytes_written, request.size());
            }
            Op::Flush => add(&self.flushes, 1),
            Op::Discard { .. } => add(&self.discards, 1),
            Op::WriteZeroes { .. } => add(&self.write_zeroes, 1),
            _ => {}
        }
    }

    pub(super) fn count_error(&self) {
        add(&self.errors, 1);
    }
}

#[inline(always)]
fn add(counter: &AtomicU64, amount: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed);
}

pub(super) fn total(queues: &[Counters], ring_errors: u64) -> BlkStats {
    let sum = |pick: fn(&Counters) -> &AtomicU64| {
        queues.iter().map(|queue| pick(queue).load(Relaxed)).fold(0, u64::wrapping_add)
    };
    BlkStats {
        reads: sum(|queue| &queue.reads),
        writes: sum(|queue| &queue.writes),
        flushes: sum(|queue| &queue.flushes),
        discards: sum(|queue| &queue.discards),
        write_zeroes: sum(|queue| &queue.write_zeroes),
        bytes_read: sum(|queue| &queue.bytes_read),
        bytes_written: sum(|queue| &queue.bytes_written),
        errors: sum(|queue| &queue.errors),
        ring_errors,
    }
}
