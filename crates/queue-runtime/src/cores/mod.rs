//! The polling cores, and the queues on them.
//!
//! Each `device` registers with the `pool`, and has a `placement` and a `worker` for each queue. What
//! concerns all devices reaches them as commands: to `balance` the load, or to `freeze` for a `handover`.
//! A `queue_set` obeys them for a device that is `served` through it.

mod background;
mod balance;
mod device;
mod freeze;
mod handover;
mod placement;
mod pool;
mod queue_set;
mod served;
mod worker;

use std::any::Any;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use executor::{Core, Handle, PollMode};
use parking_lot::Mutex;

pub use device::{Command, Commands, DeviceHandle, PlacementHint, RunState};
pub use freeze::{Frozen, HandoverError};
pub use handover::{Handover, HandoverRecord};
pub use placement::QueuePlacement;
use pool::{PollingCore, Pool};
pub use queue_set::{Event, Queue, QueueSet};
pub use served::ServedDevice;
pub use worker::{WorkerGuard, WorkerHandle};

/// One polling core, at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CoreStatus {
    /// The CPU that the core is pinned to.
    pub cpu: usize,
    /// Why the core runs without io_uring, if it does.
    pub io_uring: Result<(), String>,
    /// The queues that the core serves, apart from those for control and events.
    pub queues: usize,
    /// The time that the core has spent on work, as opposed to spinning or sleeping.
    pub busy: Duration,
    /// How often the core has gone to sleep.
    pub sleeps: u64,
}

/// Pinned threads that serve queues, and one unpinned control thread for connections and commands.
///
/// Clones share the threads, which end once the last clone and the last server are gone.
#[derive(Clone, Debug)]
pub struct Cores {
    pool: Arc<Pool>,
    control: Arc<Core>,
    shared: Arc<Mutex<Vec<Arc<dyn Any + Send + Sync>>>>,
    background: Arc<Mutex<Option<Core>>>,
}

impl Cores {
    /// Starts a polling thread on each of `cpus`.
    pub fn start(cpus: &[usize], mode: PollMode) -> io::Result<Self> {
        let control = Arc::new(Core::spawn("vhost-user", None, PollMode::Adaptive)?);
        let (pool, changes) = Pool::new(mode);
        let watched = Arc::downgrade(&pool);
        let balance = move |local| balance::run(local, watched, changes);
        control.handle().send(|local| local.spawn(balance(local.clone())));

        let cores = Self { pool, control, shared: Arc::default(), background: Arc::default() };
        cores.set_cpus(cpus)?;
        if let Some(cause) = cores.status().into_iter().find_map(|core| core.io_uring.err()) {
            tracing::warn!(
                "io_uring is not available ({cause}), so files are served by helper threads, \
                 which is slower; to get it, allow the io_uring system calls for this process"
            );
        }
        Ok(cores)
    }

    /// The control thread, on which a front end runs the task that obeys its [`Commands`]. All
    /// devices share the thread, so nothing on it may block.
    pub fn control(&self) -> &Handle {
        self.control.handle()
    }

    /// The one `T` that all devices on these cores share, such as a front end's helper thread.
    /// `make` makes it for the first caller, and it lasts as long as the cores.
    pub fn shared<T: Any + Send + Sync>(
        &self,
        make: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<Arc<T>> {
        let mut shared = self.shared.lock();
        if let Some(found) = shared.iter().find_map(|it| it.clone().downcast().ok()) {
            return Ok(found);
        }
        let made = Arc::new(make()?);
        shared.push(made.clone());
        Ok(made)
    }

    /// Changes the set of CPUs, and spreads the running queues over the new one.
    /// On an error nothing changes.
    pub fn set_cpus(&self, cpus: &[usize]) -> io::Result<()> {
        if cpus.is_empty() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "at least one CPU is needed"));
        }
        self.pool.lock().set_cpus(cpus)?;
        self.background.lock().iter().for_each(|thread| self.keep_off_cores(thread));
        Ok(())
    }

    /// Changes what the cores do when they find no work.
    pub fn set_mode(&self, mode: PollMode) {
        let mut pool = self.pool.lock();
        pool.mode = mode;
        pool.cores.iter().for_each(|core| core.thread.handle().set_mode(mode));
    }

    /// Sets whether queues move by themselves, as they do at first: off a core that is overloaded,
    /// and to one on the NUMA node of their data.
    pub fn set_balancing(&self, is_balancing: bool) {
        self.pool.lock().set_balancing(is_balancing);
    }

    /// The state of each polling core.
    pub fn status(&self) -> Vec<CoreStatus> {
        let pool = self.pool.lock();
        let describe = |core: &Arc<PollingCore>| {
            let handle = core.thread.handle();
            CoreStatus {
                cpu: core.cpu,
                io_uring: handle.io_uring_error().map_or(Ok(()), |error| Err(error.to_string())),
                queues: core.queues(),
                busy: handle.busy_time(),
                sleeps: handle.sleeps(),
            }
        };
        pool.cores.iter().map(describe).collect()
    }
}
