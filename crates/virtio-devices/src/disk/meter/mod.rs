//! A disk's counters and limits, which its queues share.

mod channel;
mod guest;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use bdev::{Bdev, ErrorPolicy, WriteClaim};
use executor::Local;

use super::admission::Admission;
use super::debt::Debt;
use super::histogram::UNIT_NANOS;
use super::stats::Counters;
use super::throttle::TICK;
use super::{DiskStats, Limit};
pub(crate) use channel::Metered;
use guest::History;

/// A request's tag has this many bits for its submitter and its colour. The rest hold the time of
/// its arrival, and wrap after 19 hours.
const TAG_BITS: u32 = 24;

/// Shared by all disks, so that those on one core wake at the same ticks.
static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// One disk's counters and limits.
#[derive(Debug)]
pub(crate) struct Meter {
    pub(crate) policy: Arc<ErrorPolicy>,
    state: Mutex<State>,
    /// Counts the changes of limits and of admission.
    version: AtomicU64,
}

#[derive(Debug, Default)]
struct State {
    limits: Vec<Limit>,
    /// Counts the changes of limits. Only those cancel a debt, since a guest can change its admission.
    limits_version: u64,
    /// When the requests that drains let through early would have been due.
    settled_at: Option<Instant>,
    /// The drains whose requests are not all booked yet.
    debtors: usize,
    /// As many as there have been channels at once. One whose counters no one shares is free.
    seats: Vec<(Arc<Counters>, Waker)>,
    /// Keeps the storage here while the guest's rings stop and start.
    claim: Option<WriteClaim>,
    admission: Admission,
    history: History,
}

impl State {
    fn wake_seats(&self) {
        self.seats.iter().for_each(|(_, waker)| waker.wake_by_ref());
    }

    /// Books some of `debt`, and returns how long to wait before the next part, if there is one.
    fn pay(&mut self, debt: &mut Debt, now: Instant) -> Option<Duration> {
        let wait = debt.pay(now);
        self.settled_at = self.settled_at.max((!wait.is_zero()).then(|| now + wait));
        (!debt.is_paid()).then_some(wait)
    }
}

/// Keeps a meter's new channels closed while it pays, unless the limits change.
struct Debtor {
    meter: Weak<Meter>,
    limits_version: u64,
}

impl Debtor {
    fn with_state<T>(&self, act: impl FnOnce(&mut State) -> T) -> Option<T> {
        let meter = self.meter.upgrade()?;
        let mut state = meter.lock();
        (state.limits_version == self.limits_version).then(|| act(&mut state))
    }

    async fn pay(self, local: Local, mut debt: Debt, first_wait: Duration) {
        let mut next = Some(first_wait);
        while let Some(wait) = next {
            local.sleep(wait.max(TICK)).await;
            next = self.with_state(|state| state.pay(&mut debt, local.now())).flatten();
        }
    }
}

impl Drop for Debtor {
    fn drop(&mut self) {
        self.with_state(|state| {
            state.debtors -= 1;
            state.wake_seats();
        });
    }
}

impl Meter {
    pub(crate) fn new(policy: Arc<ErrorPolicy>) -> Arc<Self> {
        Arc::new(Self { policy, state: Mutex::default(), version: 0.into() })
    }

    /// Makes this process the writer of `bdev` as soon as it can be, and until the claim is dropped.
    pub(crate) fn claim(&self, bdev: &dyn Bdev) {
        let claim = bdev.claim_writing();
        self.lock().claim = claim;
    }

    /// For a disk that has no channel open.
    pub(crate) fn drop_claim(&self) {
        self.lock().claim = None;
    }

    /// Replaces the limits, also for the requests that are waiting.
    pub(crate) fn set_limits(&self, limits: &[Limit]) {
        let mut state = self.lock();
        if state.limits != limits {
            state.limits = limits.into();
            state.limits_version += 1;
            (state.settled_at, state.debtors) = (None, 0);
            self.renew(&state);
        }
    }

    /// Has the channels look at the state again.
    fn renew(&self, state: &State) {
        self.version.fetch_add(1, Relaxed);
        state.wake_seats();
    }

    pub(crate) fn stats(&self) -> DiskStats {
        let (held, state) = (self.policy.held(), self.lock());
        let mut total =
            DiskStats { held, refusal: state.admission.refusal(), ..DiskStats::default() };
        for (counters, _) in &state.seats {
            counters.add_to(&mut total);
            if let since @ 1.. = counters.waiting_since.load(Relaxed) {
                let units = (stamp(EPOCH.elapsed()) | 1).wrapping_sub(since) >> TAG_BITS;
                total.longest_wait =
                    total.longest_wait.max(Duration::from_nanos(units) * UNIT_NANOS);
            }
        }
        total
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A time in the histogram's units, placed above a tag.
#[inline(always)]
fn stamp(since_epoch: Duration) -> u64 {
    units(since_epoch) << TAG_BITS
}

#[inline(always)]
fn units(since_epoch: Duration) -> u64 {
    since_epoch.as_secs() * u64::from(1_000_000_000 / UNIT_NANOS)
        + u64::from(since_epoch.subsec_nanos() / UNIT_NANOS)
}
