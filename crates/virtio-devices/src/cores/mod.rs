//! The polling cores, and the queues on them.
//!
//! Each device is a `tenant` of the `pool`, and has a `seat` for each queue. What concerns all
//! devices reaches them as orders: to `balance` the load, or to `freeze` for a handover.

mod balance;
mod freeze;
mod pool;
mod seat;
mod tenant;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use executor::{Core, PollMode};

pub use freeze::{Frozen, HandoverError};
use pool::{PollingCore, Pool};
pub(crate) use seat::Seat;
pub(crate) use tenant::{Gate, Order, Orders, Tenant, Wish};

/// One polling core, at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CoreStatus {
    /// The CPU that it is pinned to.
    pub cpu: usize,
    /// Why it runs without io_uring, if it does.
    pub io_uring: Result<(), String>,
    /// The queues that it serves, apart from those for control and events.
    pub queues: usize,
    /// The time that it has spent on work, as opposed to spinning or sleeping.
    pub busy: Duration,
    /// How often it has gone to sleep.
    pub sleeps: u64,
}

/// Pinned threads that serve queues, and one unpinned thread that speaks vhost-user.
///
/// Clones share the threads, which end once the last clone and the last server are gone.
#[derive(Clone, Debug)]
pub struct Cores {
    pool: Arc<Pool>,
    pub(crate) control: Arc<Core>,
}

impl Cores {
    /// Starts a polling thread on each of `cpus`.
    pub fn start(cpus: &[usize], mode: PollMode) -> io::Result<Self> {
        let control = Arc::new(Core::spawn("vhost-user", None, PollMode::Adaptive)?);
        let (pool, changes) = Pool::new(mode);
        let watched = Arc::downgrade(&pool);
        let balance = move |local| balance::run(local, watched, changes);
        control.handle().send(|local| local.spawn(balance(local.clone())));

        let cores = Self { pool, control };
        cores.set_cpus(cpus)?;
        if let Some(cause) = cores.status().into_iter().find_map(|core| core.io_uring.err()) {
            tracing::warn!(
                "io_uring is not available ({cause}), so files are served by helper threads, \
                 which is slower; to get it, allow the io_uring system calls for this process"
            );
        }
        Ok(cores)
    }

    /// Changes the set of CPUs, and spreads the running queues over the new one.
    /// On an error nothing changes.
    pub fn set_cpus(&self, cpus: &[usize]) -> io::Result<()> {
        if cpus.is_empty() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "at least one CPU is needed"));
        }
        self.pool.lock().set_cpus(cpus)
    }

    /// Changes what the cores do when they find no work.
    pub fn set_mode(&self, mode: PollMode) {
        let mut members = self.pool.lock();
        members.mode = mode;
        members.cores.iter().for_each(|core| core.thread.handle().set_mode(mode));
    }

    /// Sets whether queues move by themselves, as they do at first: off a core that is overloaded,
    /// and to one on the NUMA node of their data.
    pub fn set_balancing(&self, is_balancing: bool) {
        self.pool.lock().set_balancing(is_balancing);
    }

    /// The state of each polling core.
    pub fn status(&self) -> Vec<CoreStatus> {
        let members = self.pool.lock();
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
        members.cores.iter().map(describe).collect()
    }
}
