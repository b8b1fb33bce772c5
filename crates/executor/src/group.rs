//! Equal shares for groups of pollers, however many each has.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::Activity;

/// One poll in this many is timed. It is prime, so as not to fall in step with a workload.
const SAMPLE: u8 = 61;

/// Pollers on one executor that together get one poller's share of it: while several of them
/// have work, they take turns.
#[derive(Clone, Debug, Default)]
pub struct SchedulingGroup {
    counters: Arc<Counters>,
    nanos: Arc<AtomicU64>,
}

/// What a group's handles share. Only the executor's thread writes it.
#[derive(Debug, Default)]
struct Counters {
    busy: AtomicUsize,
    /// The core time charged to the group, in nanoseconds: see
    /// [`FairShare`](crate::fair_share::FairShare).
    account: AtomicU64,
}

impl SchedulingGroup {
    /// A handle on this group whose [`busy_time`](Self::busy_time) is counted separately.
    #[doc(hidden)]
    #[must_use]
    pub fn timed_apart(&self) -> Self {
        Self { counters: self.counters.clone(), nanos: Arc::default() }
    }

    /// The time that the group's pollers have worked, estimated from a sample.
    #[doc(hidden)]
    pub fn busy_time(&self) -> Duration {
        Duration::from_nanos(self.nanos.load(Relaxed))
    }

    #[inline]
    pub(crate) fn id(&self) -> usize {
        Arc::as_ptr(&self.counters).addr()
    }

    #[inline]
    pub(crate) fn account(&self) -> u64 {
        self.counters.account.load(Relaxed)
    }

    #[inline]
    pub(crate) fn set_account(&self, account: u64) {
        self.counters.account.store(account, Relaxed);
    }
}

pub(crate) struct Member {
    pub(crate) group: SchedulingGroup,
    is_busy: bool,
    rested: usize,
    untimed: u8,
}

impl Member {
    pub(crate) fn of(group: &SchedulingGroup) -> Self {
        Self { group: group.clone(), is_busy: false, rested: 0, untimed: 0 }
    }

    #[inline]
    pub(crate) fn time(&mut self, poll: impl FnOnce() -> Activity) -> Activity {
        self.untimed += 1;
        let start = (self.untimed == SAMPLE).then(Instant::now);
        let activity = poll();
        if let Some(start) = start {
            self.untimed = 0;
            if activity == Activity::Worked {
                let nanos = (start.elapsed() * SAMPLE.into()).as_nanos();
                self.group.nanos.fetch_add(nanos.try_into().unwrap_or_default(), Relaxed);
            }
        }
        activity
    }

    #[inline]
    pub(crate) fn set_busy(&mut self, busy: bool) {
        match (mem::replace(&mut self.is_busy, busy), busy) {
            // Out of step with the others, so that no turn has a burst from each.
            (false, true) => {
                self.rested = self.group.counters.busy.fetch_add(1, Relaxed).saturating_sub(1)
            }
            (true, false) => _ = self.group.counters.busy.fetch_sub(1, Relaxed),
            _ => {}
        }
    }

    /// Whether to sit this turn out: a busy member does so once for each other busy member.
    #[inline]
    pub(crate) fn rests(&mut self) -> bool {
        let rests = self.is_busy && self.rested + 1 < self.group.counters.busy.load(Relaxed);
        self.rested = if rests { self.rested + 1 } else { 0 };
        rests
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.set_busy(false);
    }
}
