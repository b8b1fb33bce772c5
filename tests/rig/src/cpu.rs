//! The CPUs that this process may use. Their numbers are never assumed: a
//! container can be given any of the host's.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use rustix::process::getpid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The CPUs in the process's affinity mask, in ascending order.
pub fn allowed() -> Result<Vec<usize>> {
    let mask = sched_getaffinity(Some(getpid())).context("reading the affinity mask")?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).collect())
}

/// Runs `work` on a thread of its own, pinned to `cpu`.
pub fn run_on<T: Send>(cpu: usize, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let pinned = || {
        pin_this_thread(cpu).with_context(|| format!("pinning to CPU {cpu}"))?;
        work()
    };
    std::thread::scope(|scope| scope.spawn(pinned).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Confines the process that `command` starts, with all its threads, to `cpu`.
pub fn confine(command: &mut Command, cpu: usize) {
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(move || Ok(pin_this_thread(cpu)?)) };
}

fn pin_this_thread(cpu: usize) -> rustix::io::Result<()> {
    let mut mask = CpuSet::new();
    // The kernel refuses a mask that is left empty.
    if cpu < CpuSet::MAX_CPU {
        mask.set(cpu);
    }
    sched_setaffinity(None, &mask)
}
