//! The one thread for work that a client can make expensive, such as a TLS handshake.

use std::io;

use executor::{Core, Handle, PollMode};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::Cores;

/// About a tenth of a CPU that a polling core wants all of.
const NICENESS: i32 = 10;

impl Cores {
    /// The background thread, which the first call starts. It keeps off the polling cores' CPUs or,
    /// if the process has no others, has a low priority. All devices share it, so work on it may
    /// be slow and must not wait for storage.
    pub fn background(&self) -> io::Result<Handle> {
        let mut thread = self.background.lock();
        if let Some(thread) = &*thread {
            return Ok(thread.handle().clone());
        }
        let started = thread.insert(Core::spawn("background", None, PollMode::Adaptive)?);
        self.keep_off_cores(started);
        Ok(started.handle().clone())
    }

    pub(super) fn keep_off_cores(&self, thread: &Core) {
        let cpus = self.pool.lock().cores.iter().map(|core| core.cpu).collect();
        thread.handle().send(move |_| avoid_cpus(cpus));
    }
}

/// Keeps the calling thread out of the way of work on `cpus`, as far as the host lets it.
fn avoid_cpus(cpus: Vec<usize>) {
    let _ = executor::unpin();
    let Ok(mut others) = sched_getaffinity(None) else { return };
    cpus.into_iter().filter(|&cpu| cpu < CpuSet::MAX_CPU).for_each(|cpu| others.unset(cpu));
    if sched_setaffinity(None, &others).is_err() {
        // On Linux this sets the priority of the calling thread alone.
        let _ = rustix::process::setpriority_process(None, NICENESS);
    }
}
