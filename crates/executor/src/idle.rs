//! How long a poller keeps spinning after its last work.

use std::time::{Duration, Instant};

/// About the cost of sleeping and waking, so spinning this long at most doubles it.
const SHORTEST: Duration = Duration::from_micros(20);

/// Longer pauses are slept through: the wake-up is then a small part of the wait.
const LONGEST: Duration = Duration::from_micros(200);

/// This many idle polls cost about as much as parking and being kicked. On a core that others keep
/// awake, a turn may be longer than any window, and this is the only cost of not parking.
const FEWEST_POLLS: u8 = 128;

/// An idle window that covers the pauses between bursts while they are short, and shrinks when
/// spinning through them would not have paid.
#[derive(Debug)]
pub(crate) struct IdleWindow {
    last_work: Instant,
    window: Duration,
    /// The polls that have found nothing since the last work.
    polls: u8,
}

impl IdleWindow {
    pub(crate) fn new(now: Instant) -> Self {
        Self { last_work: now, window: SHORTEST, polls: 0 }
    }

    #[inline]
    pub(crate) fn worked(&mut self, now: Instant) {
        (self.last_work, self.polls) = (now, 0);
    }

    /// Counts an idle poll, and says whether the window is over. `core_worked` is when the core
    /// last found any work.
    #[inline]
    pub(crate) fn has_passed(&mut self, now: Instant, core_worked: Instant) -> bool {
        self.polls = self.polls.saturating_add(1);
        let since = if self.polls < FEWEST_POLLS { core_worked } else { self.last_work };
        now.saturating_duration_since(since.max(self.last_work)) > self.window
    }

    /// Learns from a pause that outlasted the window.
    pub(crate) fn woken(&mut self, now: Instant) {
        let pause = now.saturating_duration_since(self.last_work);
        let wanted = if pause <= LONGEST { pause.max(self.window) * 2 } else { self.window / 2 };
        self.window = wanted.clamp(SHORTEST, LONGEST);
        self.worked(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of ten pauses of this length end in sleep.
    fn sleeps(idle: &mut IdleWindow, micros: u64) -> usize {
        let mut pause = || {
            let now = idle.last_work + Duration::from_micros(micros);
            let slept = idle.has_passed(now, idle.last_work);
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
    fn on_a_busy_core_it_lasts_for_a_number_of_turns_however_long_they_are() {
        let start = Instant::now();
        let mut idle = IdleWindow::new(start);
        let mut turns = (1..).map(|nth| start + LONGEST * 2 * nth);
        assert_eq!(turns.position(|now| idle.has_passed(now, now)), Some(127));
    }

    #[test]
    fn long_pauses_shrink_the_window_to_its_shortest() {
        let mut idle = IdleWindow::new(Instant::now());
        sleeps(&mut idle, 150);
        assert_eq!(sleeps(&mut idle, 1000), 10);
        assert_eq!(idle.window, SHORTEST);
    }
}
