//! Equal shares for groups of pollers, however many each has.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Pollers on one executor that together get one poller's share of it: while several of them
/// have work, they take turns.
#[derive(Clone, Debug, Default)]
pub struct Team {
    busy: Arc<AtomicUsize>,
}

pub(crate) struct Member {
    team: Team,
    is_busy: bool,
    rested: usize,
}

impl Member {
    pub(crate) fn of(team: &Team) -> Self {
        Self { team: team.clone(), is_busy: false, rested: 0 }
    }

    #[inline]
    pub(crate) fn set_busy(&mut self, busy: bool) {
        match (mem::replace(&mut self.is_busy, busy), busy) {
            (false, true) => _ = self.team.busy.fetch_add(1, Relaxed),
            (true, false) => _ = self.team.busy.fetch_sub(1, Relaxed),
            _ => {}
        }
    }

    /// Whether to sit this turn out: a busy member does so once for each other busy member.
    #[inline]
    pub(crate) fn rests(&mut self) -> bool {
        let rests = self.is_busy && self.rested + 1 < self.team.busy.load(Relaxed);
        self.rested = if rests { self.rested + 1 } else { 0 };
        rests
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.set_busy(false);
    }
}
