//! Stops that go on in the background, because their storage hangs.
//!
//! Stopping a resource waits for its storage. A change that has waited long, while others have
//! come or wait, leaves the stop to finish by itself. Until it has, a write may still land, so
//! nothing new may have that storage.

use std::collections::BTreeSet;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use control_api::text::list;
use parking_lot::Mutex;

use crate::topology::{Id, Problem, Problems, Topology};
use crate::workers::{TICK, Task};
use crate::{Ending, Engine, Instances};

/// How long a stop may keep another change waiting.
const TIMEOUT: Duration = Duration::from_secs(5);

/// For each detached stop, the storage that it may still write. The stop owns that set.
#[derive(Default)]
pub(crate) struct DetachedStops(Mutex<Vec<Weak<BTreeSet<Id>>>>);

impl DetachedStops {
    pub(crate) fn storage(&self) -> BTreeSet<Id> {
        let mut stops = self.0.lock();
        stops.retain(|stop| stop.strong_count() > 0);
        stops.iter().filter_map(Weak::upgrade).flat_map(|storage| (*storage).clone()).collect()
    }

    /// Waits until all have ended.
    pub(crate) fn finish(&self) {
        while self.0.lock().iter().any(|stop| stop.strong_count() > 0) {
            thread::sleep(TICK);
        }
    }
}

impl Engine {
    /// Runs `stop`, which drains and flushes what writes to `storage`, as a step of a change.
    pub fn wait_for_stop(
        &self,
        storage: BTreeSet<Id>,
        stop: impl FnOnce() -> Problems + Send + 'static,
    ) -> Problems {
        // The channel has no capacity, so that either we take the outcome or the task logs it.
        let (reply, stopped) = mpsc::sync_channel(0);
        let (names, storage) = (list(&storage), Arc::new(storage));
        let in_progress = Arc::downgrade(&storage);
        let stop = Arc::new(Mutex::new(Some(stop)));
        let own_stop = stop.clone();
        let task = Task::new(move || {
            let stop = stop.lock().take();
            if let Some(Err(mpsc::SendError(problems))) = stop.map(|stop| reply.send(stop())) {
                problems.into_iter().for_each(|problem| tracing::warn!("{problem}"));
            }
            drop(storage);
        });
        self.workers.submit_first(task.clone());
        let start = Instant::now();
        while start.elapsed() < TIMEOUT || !self.locks.is_contended() {
            if !self.workers.top_up() && task.cancel() {
                let stop = own_stop.lock().take();
                return stop.map(|stop| stop()).unwrap_or_default();
            }
            match stopped.recv_timeout(TICK) {
                Err(RecvTimeoutError::Timeout) => {}
                outcome => return outcome.unwrap_or_default(),
            }
        }
        self.detached.0.lock().push(in_progress);
        let cause = format!("the last writes to {names} have not been drained and flushed yet");
        Problem::new(cause, "that goes on in the background; check the storage").into()
    }

    /// [`Self::end`], as a step of a change.
    pub(crate) fn end_or_detach(
        &self,
        instances: Instances,
        topology: &Topology,
        how: Ending,
    ) -> Problems {
        if instances.is_empty() {
            return Problems::default();
        }
        let mut storage = topology.with_storage(&instances.keys().cloned().collect());
        storage.retain(|id| !id.section.is_device());
        let (engine, topology) = (self.share(), topology.clone());
        self.wait_for_stop(storage, move || engine.end(instances, &topology, how))
    }

    /// The storage that a detached stop may still write, or that an abandoned start still opens.
    pub fn unreleased(&self) -> BTreeSet<Id> {
        &self.detached.storage() | &self.locks.abandoned()
    }

    /// Fails if `id` is [unreleased](Self::unreleased).
    pub fn check_released(&self, id: &Id) -> Result<(), Problem> {
        if !self.unreleased().contains(id) {
            return Ok(());
        }
        let cause = format!("the last user of {id} still waits for its storage");
        Err(Problem { may_pass: true, ..Problem::new(cause, "try again when that answers") })
    }
}
