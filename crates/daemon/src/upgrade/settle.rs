//! Flushes, while guests still run, what an upgrade must close. That leaves little to write in the
//! pause, and finds storage that hangs or has failed before any guest waits for it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use bdev::{Bdev, IoError, Op};

use engine::Engine;
use engine::topology::{Id, Problem, Topology};
use resources::bdev::blocking;

const PATIENCE: Duration = Duration::from_secs(60);
const OUTAGE: Duration = Duration::from_secs(5);

/// The writable disks among `ids` that are under no other. A layer flushes its own bases, and may
/// do without one that is lost, as a mirror does.
fn tops(engine: &Engine, topology: &Topology, ids: &BTreeSet<Id>) -> BTreeMap<Id, Arc<dyn Bdev>> {
    let disk = |id| engine.instance(id)?.running.bdev().filter(|disk| !disk.info().read_only());
    let mut disks: BTreeMap<_, _> =
        ids.iter().filter_map(|id| Some((id.clone(), disk(id)?))).collect();
    let layers = disks.keys().filter_map(|id| topology.resources.get(id));
    let bases: BTreeSet<_> = layers.flat_map(|it| it.uses()).map(|used| used.base).collect();
    disks.retain(|id, _| !bases.contains(id));
    disks
}

pub(super) fn flush(
    engine: &Engine,
    topology: &Topology,
    ids: &BTreeSet<Id>,
) -> Result<(), Problem> {
    let (ids, disks): (Vec<_>, Vec<_>) = tops(engine, topology, ids).into_iter().unzip();
    if ids.is_empty() {
        return Ok(());
    }
    // A layer may read its storage as it starts, and then cannot while that is away. An array
    // may do without some members, and refuses the upgrade by itself if it cannot.
    let layers = topology.filtered(|id| {
        let resource = &topology.resources[id];
        id.section.stores_data() && !resource.uses().is_empty() && resource.kind() != Some("raid")
    });
    let needed = topology.with_bases(&layers.resources.into_keys().collect());
    let is_needed: Vec<_> = ids.iter().map(|id| needed.contains(id)).collect();
    let (report, results) = mpsc::channel();
    // Not joined, since it may hang with its storage.
    let flusher = thread::Builder::new().name("settle".into()).spawn(move || {
        let deadline = Instant::now() + OUTAGE;
        let mut results = disks
            .into_iter()
            .zip(is_needed)
            .map(|(disk, is_needed)| flush_one(disk, is_needed, deadline));
        results.try_for_each(|result| report.send(result))
    });
    flusher.map_err(Problem::from_error)?;
    ids.iter().try_for_each(|id| {
        let cause = match results.recv_timeout(PATIENCE) {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(error)) => format!("it cannot be flushed: {error}"),
            Err(_) => "its flush does not end".to_owned(),
        };
        Err(Problem::new(cause, "bring its storage back, and try again").of(id))
    })
}

/// What cannot be flushed for a cause that passes is kept for the next daemon. If that one needs
/// to reach the storage, an outage is waited for until `deadline`.
fn flush_one(disk: Arc<dyn Bdev>, is_needed: bool, deadline: Instant) -> Result<(), IoError> {
    loop {
        let reached = if disk.is_reachable() { Ok(()) } else { Err(IoError::Unavailable) };
        match reached.and_then(|()| blocking::run(&disk, Op::Flush, 0)) {
            // The disk keeps this report for its guest, also through the upgrade.
            Err(IoError::WritesLost) => return Ok(()),
            Err(error) if error == IoError::NoSpace || error.is_transient() && !is_needed => {
                return Ok(());
            }
            Err(error) if error.is_transient() && Instant::now() < deadline => {
                thread::sleep(OUTAGE / 50)
            }
            result => return result,
        }
    }
}

/// Waits for what resources do by themselves, such as once their devices are closed. A lock that
/// this process gave up after the handover would be the successor's.
pub(super) fn wait_for_rest(engine: &Engine, patience: Duration) -> Result<(), Problem> {
    let (start, running) = (Instant::now(), engine.instances());
    while let Some((id, _)) = running.iter().find(|(_, instance)| instance.running.is_busy()) {
        if start.elapsed() >= patience {
            let remedy = "try again, or give a longer --drain-timeout";
            return Err(Problem::new("it is still giving up its lock", remedy).of(id));
        }
        thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}
