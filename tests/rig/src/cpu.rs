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
        sched_setaffinity(None, &mask_of(&[cpu]))
            .with_context(|| format!("pinning to CPU {cpu}"))?;
        work()
    };
    std::thread::scope(|scope| scope.spawn(pinned).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Confines the process that `command` starts, with all its threads, to `cpu`.
pub fn confine(command: &mut Command, cpu: usize) {
    confine_to(command, &[cpu]);
}

/// Confines the process that `command` starts, with all its threads, to `cpus`.
pub fn confine_to(command: &mut Command, cpus: &[usize]) {
    let mask = mask_of(cpus);
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(move || Ok(sched_setaffinity(None, &mask)?)) };
}

fn mask_of(cpus: &[usize]) -> CpuSet {
    let mut mask = CpuSet::new();
    // The kernel refuses a mask that is left empty.
    cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU).for_each(|&cpu| mask.set(cpu));
    mask
}
