//! What a device tells its operator: a status, and log lines at a bounded rate.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::mem;
use std::num::NonZeroU64;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use executor::Bucket;
use parking_lot::{Mutex, MutexGuard};

use crate::vhost_user::{InterruptThread, Watchdog};

/// A device may log this many lines at once, and then one a second.
const LOG_BURST: u64 = 20;

/// A device, at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceStatus {
    /// Whether a VMM is attached.
    pub connected: bool,
    /// The virtio feature bits that the VMM negotiated.
    pub features: u64,
    /// The queues that the VMM has started.
    pub queues: Vec<QueueStatus>,
    /// The last thing that went wrong, with this VMM or an earlier one.
    pub last_error: Option<String>,
    /// How often a queue could not start or had to stop.
    pub ring_errors: u64,
}

/// A queue that a VMM has started.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QueueStatus {
    /// The queue's number within the device.
    pub index: u16,
    /// The number of descriptors in the queue's ring.
    pub size: u16,
    /// Whether the ring is packed rather than split.
    pub packed: bool,
    /// The CPU that serves the queue. A NIC's receive queue has none: each sender's CPU fills it.
    pub cpu: Option<usize>,
    /// Why the queue has stopped, if it has. Resetting the device starts it again.
    pub error: Option<String>,
}

#[derive(Debug)]
struct State {
    connected: bool,
    features: u64,
    queues: BTreeMap<u16, QueueStatus>,
    last_error: Option<String>,
    ring_errors: u64,
    budget: LogBudget,
}

/// Shared by a device's server and its queues, which touch it only when something happens.
#[derive(Debug)]
pub(crate) struct Report {
    name: String,
    state: Mutex<State>,
    /// Set for a vhost-user device, whose eventfds are not trusted.
    pub(crate) watchdog: OnceLock<Arc<Watchdog>>,
    /// Set once a VMM has shown that the cores must not signal it themselves.
    pub(crate) interrupt_thread: OnceLock<InterruptThread>,
}

impl Report {
    pub(crate) fn new(name: &str) -> Self {
        let state = State {
            connected: false,
            features: 0,
            queues: BTreeMap::new(),
            last_error: None,
            ring_errors: 0,
            budget: LogBudget::new(Instant::now()),
        };
        Self {
            name: name.into(),
            state: Mutex::new(state),
            watchdog: OnceLock::new(),
            interrupt_thread: OnceLock::new(),
        }
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn status(&self) -> DeviceStatus {
        let state = self.lock();
        DeviceStatus {
            connected: state.connected,
            features: state.features,
            queues: state.queues.values().cloned().collect(),
            last_error: state.last_error.clone(),
            ring_errors: state.ring_errors,
        }
    }

    pub(crate) fn set_connected(&self, connected: bool) {
        let mut state = self.lock();
        (state.connected, state.features) = (connected, 0);
        let allowed = state.budget.spend(Instant::now());
        drop(state);
        if let Some(suppressed) = allowed {
            let event = if connected { "connected" } else { "disconnected" };
            tracing::info!(device = self.name, suppressed, "VMM {event}");
        }
    }

    pub(crate) fn set_features(&self, features: u64) {
        self.lock().features = features;
    }

    pub(crate) fn queue_started(&self, queue: QueueStatus) {
        self.lock().queues.insert(queue.index, queue);
    }

    pub(crate) fn queue_stopped(&self, index: u16) {
        self.lock().queues.remove(&index);
    }

    pub(crate) fn queue_failed(&self, index: u16, cause: impl Display) {
        let mut state = self.lock();
        state.ring_errors += 1;
        if let Some(queue) = state.queues.get_mut(&index) {
            queue.error = Some(cause.to_string());
        }
        drop(state);
        self.error(format_args!("queue {index} stopped: {cause}"));
    }

    pub(crate) fn error(&self, problem: impl Display) {
        self.lock().last_error = Some(problem.to_string());
        self.warn(problem);
    }

    /// Logs trouble that passes, and so is not to stay in the status.
    pub(crate) fn warn(&self, problem: impl Display) {
        let allowed = self.lock().budget.spend(Instant::now());
        if let Some(suppressed) = allowed {
            tracing::warn!(device = self.name, suppressed, "{problem}");
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }
}

/// Bounds the rate of log lines, and counts those that it holds back.
#[derive(Debug)]
struct LogBudget {
    bucket: Bucket,
    suppressed: u64,
}

impl LogBudget {
    fn new(now: Instant) -> Self {
        let saved = Duration::from_secs(LOG_BURST - 1);
        Self { bucket: Bucket::new(NonZeroU64::MIN, saved, now), suppressed: 0 }
    }

    /// `Some` if a line may be logged, holding the number suppressed before it if there are any.
    fn spend(&mut self, now: Instant) -> Option<Option<u64>> {
        if !self.bucket.try_take(1, now) {
            self.suppressed += 1;
            return None;
        }
        Some(Some(mem::take(&mut self.suppressed)).filter(|&count| count > 0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gets_one_burst_then_a_line_a_second_that_counts_the_rest() {
        let start = Instant::now();
        let mut budget = LogBudget::new(start);
        assert_eq!((0..1000).filter_map(|_| budget.spend(start)).count(), 20);
        assert_eq!(budget.spend(start + Duration::from_secs(1)), Some(Some(980)));
        assert_eq!(budget.spend(start + Duration::from_secs(1)), None);
    }
}
