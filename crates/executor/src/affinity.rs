//! Which CPUs there are, and pinning to them.

use std::io;

use rustix::process::getpid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The CPUs in the process's affinity mask, in ascending order.
pub fn allowed_cpus() -> io::Result<Vec<usize>> {
    Ok(members(&sched_getaffinity(Some(getpid()))?))
}

/// The CPUs that a thread can be pinned to, in ascending order.
///
/// Unlike [`allowed_cpus`], this includes those that `isolcpus` keeps out of the default mask.
pub fn usable_cpus() -> io::Result<Vec<usize>> {
    // The kernel says which it grants only to a thread that has asked for all of them.
    let probe = std::thread::Builder::new().spawn(|| {
        let mut all = CpuSet::new();
        (0..CpuSet::MAX_CPU).for_each(|cpu| all.set(cpu));
        sched_setaffinity(None, &all)?;
        sched_getaffinity(None)
    })?;
    let granted = probe.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    Ok(members(&granted))
}

pub(crate) fn pin(cpu: usize) -> io::Result<()> {
    let mut set = CpuSet::new();
    // The kernel refuses a set that is left empty.
    if cpu < CpuSet::MAX_CPU {
        set.set(cpu);
    }
    sched_setaffinity(None, &set).map_err(|errno| {
        let problem = format!("CPU {cpu} is absent, offline or outside this process's cpuset");
        io::Error::new(io::Error::from(errno).kind(), problem)
    })
}

/// Lets a thread that inherited a core's pinning run wherever the process may.
pub fn unpin() -> io::Result<()> {
    Ok(sched_setaffinity(None, &sched_getaffinity(Some(getpid()))?)?)
}

fn members(set: &CpuSet) -> Vec<usize> {
    (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect()
}
