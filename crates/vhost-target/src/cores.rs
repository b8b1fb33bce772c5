//! The polling cores, and which of them gets a queue.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use executor::{Core, Local, PollMode};
use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures_channel::oneshot;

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
    pub(crate) pool: Arc<Pool>,
    pub(crate) control: Arc<Core>,
}

impl Cores {
    /// Starts a polling thread on each of `cpus`.
    pub fn start(cpus: &[usize], mode: PollMode) -> io::Result<Self> {
        let control = Arc::new(Core::spawn("vhost-user", None, PollMode::Adaptive)?);
        let members = Mutex::new(Members { cores: Vec::new(), mode, watchers: Vec::new() });
        let cores = Self { pool: Arc::new(Pool(members)), control };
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
        let mut members = self.pool.lock();
        let mut cores: Vec<Arc<PollingCore>> = Vec::new();
        for &cpu in cpus {
            if !cores.iter().any(|core| core.cpu == cpu) {
                let running = members.cores.iter().find(|core| core.cpu == cpu).cloned();
                cores.push(running.map_or_else(|| PollingCore::spawn(cpu, members.mode), Ok)?);
            }
        }
        members.cores = cores;
        members.watchers.retain(|watcher| watcher.unbounded_send(()).is_ok());
        Ok(())
    }

    /// Changes what the cores do when they find no work.
    pub fn set_mode(&self, mode: PollMode) {
        let mut members = self.pool.lock();
        members.mode = mode;
        members.cores.iter().for_each(|core| core.thread.handle().set_mode(mode));
    }

    /// The state of each polling core.
    pub fn status(&self) -> Vec<CoreStatus> {
        let describe = |core: &Arc<PollingCore>| {
            let handle = core.thread.handle();
            CoreStatus {
                cpu: core.cpu,
                io_uring: handle.io_uring_error().map_or(Ok(()), |error| Err(error.to_string())),
                queues: core.queues.load(Relaxed),
                busy: handle.busy_time(),
                sleeps: handle.sleeps(),
            }
        };
        self.pool.lock().cores.iter().map(describe).collect()
    }
}

#[derive(Debug)]
struct PollingCore {
    cpu: usize,
    node: Option<u32>,
    thread: Core,
    queues: AtomicUsize,
}

impl PollingCore {
    fn spawn(cpu: usize, mode: PollMode) -> io::Result<Arc<Self>> {
        let thread = Core::spawn(&format!("core-{cpu}"), Some(cpu), mode)?;
        Ok(Arc::new(Self { cpu, node: node_of(cpu), thread, queues: AtomicUsize::new(0) }))
    }
}

/// The NUMA node of a CPU, if Linux says.
fn node_of(cpu: usize) -> Option<u32> {
    let mut entries = std::fs::read_dir(format!("/sys/devices/system/cpu/cpu{cpu}")).ok()?;
    entries.find_map(|entry| entry.ok()?.file_name().to_str()?.strip_prefix("node")?.parse().ok())
}

#[derive(Debug)]
struct Members {
    /// Never empty, once started.
    cores: Vec<Arc<PollingCore>>,
    mode: PollMode,
    watchers: Vec<UnboundedSender<()>>,
}

/// The cores that new queues can go to.
#[derive(Debug)]
pub(crate) struct Pool(Mutex<Members>);

impl Pool {
    /// A seat on a core that is near the data, if any is: the one with the fewest of `siblings`,
    /// then with the fewest queues of all. A light queue is not counted there.
    pub(crate) fn seat(
        &self,
        siblings: &[usize],
        is_light: bool,
        is_near: impl Fn(u32) -> bool,
    ) -> io::Result<Seat> {
        let members = self.lock();
        let load = |core: &&Arc<PollingCore>| {
            let siblings = siblings.iter().filter(|&&cpu| cpu == core.cpu).count();
            (!core.node.is_none_or(&is_near), siblings, core.queues.load(Relaxed))
        };
        let core = members.cores.iter().min_by_key(load);
        let core = core.ok_or_else(|| io::Error::other("there is no core"))?;
        core.queues.fetch_add((!is_light).into(), Relaxed);
        Ok(Seat { core: core.clone(), is_light })
    }

    /// Yields each time the set of cores changes.
    pub(crate) fn changes(&self) -> UnboundedReceiver<()> {
        let (sender, receiver) = unbounded();
        let mut members = self.lock();
        members.watchers.retain(|watcher| !watcher.is_closed());
        members.watchers.push(sender);
        receiver
    }

    fn lock(&self) -> MutexGuard<'_, Members> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One queue's place on a core. A core that has left the pool runs until its last seat is gone.
#[derive(Debug)]
pub(crate) struct Seat {
    core: Arc<PollingCore>,
    pub(crate) is_light: bool,
}

impl Seat {
    pub(crate) fn cpu(&self) -> usize {
        self.core.cpu
    }

    /// Does `job` on the core.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Local) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (reply, done) = oneshot::channel();
        self.core.thread.handle().send(move |local| drop(reply.send(job(local))));
        done.await.map_err(|_| io::Error::other("its core has ended"))?
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.core.queues.fetch_sub((!self.is_light).into(), Relaxed);
    }
}
