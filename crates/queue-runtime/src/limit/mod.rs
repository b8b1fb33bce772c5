//! One rate that some disks may not exceed together.

pub(crate) mod deferred_charge;
pub(crate) mod throttle;

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bdev::{Op, Request};
use executor::Bucket;

/// Requests are let go in batches, and a guest needs time to follow up on each. A smaller burst
/// would lose it part of its rate.
const LEAST_BURST: Duration = Duration::from_millis(10);

/// The least that a request counts as against a [bandwidth](Limit::bandwidth), in bytes.
const LEAST_BYTES: u64 = 4096;

/// The requests that a [`Limit`] counts. A flush is never limited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Direction {
    /// Reads.
    Reads,
    /// Writes. A discard counts as a write of no bytes, and so does a write of zeroes
    /// unless the disk is encrypted.
    Writes,
    /// Both together.
    Both,
}

/// What a [`Limit`] charges a request.
#[derive(Clone, Copy, Debug)]
enum Measure {
    Requests,
    Bytes,
    Bandwidth,
}

/// A rate limit. Disks that are given clones of one share it, exactly, whichever cores serve them.
#[derive(Clone, Debug)]
pub struct Limit {
    pub(crate) direction: Direction,
    measure: Measure,
    /// Whether the disk that has this clone writes its zeroes out like any data.
    pub(crate) counts_zeroes: bool,
    pub(crate) bucket: Arc<Bucket>,
}

impl Limit {
    /// Limits the requests in a second. What goes unused is saved up for `burst`, or at least 10 ms.
    pub fn requests(direction: Direction, per_second: NonZeroU64, burst: Duration) -> Self {
        let bucket = Arc::new(Bucket::new(per_second, burst.max(LEAST_BURST), Instant::now()));
        Self { direction, measure: Measure::Requests, counts_zeroes: false, bucket }
    }

    /// Limits the bytes in a second. What goes unused is saved up for `burst`, or at least 10 ms.
    pub fn bytes(direction: Direction, per_second: NonZeroU64, burst: Duration) -> Self {
        Self { measure: Measure::Bytes, ..Self::requests(direction, per_second, burst) }
    }

    /// Limits the load on the storage, in bytes a second of reads and writes together. A request
    /// counts as at least 4 KiB, and zeros that may not become a hole count in full.
    pub fn bandwidth(per_second: NonZeroU64, burst: Duration) -> Self {
        Self { measure: Measure::Bandwidth, ..Self::requests(Direction::Both, per_second, burst) }
    }

    /// What a request takes from the bucket, if this limit applies to it.
    #[inline]
    fn amount(&self, charge: Charge) -> Option<u64> {
        let bytes = |counts_zeroes| charge.bytes.filter(|_| counts_zeroes || !charge.is_zeroes);
        match (self.direction, charge.is_read, self.measure) {
            (Direction::Reads, false, _) | (Direction::Writes, true, _) => None,
            (.., Measure::Requests) => Some(1),
            (.., Measure::Bytes) => bytes(self.counts_zeroes),
            (.., Measure::Bandwidth) => Some(bytes(charge.fills).unwrap_or(0).max(LEAST_BYTES)),
        }
    }
}

/// All that limits know of a request other than a flush.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Charge {
    pub(crate) is_read: bool,
    is_zeroes: bool,
    /// Whether the request writes zeros that may not become a hole.
    fills: bool,
    /// The size of the request, unless it is a discard.
    bytes: Option<u64>,
}

impl Charge {
    #[inline]
    pub(crate) fn of(request: &Request) -> Self {
        let op = request.op();
        let is_zeroes = matches!(op, Op::WriteZeroes { .. });
        let bytes = (is_zeroes || matches!(op, Op::Read | Op::Write)).then(|| request.size());
        let fills = matches!(op, Op::WriteZeroes { unmap: false, .. });
        Self { is_read: op == Op::Read, is_zeroes, fills, bytes }
    }
}

/// Takes a request's place in each bucket. Returns the longest wait, and the most time that it
/// costs any of them.
#[inline]
pub(crate) fn reserve(limits: &[Limit], charge: Charge, now: Instant) -> (Duration, Duration) {
    let (mut wait, mut cost) = (Duration::ZERO, Duration::ZERO);
    for limit in limits {
        if let Some(amount) = limit.amount(charge) {
            wait = wait.max(limit.bucket.reserve(amount, now));
            cost = cost.max(limit.bucket.cost(amount));
        }
    }
    (wait, cost)
}

/// Limits are equal if one is a clone of the other.
impl PartialEq for Limit {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.bucket, &other.bucket)
    }
}
