//! Learns whether a queue's results come too far apart to be worth spinning for.

use std::time::{Duration, Instant};

/// A wait of this length costs more CPU time than sleeping and waking do.
const SLOW: Duration = Duration::from_micros(16);

/// What the pace says holds for this long after an operation starts or ends. A poller that serves
/// other storage too is then left to its own idle window, even if this file hangs.
const RECENT: Duration = Duration::from_micros(100);

#[derive(Debug, Default)]
pub(super) struct Pace {
    /// A moving average of the time waited for each result.
    wait: Duration,
    waiting_since: Option<Instant>,
    last_event: Option<Instant>,
}

impl Pace {
    #[inline]
    pub(super) fn started(&mut self, now: Instant) {
        self.last_event = Some(now);
    }

    /// Records that the queue can do nothing until a result comes.
    #[inline]
    pub(super) fn waits(&mut self, now: Instant) {
        self.waiting_since.get_or_insert(now);
    }

    /// Records that `count` results have come, which is at least one.
    #[inline]
    pub(super) fn ended(&mut self, now: Instant, count: usize) {
        let each = self.waiting_since.take().map_or(Duration::ZERO, |since| {
            now.saturating_duration_since(since) / u32::try_from(count).unwrap_or(u32::MAX)
        });
        // One long wait among many short ones must not make the queue count as slow.
        self.wait = (self.wait * 7 + each.min(SLOW * 4)) / 8;
        self.last_event = Some(now);
    }

    #[inline]
    pub(super) fn is_recent(&mut self, now: Instant) -> bool {
        self.last_event.take_if(|event| now.saturating_duration_since(*event) > RECENT);
        self.last_event.is_some()
    }

    #[inline]
    pub(super) fn is_slow(&self) -> bool {
        self.wait > SLOW
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a queue counts as slow after these waits, in microseconds, for `count` results each.
    fn is_slow_after(waits: &[u64], count: usize) -> bool {
        let (mut pace, now) = (Pace::default(), Instant::now());
        for &micros in waits {
            pace.waits(now);
            pace.ended(now + Duration::from_micros(micros), count);
        }
        pace.is_slow()
    }

    #[test]
    fn a_disk_is_slow_at_depth_one_and_not_when_results_come_in_batches() {
        assert!(is_slow_after(&[60; 4], 1));
        assert!(!is_slow_after(&[60; 100], 8));
    }

    #[test]
    fn one_long_wait_changes_nothing_and_quick_results_end_a_slow_spell() {
        assert!(!is_slow_after(&[2, 2, 1_000_000], 1));
        assert!(!is_slow_after(&[[5000; 16], [2; 16]].concat(), 1));
    }

    #[test]
    fn a_queue_that_hangs_or_rests_soon_has_no_say() {
        let (mut pace, now) = (Pace::default(), Instant::now());
        pace.started(now);
        assert_eq!([now + RECENT, now + RECENT * 2].map(|at| pace.is_recent(at)), [true, false]);
    }
}
