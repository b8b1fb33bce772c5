//! A rate that several cores share exactly.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Time is kept this finely, so that rounding a cost errs by under 0.1% at ten million a second.
/// A 64-bit count of ticks lasts for 36 years.
const TICKS_PER_NANO: u64 = 16;

/// A token bucket that starts full, kept as the one moment at which all that was taken is paid for.
///
/// An amount may go as soon as what was taken *before* it is within the burst. So any amount can be
/// taken, however small the burst, and the debt delays what follows.
#[derive(Debug)]
pub struct Bucket {
    start: Instant,
    ticks_each: f64,
    burst: u64,
    paid_at: AtomicU64,
}

impl Bucket {
    /// Gives `per_second`, and saves up at most `burst`'s worth of that.
    pub fn new(per_second: NonZeroU64, burst: Duration, now: Instant) -> Self {
        let ticks_each = ticks(Duration::from_secs(1)) as f64 / per_second.get() as f64;
        Self { start: now, ticks_each, burst: ticks(burst), paid_at: 0.into() }
    }

    /// The time that it takes to earn `amount`.
    #[inline]
    pub fn cost(&self, amount: u64) -> Duration {
        duration(self.ticks_for(amount))
    }

    /// Takes `amount`, on credit if need be, and returns how long to wait before using it.
    #[inline]
    pub fn reserve(&self, amount: u64, now: Instant) -> Duration {
        let (now, cost) = (self.clock(now), self.ticks_for(amount));
        let add = |paid_at: u64| Some(paid_at.max(now).saturating_add(cost));
        let (Ok(before) | Err(before)) = self.paid_at.fetch_update(Relaxed, Relaxed, add);
        duration(before.saturating_sub(now).saturating_sub(self.burst))
    }

    /// Takes `amount` only if it may be used at once.
    #[inline]
    pub fn try_take(&self, amount: u64, now: Instant) -> bool {
        let (now, cost) = (self.clock(now), self.ticks_for(amount));
        let add = |paid_at: u64| {
            let is_due = paid_at.saturating_sub(now) <= self.burst;
            is_due.then(|| paid_at.max(now).saturating_add(cost))
        };
        self.paid_at.fetch_update(Relaxed, Relaxed, add).is_ok()
    }

    #[inline]
    fn clock(&self, now: Instant) -> u64 {
        ticks(now.saturating_duration_since(self.start))
    }

    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "it saturates")]
    fn ticks_for(&self, amount: u64) -> u64 {
        (amount as f64 * self.ticks_each + 0.5) as u64
    }
}

#[inline]
fn ticks(time: Duration) -> u64 {
    u64::try_from(time.as_nanos()).unwrap_or(u64::MAX).saturating_mul(TICKS_PER_NANO)
}

#[inline]
fn duration(ticks: u64) -> Duration {
    Duration::from_nanos(ticks / TICKS_PER_NANO)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    fn bucket(per_second: u64, burst: Duration) -> (Bucket, Instant) {
        let now = Instant::now();
        (Bucket::new(per_second.try_into().unwrap(), burst, now), now)
    }

    #[test]
    fn no_more_than_the_burst_is_saved_up() {
        let (bucket, start) = bucket(1000, 10 * MS);
        let taken = |now| (0..100).filter(|_| bucket.try_take(1, now)).count();
        assert_eq!([start, start + 3 * MS, start + 5000 * MS].map(taken), [11, 3, 11]);
    }

    #[test]
    fn an_amount_over_the_burst_goes_and_delays_the_next() {
        let (bucket, now) = bucket(1000, 10 * MS);
        assert_eq!(bucket.reserve(500, now), Duration::ZERO);
        assert_eq!(bucket.reserve(1, now), 490 * MS);
    }

    #[test]
    fn threads_together_get_exactly_the_rate() {
        let (bucket, now) = bucket(1_000_000, Duration::ZERO);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..50_000).for_each(|_| _ = bucket.reserve(1, now)));
            }
        });
        assert_eq!(bucket.reserve(0, now), 200 * MS);
    }

    #[test]
    fn extremes_saturate() {
        let (bucket, now) = bucket(1, Duration::ZERO);
        bucket.reserve(u64::MAX, now);
        assert!(bucket.reserve(u64::MAX, now) > Duration::from_secs(1 << 30));
    }
}
