//! Equal shares for groups of pollers, however many each has.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

/// Pollers on one executor that together get one poller's share of it: while several of them
/// have work, they take turns.
#[derive(Clone, Debug, Default)]
pub struct Team(Arc<Tally>);

/// Only the executor's thread writes these.
#[derive(Debug, Default)]
struct Tally {
    busy: AtomicUsize,
    /// In nanoseconds: see [`Shares`](crate::shares::Shares).
    account: AtomicU64,
}

impl Team {
    #[inline]
    pub(crate) fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    #[inline]
    pub(crate) fn account(&self) -> u64 {
        self.0.account.load(Relaxed)
    }

    #[inline]
    pub(crate) fn set_account(&self, account: u64) {
        self.0.account.store(account, Relaxed);
    }
}

pub(crate) struct Member {
    pub(crate) team: Team,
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
            (false, true) => _ = self.team.0.busy.fetch_add(1, Relaxed),
            (true, false) => _ = self.team.0.busy.fetch_sub(1, Relaxed),
            _ => {}
        }
    }

    /// Whether to sit this turn out: a busy member does so once for each other busy member.
    #[inline]
    pub(crate) fn rests(&mut self) -> bool {
        let rests = self.is_busy && self.rested + 1 < self.team.0.busy.load(Relaxed);
        self.rested = if rests { self.rested + 1 } else { 0 };
        rests
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.set_busy(false);
    }
}
