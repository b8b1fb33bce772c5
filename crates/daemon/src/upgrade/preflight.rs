//! Finds what would keep an upgrade from ending, while all guests still run.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use bdev::{Bdev, Blocking, IoError, Op};
use engine::Engine;
use engine::topology::{Id, Problem, Topology};

use super::plan::Plan;
use super::{handover_problem, spawn};

/// How long a resource's descriptors and files may take to answer, at the least.
const INSPECTION_TIMEOUT: Duration = Duration::from_secs(3);

/// The threads that an upgrade takes, beyond as many again as the daemon has.
const SPARE_THREADS: usize = 32;

/// How long a flush may take, at the least.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a server may leave a read unanswered, before the read is given up.
const SILENCE: Duration = Duration::from_secs(2);

/// How long a server that is needed may be away, before the upgrade is refused.
const OUTAGE: Duration = Duration::from_secs(5);

/// Refuses a device that does not drain, a resource that cannot be passed on or opened again, and
/// a file whose filesystem hangs.
pub(super) fn check(engine: &Engine, plan: &Plan, drain_timeout: Duration) -> Result<(), Problem> {
    check_threads()?;
    engine.cores.check_drain(drain_timeout).map_err(handover_problem)?;
    let closed: BTreeSet<_> = plan.stacks.iter().flatten().cloned().collect();
    let all = plan.overlapping.iter().chain(&closed).cloned().collect();
    let (engine, check_restart) = (engine.share(), engine.restart_check());
    side_by_side(vec![all], drain_timeout.max(INSPECTION_TIMEOUT), move |id| {
        // Closing the descriptors of this state waits for their filesystem, as the successor would.
        let state = engine.instance(id).map(|it| it.running.save()).transpose();
        let state = state.map_err(|problem| problem.of(id))?;
        // A filesystem that hangs may answer all else from its cache. Only the wait counts here.
        state.iter().flat_map(|state| &state.fds).for_each(|fd| _ = rustix::fs::fstatfs(fd));
        match state {
            // If its files have gone, neither daemon could start it again.
            Some(state) if state.fds.is_empty() && closed.contains(id) => check_restart(id),
            _ => Ok(()),
        }
    })
}

/// Both daemons run for a while. If they ran short of threads then, an array that is taken back
/// could lose members.
fn check_threads() -> Result<(), Problem> {
    let needed = SPARE_THREADS + std::fs::read_dir("/proc/self/task").map_or(0, Iterator::count);
    engine::check_headroom(needed, 0).map_err(|error| {
        let cause = format!("an upgrade needs {needed} more threads for a moment: {error}");
        Problem::new(cause, "raise the daemon's limit on tasks")
    })
}

/// Flushes the stacks that must be closed. That leaves little to write in their pauses, and finds
/// storage that hangs, is away or has failed.
pub(super) fn flush(engine: &Engine, plan: &Plan, drain_timeout: Duration) -> Result<(), Problem> {
    let (engine, declared) = (engine.share(), engine.declared());
    let topology = &declared.topology;
    let disks = plan.stacks.iter().map(|stack| top_disks(&engine, &topology.part(stack))).collect();
    // A layer may read its storage as it starts, and then cannot while that is away. An array
    // may do without some members, and refuses the upgrade by itself if it cannot.
    let layers = topology.resources.iter().filter(|(id, resource)| {
        id.section.stores_data() && !resource.bases().is_empty() && resource.kind() != Some("raid")
    });
    let needed = topology.with_bases(&layers.map(|(id, _)| id.clone()).collect());
    side_by_side(disks, drain_timeout.max(FLUSH_TIMEOUT), move |id| {
        let flushed = disk(&engine, id).map_or(Ok(()), |it| flush_disk(&it, needed.contains(id)));
        flushed.map_err(|error| {
            let cause = format!("it cannot be flushed: {error}");
            Problem::new(cause, "bring its storage back, and try again").of(id)
        })
    })
}

fn disk(engine: &Engine, id: &Id) -> Option<Arc<dyn Bdev>> {
    engine.instance(id)?.running.bdev().filter(|disk| !disk.info().read_only())
}

/// The writable disks of `stack` that are directly under no other, from the bottom up. A layer
/// flushes its own bases, and may do without one that is lost, as a mirror does.
fn top_disks(engine: &Engine, stack: &Topology) -> VecDeque<Id> {
    let mut disks = stack.bottom_up();
    disks.retain(|(id, _)| disk(engine, id).is_some());
    let bases: BTreeSet<_> =
        disks.iter().flat_map(|(_, it)| it.bases()).map(|it| &it.base).collect();
    disks.iter().map(|(id, _)| *id).filter(|id| !bases.contains(id)).cloned().collect()
}

/// Data that cannot be flushed for a passing cause is kept for the next daemon. If that daemon needs
/// to reach the storage, a short outage is waited out.
fn flush_disk(disk: &Arc<dyn Bdev>, is_needed: bool) -> Result<(), IoError> {
    let start = Instant::now();
    loop {
        // A flush that is not hurried passes for a guest's, and would take its report of lost writes.
        let flush = |()| Blocking::new(disk.clone())?.hurry_when(|| true).run(Op::Flush, 0);
        match reach(disk).and_then(flush) {
            // The disk keeps this report for its guest, also through the upgrade.
            Err(IoError::WritesLost) => return Ok(()),
            Err(error) if error == IoError::NoSpace || error.is_transient() && !is_needed => {
                return Ok(());
            }
            Err(error) if error.is_transient() && start.elapsed() < OUTAGE => {
                thread::sleep(OUTAGE / 50);
            }
            result => return result,
        }
    }
}

/// Fails if the disk's server is away or silent. A read tells, since a flush may be slow anyway.
fn reach(disk: &Arc<dyn Bdev>) -> Result<(), IoError> {
    if !disk.is_reachable() {
        return Err(IoError::Unavailable);
    }
    if !disk.is_remote() {
        return Ok(());
    }
    let (info, start) = (disk.info(), Instant::now());
    let (block, mut io) = (info.block_size().bytes(), Blocking::new(disk.clone())?);
    io = io.hurry_when(move || start.elapsed() > SILENCE);
    match io.read(info.size().saturating_sub(block.into()), block as usize) {
        Err(error) if error.is_transient() => Err(error),
        _ => Ok(()),
    }
}

/// Runs `check` on the resources of each group in turn, with a thread for each group. Once no check
/// has ended for `timeout`, this names a resource that is still being checked, and leaves it.
fn side_by_side(
    mut groups: Vec<VecDeque<Id>>,
    timeout: Duration,
    check: impl Fn(&Id) -> Result<(), Problem> + Send + Sync + 'static,
) -> Result<(), Problem> {
    groups.retain(|group| !group.is_empty());
    let (check, (report, results)) = (Arc::new(check), mpsc::channel());
    for (index, group) in groups.iter().cloned().enumerate() {
        let (check, report) = (check.clone(), report.clone());
        spawn(move || _ = group.iter().try_for_each(|id| report.send((index, check(id)))))?;
    }
    while let Some(id) = groups.iter().find_map(VecDeque::front) {
        let (index, result) = results.recv_timeout(timeout).map_err(|_| {
            let cause = format!("its storage has not answered within {timeout:?}");
            Problem::new(cause, "check that storage, or give a longer --drain-timeout").of(id)
        })?;
        result?;
        groups[index].pop_front();
    }
    Ok(())
}
