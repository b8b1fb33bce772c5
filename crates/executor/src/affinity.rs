//! Which CPUs there are, and pinning to them.

use std::io;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

const THIS_THREAD: Pid = Pid::from_raw(0);

/// The CPUs in the process's affinity mask, in ascending order.
pub fn allowed_cpus() -> io::Result<Vec<usize>> {
    Ok(members(&sched_getaffinity(Pid::this())?))
}

/// The CPUs that a thread can be pinned to, in ascending order.
///
/// Unlike [`allowed_cpus`], this includes those that `isolcpus` keeps out of the default mask.
pub fn usable_cpus() -> io::Result<Vec<usize>> {
    // The kernel says which it grants only to a thread that has asked for all of them.
    let probe = std::thread::Builder::new().spawn(|| {
        let mut all = CpuSet::new();
        (0..CpuSet::count()).try_for_each(|cpu| all.set(cpu))?;
        sched_setaffinity(THIS_THREAD, &all)?;
        sched_getaffinity(THIS_THREAD)
    })?;
    let granted = probe.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    Ok(members(&granted))
}

pub(crate) fn pin(cpu: usize) -> io::Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu).and_then(|()| sched_setaffinity(THIS_THREAD, &set)).map_err(|errno| {
        let problem = format!("CPU {cpu} is absent, offline or outside this process's cpuset");
        io::Error::new(io::Error::from(errno).kind(), problem)
    })
}

/// Lets a thread that inherited a core's pinning run wherever the process may.
pub fn unpin() -> io::Result<()> {
    Ok(sched_setaffinity(THIS_THREAD, &sched_getaffinity(Pid::this())?)?)
}

fn members(set: &CpuSet) -> Vec<usize> {
    (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).collect()
}
