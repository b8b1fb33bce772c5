//! Keeps storage that hangs from holding up every change.
//!
//! Changes run one at a time, and stopping a resource waits for its storage. A change that has
//! waited long, with another queued behind it, leaves the stop to finish by itself. Until it has,
//! a write may still land, so nothing new may have that storage.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tokio::sync::OwnedMutexGuard;

use super::engine::Engine;
use super::live::{self, Ending, Instances};
use crate::text::list;
use crate::topology::{Id, Problem, Problems, Topology};

/// How long a stop may keep another change waiting.
const PATIENCE: Duration = Duration::from_secs(5);
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

/// The changes that wait for their turn.
static QUEUED: AtomicUsize = AtomicUsize::new(0);

type Stop = (JoinHandle<()>, BTreeSet<Id>);

/// The stops that were left to themselves, each with the storage that it may still write.
static LINGERING: Mutex<Vec<Stop>> = Mutex::new(Vec::new());

fn lingering() -> MutexGuard<'static, Vec<Stop>> {
    let mut stops = LINGERING.lock().unwrap_or_else(PoisonError::into_inner);
    stops.retain(|(thread, _)| !thread.is_finished());
    stops
}

/// Waits for the turn to make a change.
pub(crate) async fn turn(engine: &Arc<tokio::sync::Mutex<Engine>>) -> OwnedMutexGuard<Engine> {
    struct Queued;
    impl Drop for Queued {
        fn drop(&mut self) {
            QUEUED.fetch_sub(1, Relaxed);
        }
    }
    QUEUED.fetch_add(1, Relaxed);
    let _queued = Queued;
    engine.clone().lock_owned().await
}

/// Runs `stop`, which drains and flushes what writes to `storage`.
pub(crate) fn wait_for(
    storage: BTreeSet<Id>,
    stop: impl FnOnce() -> Problems + Send + 'static,
) -> Problems {
    // Of no capacity, so that either we take the outcome or the thread logs it.
    let (reply, stopped) = mpsc::sync_channel(0);
    let spawned = thread::Builder::new().name("stop".into()).spawn(move || {
        if let Err(mpsc::SendError(problems)) = reply.send(stop()) {
            problems.into_iter().for_each(|problem| tracing::warn!("{problem}"));
        }
    });
    // With no thread to be had, `stop` has been dropped, and with it what it was to stop.
    let thread = match spawned {
        Ok(thread) => thread,
        Err(error) => return Problem::from_error(error).into(),
    };
    let start = Instant::now();
    while start.elapsed() < PATIENCE || QUEUED.load(Relaxed) == 0 {
        match stopped.recv_timeout(LOOK_INTERVAL) {
            Err(RecvTimeoutError::Timeout) => {}
            outcome => return outcome.unwrap_or_default(),
        }
    }
    let cause =
        format!("the last writes to {} have not been drained and flushed yet", list(&storage));
    lingering().push((thread, storage));
    Problem::new(cause, "that goes on in the background; check the storage").into()
}

/// [`live::end`], for a change.
pub(super) fn end(instances: Instances, topology: &Topology, how: Ending) -> Problems {
    if instances.is_empty() {
        return Problems::default();
    }
    let mut storage = topology.with_storage(&instances.keys().cloned().collect());
    storage.retain(|id| !id.section.family().is_device);
    let topology = topology.clone();
    wait_for(storage, move || live::end(instances, &topology, how))
}

/// Fails if a lingering stop may still write `id`.
pub(crate) fn check(id: &Id) -> Result<(), Problem> {
    if !lingering().iter().any(|(_, storage)| storage.contains(id)) {
        return Ok(());
    }
    let cause = format!("the last user of {id} still waits for its storage");
    Err(Problem::new(cause, "try again when that answers"))
}

/// Fails if any stop lingers, of which another process would not know.
pub(super) fn check_all() -> Result<(), Problem> {
    let storage: Vec<_> = lingering().iter().flat_map(|(_, storage)| storage.clone()).collect();
    storage.iter().try_for_each(check)
}

/// Waits for the stops that linger.
pub(super) fn finish() {
    let stops = std::mem::take(&mut *lingering());
    stops.into_iter().for_each(|(thread, _)| _ = thread.join());
}
