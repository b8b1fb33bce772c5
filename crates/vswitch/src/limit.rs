//! A port's rate limits.

use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use executor::Bucket;

use crate::PortConfig;
use crate::frame::BURST;
use crate::stats::FrameCount;

/// A burst is as large as a disk's turn, so that neither gets more of a core.
const BURST_BYTES: usize = 128 << 10;

/// How much of its rate a port saves up, and the most that one burst takes of it.
const SAVED: Duration = Duration::from_millis(20);
const SAVED_FLOODS: Duration = Duration::from_millis(200);

/// The frames and bytes that a [`Source`](crate::Source) may take in one burst.
#[derive(Clone, Copy, Debug)]
pub struct Quota {
    frames: usize,
    bytes: usize,
}

impl Quota {
    /// The most frames that are left.
    #[inline]
    pub fn frames(&self) -> usize {
        if self.bytes == 0 { 0 } else { self.frames }
    }

    /// Counts a frame, and returns false if there was no room for it. The last may overshoot.
    #[inline]
    pub fn take(&mut self, bytes: usize) -> bool {
        let has_room = self.frames() > 0;
        (self.frames, self.bytes) =
            (self.frames.saturating_sub(1), self.bytes.saturating_sub(bytes));
        has_room
    }
}

/// The token buckets that all of a port's queues share.
#[derive(Debug)]
pub(crate) struct Limits {
    frames: Option<Bucket>,
    bytes: Option<Bucket>,
    floods: Option<Bucket>,
    burst: Quota,
}

impl Limits {
    pub(crate) fn new(config: &PortConfig, now: Instant) -> Self {
        let bucket = |rate: Option<_>, saved| rate.map(|rate| Bucket::new(rate, saved, now));
        let burst = |rate: Option<NonZeroU64>, most: usize| {
            let saved = |rate: NonZeroU64| u128::from(rate.get()) * SAVED.as_millis() / 1000;
            rate.and_then(|rate| usize::try_from(saved(rate)).ok()).unwrap_or(most).clamp(1, most)
        };
        Self {
            frames: bucket(config.frame_rate, SAVED),
            bytes: bucket(config.byte_rate, SAVED),
            floods: bucket(config.flood_rate, SAVED_FLOODS),
            burst: Quota {
                frames: burst(config.frame_rate, BURST),
                bytes: burst(config.byte_rate, BURST_BYTES),
            },
        }
    }

    /// The next burst's quota, or else how long the port must wait.
    #[inline]
    pub(crate) fn quota(&self, now: Instant) -> Result<Quota, Duration> {
        let debt = |bucket: &Option<Bucket>| bucket.as_ref().map(|bucket| bucket.reserve(0, now));
        debt(&self.frames)
            .max(debt(&self.bytes))
            .filter(|debt| !debt.is_zero())
            .map_or(Ok(self.burst), Err)
    }

    #[inline]
    pub(crate) fn charge(&self, count: FrameCount, now: Instant) {
        for (bucket, count) in [(&self.frames, count.frames), (&self.bytes, count.bytes)] {
            if let Some(bucket) = bucket {
                bucket.reserve(count, now);
            }
        }
    }

    #[inline]
    pub(crate) fn may_flood(&self, now: Instant) -> bool {
        self.floods.as_ref().is_none_or(|bucket| bucket.try_take(1, now))
    }
}
