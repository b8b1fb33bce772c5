//! Which writes and flushes get a *stamp*: a write of the lease block with a higher counter.
//!
//! A stamp with every request would halve the speed of small writes. So stamps are limited to a
//! steady rate, with bursts so large that only an unbroken stream of requests meets the limit.

use std::time::{Duration, Instant};

/// How many writes in a row have a stamp beside them.
const WRITE_BURST: u32 = 32;

/// How many flushes in a row have a stamp ahead of them. Writes never use up these.
const FLUSH_BURST: u32 = 128;

/// The time between stamps under load. Each lengthens a flush, so slow flushes get fewer.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);
const LONGEST_INTERVAL: Duration = Duration::from_millis(250);
const FLUSHES_PER_STAMP: u32 = 16;

/// A flush that comes this part of an interval after the last one has ended is not in a stream.
const PAUSES_PER_INTERVAL: u32 = 4;

pub(crate) struct StampBudget {
    /// How many stamps the writes, and the flushes, are ahead of the steady rate.
    write_debt: u32,
    flush_debt: u32,
    repaid_until: Instant,
    /// A moving average of how long flushes take.
    flush_time: Duration,
    last_flush_end: Instant,
}

impl StampBudget {
    pub(crate) fn new(now: Instant) -> Self {
        let (flush_time, repaid_until, last_flush_end) = (Duration::ZERO, now, now);
        Self { write_debt: 0, flush_debt: 0, repaid_until, flush_time, last_flush_end }
    }

    pub(crate) fn interval(&self) -> Duration {
        (self.flush_time * FLUSHES_PER_STAMP).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)
    }

    fn repay(&mut self, now: Instant) {
        let elapsed = now.saturating_duration_since(self.repaid_until);
        if elapsed >= self.interval() {
            let stamps = elapsed.as_nanos() / self.interval().as_nanos();
            let stamps = u32::try_from(stamps).unwrap_or(u32::MAX);
            self.write_debt = self.write_debt.saturating_sub(stamps);
            self.flush_debt = self.flush_debt.saturating_sub(stamps);
            self.repaid_until = now;
        }
    }

    pub(crate) fn allows_write_stamp(&mut self, now: Instant) -> bool {
        self.repay(now);
        self.write_debt < WRITE_BURST
    }

    pub(crate) fn allows_flush_stamp(&mut self, now: Instant) -> bool {
        self.repay(now);
        self.flush_debt < FLUSH_BURST
            || now >= self.last_flush_end + self.interval() / PAUSES_PER_INTERVAL
    }

    pub(crate) fn charge_write_stamp(&mut self) {
        self.write_debt += 1;
    }

    /// Writes are charged too, so that both kinds of stamp together keep to the steady rate.
    pub(crate) fn charge_flush_stamp(&mut self, now: Instant) {
        self.flush_debt = FLUSH_BURST.min(self.flush_debt + 1);
        self.write_debt = (WRITE_BURST + 1).min(self.write_debt + 1);
        self.last_flush_end = now;
    }

    pub(crate) fn note_flush(&mut self, start: Instant, end: Instant) {
        self.flush_time = (self.flush_time * 7 + end.saturating_duration_since(start)) / 8;
        self.last_flush_end = end;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_micros(100);

    /// Writes and flushes in turn, each flush taking `time`. Returns how many stamps that took.
    fn stream(budget: &mut StampBudget, now: &mut Instant, rounds: u32, time: Duration) -> u32 {
        let mut stamps = 0;
        for _ in 0..rounds {
            if budget.allows_write_stamp(*now) {
                budget.charge_write_stamp();
                stamps += 1;
            }
            if budget.allows_flush_stamp(*now) {
                budget.charge_flush_stamp(*now);
                stamps += 1;
            }
            budget.note_flush(*now, *now + time);
            *now += time;
        }
        stamps
    }

    #[test]
    fn a_stream_keeps_to_the_steady_rate_and_a_flush_after_a_pause_has_a_stamp() {
        let mut now = Instant::now();
        let mut budget = StampBudget::new(now);
        stream(&mut budget, &mut now, 1050, STEP);
        assert_eq!(stream(&mut budget, &mut now, 10_000, STEP), 100);
        assert!(!budget.allows_flush_stamp(now));
        assert!(budget.allows_flush_stamp(now + Duration::from_millis(3)));
    }

    #[test]
    fn a_spell_of_slow_flushes_does_not_take_the_stamps_from_later_fast_ones() {
        let mut now = Instant::now();
        let mut budget = StampBudget::new(now);
        stream(&mut budget, &mut now, 1000, Duration::from_millis(20));
        assert!(stream(&mut budget, &mut now, 1000, STEP) >= 9);
    }
}
