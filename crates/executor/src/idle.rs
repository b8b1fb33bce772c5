//! How long a poller keeps spinning after its last work.

use std::time::{Duration, Instant};

/// About the cost of sleeping and waking, so spinning this long at most doubles it.
const SHORTEST: Duration = Duration::from_micros(20);

/// Longer pauses are slept through: the wake-up is then a small part of the wait.
const LONGEST: Duration = Duration::from_micros(200);

/// An idle window that covers the pauses between bursts while they are short, and shrinks when
/// spinning through them would not have paid.
#[derive(Debug)]
pub(crate) struct IdleWindow {
    last_work: Instant,
    window: Duration,
}

impl IdleWindow {
    pub(crate) fn new(now: Instant) -> Self {
        Self { last_work: now, window: SHORTEST }
    }

    #[inline]
    pub(crate) fn worked(&mut self, now: Instant) {
        self.last_work = now;
    }

    #[inline]
    pub(crate) fn has_passed(&self, now: Instant) -> bool {
        now.saturating_duration_since(self.last_work) > self.window
    }

    /// Learns from a pause that outlasted the window.
    pub(crate) fn woken(&mut self, now: Instant) {
        let pause = now.saturating_duration_since(self.last_work);
        let wanted = if pause <= LONGEST { pause.max(self.window) * 2 } else { self.window / 2 };
        self.window = wanted.clamp(SHORTEST, LONGEST);
        self.last_work = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of ten pauses of this length end in sleep.
    fn sleeps(idle: &mut IdleWindow, micros: u64) -> usize {
        let mut pause = || {
            let now = idle.last_work + Duration::from_micros(micros);
            let slept = idle.has_passed(now);
            if slept {
                idle.woken(now)
            } else {
                idle.worked(now)
            }
            slept
        };
        (0..10).filter(|_| pause()).count()
    }

    #[test]
    fn short_pauses_are_spun_through_after_one_sleep() {
        let mut idle = IdleWindow::new(Instant::now());
        assert_eq!(sleeps(&mut idle, 10), 0);
        assert_eq!(sleeps(&mut idle, 150), 1);
    }

    #[test]
    fn long_pauses_shrink_the_window_to_its_shortest() {
        let mut idle = IdleWindow::new(Instant::now());
        sleeps(&mut idle, 150);
        assert_eq!(sleeps(&mut idle, 1000), 10);
        assert_eq!(idle.window, SHORTEST);
    }
}
