//! A disk's counters and limits, which its queues share.

mod admission;
mod changes;
mod channel;
mod failure;
mod histogram;
mod stall_detector;
mod stats;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use bdev::{Bdev, ErrorPolicy, WriteClaim};
use executor::Local;
use parking_lot::{Mutex, MutexGuard};

use crate::Limit;
use crate::limit::deferred_charge::DeferredCharges;
use crate::limit::throttle::TICK;
pub use admission::{Admission, AdmissionControl, Refusal};
use changes::History;
pub use changes::RECENT_CHANGES;
pub use channel::Metered;
pub use failure::{can_repeat, failure};
pub use histogram::Histogram;
use histogram::UNIT_NANOS;
use stats::Counters;
pub use stats::{DiskStats, OpStats};

/// A request's tag has this many bits for its submitter and its colour. The rest hold the time of
/// its arrival, and wrap after 19 hours.
const TAG_BITS: u32 = 24;

/// The origin of all stamps. Disks share it, so that all on one core wake at the same ticks.
static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// One disk's counters and limits.
#[derive(Debug)]
pub struct Meter {
    policy: Arc<ErrorPolicy>,
    admission_control: Option<Arc<dyn AdmissionControl>>,
    state: Mutex<State>,
    /// Counts the changes of limits and of admission.
    version: AtomicU64,
}

#[derive(Debug, Default)]
struct State {
    limits: Vec<Limit>,
    /// Counts the changes of limits. Only they cancel deferred charges, since a guest can
    /// change its admission.
    limits_version: u64,
    /// When the requests that drains let through early would have been due.
    charged_until: Option<Instant>,
    /// The drains whose requests are not all reserved yet.
    deferred_tasks: usize,
    /// A slot for each channel that has been open at once. A slot whose counters no one shares is free.
    channels: Vec<(Arc<Counters>, Waker)>,
    /// Keeps the right to write the storage in this process while the guest's rings stop and start.
    claim: Option<WriteClaim>,
    history: History,
}

impl State {
    fn wake_channels(&self) {
        self.channels.iter().for_each(|(_, waker)| waker.wake_by_ref());
    }

    /// Reserves some of `deferred`, and returns how long to wait before the next part, if there is one.
    fn charge(&mut self, deferred: &mut DeferredCharges, now: Instant) -> Option<Duration> {
        let wait = deferred.charge(now);
        self.charged_until = self.charged_until.max((!wait.is_zero()).then(|| now + wait));
        (!deferred.is_empty()).then_some(wait)
    }
}

/// Keeps a meter's new channels closed while it charges a drain's requests, unless the limits change.
struct DeferredChargeTask {
    meter: Weak<Meter>,
    limits_version: u64,
}

impl DeferredChargeTask {
    fn with_state<T>(&self, act: impl FnOnce(&mut State) -> T) -> Option<T> {
        let meter = self.meter.upgrade()?;
        let mut state = meter.lock();
        (state.limits_version == self.limits_version).then(|| act(&mut state))
    }

    async fn charge(self, local: Local, mut deferred: DeferredCharges, first_wait: Duration) {
        let mut next = Some(first_wait);
        while let Some(wait) = next {
            local.sleep(wait.max(TICK)).await;
            next = self.with_state(|state| state.charge(&mut deferred, local.now())).flatten();
        }
    }
}

impl Drop for DeferredChargeTask {
    fn drop(&mut self) {
        self.with_state(|state| {
            state.deferred_tasks -= 1;
            state.wake_channels();
        });
    }
}

impl Meter {
    /// A meter with no limits, whose channels hold or fail requests in trouble as `policy` says.
    pub fn new(policy: Arc<ErrorPolicy>) -> Arc<Self> {
        Arc::new(Self::build(policy, None))
    }

    /// A meter whose channels let requests in only as `control` says.
    pub fn with_admission_control(
        policy: Arc<ErrorPolicy>,
        control: Arc<dyn AdmissionControl>,
    ) -> Arc<Self> {
        Arc::new(Self::build(policy, Some(control)))
    }

    fn build(
        policy: Arc<ErrorPolicy>,
        admission_control: Option<Arc<dyn AdmissionControl>>,
    ) -> Self {
        Self { policy, admission_control, state: Mutex::default(), version: 0.into() }
    }

    /// What the meter's channels do with requests while the storage is in trouble.
    pub fn policy(&self) -> &Arc<ErrorPolicy> {
        &self.policy
    }

    fn admission(&self) -> Admission {
        let control = self.admission_control.as_ref();
        control.map_or(Admission::Open, |control| control.admission(self.policy.get()))
    }

    /// Whether a flush is the one that must fail.
    fn take_lost_writes(&self) -> bool {
        let is_lost = self.admission_control.as_ref().is_some_and(|it| it.take_lost_writes());
        if is_lost {
            self.refresh();
        }
        is_lost
    }

    /// Makes this process the writer of `bdev` as soon as it can be, and until the claim is dropped.
    pub fn claim(&self, bdev: &dyn Bdev) {
        let claim = bdev.claim_writing();
        self.lock().claim = claim;
    }

    /// Gives up the claim, for a disk that has no channel open.
    pub fn drop_claim(&self) {
        self.lock().claim = None;
    }

    /// Replaces the limits, also for the requests that are waiting.
    pub fn set_limits(&self, limits: &[Limit]) {
        let mut state = self.lock();
        if state.limits != limits {
            state.limits = limits.into();
            state.limits_version += 1;
            (state.charged_until, state.deferred_tasks) = (None, 0);
            self.notify_channels(&state);
        }
    }

    /// Has the channels ask the [`AdmissionControl`] again.
    pub fn refresh(&self) {
        self.notify_channels(&self.lock());
    }

    fn notify_channels(&self, state: &State) {
        self.version.fetch_add(1, Relaxed);
        state.wake_channels();
    }

    /// The sum of all channels' counters. This waits for no storage.
    pub fn stats(&self) -> DiskStats {
        let refusal = self.admission_control.as_ref().and_then(|control| control.refusal());
        let (held, state) = (self.policy.held(), self.lock());
        let mut total = DiskStats { held, refusal, ..DiskStats::default() };
        for (counters, _) in &state.channels {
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
        self.state.lock()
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
