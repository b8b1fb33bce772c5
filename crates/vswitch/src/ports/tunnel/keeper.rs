//! A tunnel's own thread, for all that may wait: it writes sequence numbers to the disk, follows the
//! paths' MTUs, and logs what goes wrong.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use super::plan::Plan;
use super::{TunnelError, status};
use crate::{Port, lock};

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Shared {
    plan: Mutex<Option<Arc<Plan>>>,
    /// Held while the thread uses a plan, so that an old one's keys are let go with it.
    round: Mutex<()>,
    is_to_stop: AtomicBool,
}

pub(super) struct Keeper {
    shared: Arc<Shared>,
    bell: Thread,
    thread: Option<JoinHandle<()>>,
}

impl Keeper {
    pub(super) fn start(port: &Port) -> Result<Self, TunnelError> {
        let name = port.switch.table().port(port.id).map(|own| own.name.to_string());
        let shared = Arc::new(Shared::default());
        let own = shared.clone();
        let run = move || own.run(&name.unwrap_or_default());
        let thread = thread::Builder::new().name("tunnel".into()).spawn(run);
        let thread = thread.map_err(TunnelError::of("starting a thread"))?;
        Ok(Self { shared, bell: thread.thread().clone(), thread: Some(thread) })
    }

    /// Unparking this has it reserve sequence numbers at once.
    pub(super) fn bell(&self) -> Thread {
        self.bell.clone()
    }

    pub(super) fn plan(&self) -> Option<Arc<Plan>> {
        lock(&self.shared.plan).clone()
    }

    pub(super) fn follow(&self, plan: Arc<Plan>) {
        let _round = lock(&self.shared.round);
        let old = lock(&self.shared.plan).replace(plan);
        old.iter().for_each(|old| save_windows(old));
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.shared.is_to_stop.store(true, SeqCst);
        self.bell.unpark();
        self.thread.take().map(JoinHandle::join);
        self.plan().iter().for_each(|plan| save_windows(plan));
    }
}

impl Shared {
    fn run(&self, name: &str) {
        let (mut due, mut logged) = (Instant::now() + INTERVAL, Vec::new());
        loop {
            thread::park_timeout(due.saturating_duration_since(Instant::now()));
            if self.is_to_stop.load(SeqCst) {
                return;
            }
            let (_round, now) = (lock(&self.round), Instant::now());
            let is_due = now >= due;
            if is_due {
                due = now + INTERVAL;
            }
            let Some(plan) = lock(&self.plan).clone() else { continue };
            plan.peers.iter().flat_map(|peer| &peer.outbound).for_each(|key| key.counter.top_up());
            if is_due {
                plan.follow_switch();
                plan.peers.iter().for_each(|peer| peer.path.measure_if_used());
                save_windows(&plan);
                let warnings = status::warnings(&plan, plan.time(now));
                for warning in warnings.iter().filter(|warning| !logged.contains(*warning)) {
                    tracing::warn!("port.{name}: {warning}");
                }
                logged = warnings;
            }
        }
    }
}

fn save_windows(plan: &Plan) {
    plan.peers.iter().flat_map(|peer| &peer.inbound).for_each(|key| key.guard.save());
}
