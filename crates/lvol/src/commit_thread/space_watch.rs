//! Logs when the pool runs low or full, and looks for growth of the base while writes wait.

use std::time::{Duration, Instant};

use bdev::Bdev;

use crate::Usage;
use crate::shared::Shared;

const INTERVAL: Duration = Duration::from_secs(1);
/// A pool that hovers at a threshold is reported this often.
const LOG_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct SpaceWatch {
    /// Whether the pool was low, and whether it was full, at the last look.
    was: [bool; 2],
    /// When each of the two was last logged.
    logged: [Option<Instant>; 2],
    next_look: Option<Instant>,
}

impl SpaceWatch {
    pub(super) fn next_look(&self) -> Option<Instant> {
        self.next_look
    }

    /// Checks the pool's space, and returns whether held writes should try again.
    pub(super) fn look(&mut self, base: &dyn Bdev, shared: &Shared) -> bool {
        let (usage, now, label) = (Usage::of(shared), Instant::now(), &shared.label);
        let is_wanted = shared.space().is_wanted;
        if self.has_become(0, usage.is_low, now) {
            let percent = usage.percent();
            tracing::warn!("{label}: {percent}% full; {}", usage.remedy());
        }
        if self.has_become(1, is_wanted || self.was[1] && usage.free == 0, now) {
            tracing::error!(
                "{label}: full, so first writes wait; grow its base, or delete something"
            );
        }

        if !is_wanted {
            self.next_look = None;
        } else if *self.next_look.get_or_insert(now + INTERVAL) <= now {
            self.next_look = None;
            // A base that cannot tell its size now is asked again in a second.
            let _ = base.refresh();
            shared.space().grow(shared.geometry.clusters_in(base.info()));
            return true;
        }
        false
    }

    fn has_become(&mut self, which: usize, is_so: bool, now: Instant) -> bool {
        let is_first = is_so && !self.was[which];
        self.was[which] = is_so;
        let is_due = is_first && self.logged[which].is_none_or(|last| now - last > LOG_INTERVAL);
        if is_due {
            self.logged[which] = Some(now);
        }
        is_due
    }
}
