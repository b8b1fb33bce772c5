//! When an executor yields its CPU to a thread that it has just given work.
//!
//! If the two share a CPU, a yield runs the thread at a fraction of the cost of parking, being
//! kicked and being woken. It also keeps other pollers from spinning while the thread waits.

use std::time::{Duration, Instant};

/// A yield that lasts this long has probably given a whole time slice to another program.
const TOO_LONG: Duration = Duration::from_millis(1);

/// After such a yield there is none for this many times its length, which bounds the loss.
const BACKOFF: u32 = 32;
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Yielding {
    pub(crate) is_due: bool,
    not_before: Option<Instant>,
}

impl Yielding {
    /// Records that a thread was given work.
    pub(crate) fn request(&mut self, now: Instant) {
        self.is_due = self.not_before.is_none_or(|time| now >= time);
    }

    /// Records a yield that lasted from `start` to `end`.
    pub(crate) fn done(&mut self, start: Instant, end: Instant) {
        let length = end.saturating_duration_since(start);
        self.is_due = false;
        self.not_before = (length > TOO_LONG).then(|| end + LONGEST_BACKOFF.min(length * BACKOFF));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_yield_that_lost_a_time_slice_is_not_repeated_for_a_while() {
        let (mut yielding, start) = (Yielding::default(), Instant::now());
        let at = |millis| start + Duration::from_millis(millis);
        let mut is_due_after = |length, now| {
            yielding.done(start, at(length));
            assert!(!yielding.is_due);
            yielding.request(at(now));
            yielding.is_due
        };
        let cases = [(0, 0), (3, 90), (3, 100), (60_000, 61_000)];
        assert_eq!(cases.map(|(length, now)| is_due_after(length, now)), [true, false, true, true]);
    }
}
