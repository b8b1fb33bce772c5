//! The `remote` suite: the `blk` suite's load on a disk that a server has.
//!
//! The back end has its CPU alone, with librbd's threads. The server shares the client's, where the
//! client waits for interrupts so that the server has nearly all of it.

use anyhow::Result;
use rig::blk::Notify;
use rig::remote::{Ceph, NbdServer};
use rig::{Daemon, cpu};

use super::backend::Backend;
use super::{DEPTH, DISK_LEN, Direction, Workload};
use crate::pairs::Pair;
use crate::{Bench, Comparison};

/// The OSD keeps it in memory, and is slow to fill.
const IMAGE_LEN: usize = 64 << 20;

type Measure = fn(&Bench, Workload) -> Result<Vec<Pair>>;

pub(crate) fn comparisons() -> Vec<Comparison> {
    let cases: [(_, _, _, _, Measure); 2] = [
        ("nbd", "qemu-storage-daemon, same nbdkit", 1.1, 2.0, nbd),
        ("rbd", "qemu-storage-daemon, same image", 0.95, 1.2, rbd),
    ];
    let both = cases.into_iter().flat_map(|(name, against, floor, goal, measure)| {
        [Direction::Read, Direction::Write].map(|direction| Comparison {
            name: format!("{name}-{}", direction.name()),
            against,
            unit: "IOPS",
            floor,
            goal,
            measure: Box::new(move |bench| measure(bench, Workload { direction, depth: DEPTH })),
        })
    });
    both.collect()
}

fn nbd(bench: &Bench, work: Workload) -> Result<Vec<Pair>> {
    xtask::setup::program("nbdkit", "nbdkit")?;
    let dir = rig::scratch_dir()?;
    let socket = dir.path().join("nbd.sock");
    // With its default of 16 threads on one CPU, nbdkit would be all that is measured.
    let args = ["--threads=1", "memory", &DISK_LEN.to_string()];
    let _server = NbdServer::nbdkit_with(&socket, args, |it| cpu::confine(it, bench.client_cpu))?;
    let socket = socket.display();
    let ours = format!("kind = 'nbd', uri = 'nbd+unix:///?socket={socket}'");
    let theirs = format!("driver=nbd,server.type=unix,server.path={socket}");
    compare(bench, work, DISK_LEN, &ours, &theirs)
}

fn rbd(bench: &Bench, work: Workload) -> Result<Vec<Pair>> {
    xtask::setup::packages(&["librbd1", "qemu-block-extra"])?;
    Ceph::fetch()?;
    let ceph = Ceph::start(|daemon| cpu::confine(daemon, bench.client_cpu))?;
    // With no exclusive lock, which the side that is stopped could not give up.
    ceph.run(&format!("rbd create disk --size {IMAGE_LEN}B --image-feature layering"))?;
    let config = ceph.config();
    let ours = format!("kind = 'rbd', image = 'disk', config = {config:?}");
    // Like ours, with librbd's cache off.
    let theirs =
        format!("driver=rbd,pool=rbd,image=disk,cache.direct=on,conf={}", config.display());
    compare(bench, work, IMAGE_LEN, &ours, &theirs)
}

fn compare(
    bench: &Bench,
    work: Workload,
    span: usize,
    ours: &str,
    theirs: &str,
) -> Result<Vec<Pair>> {
    let bdev = format!("bdev.disk = {{ {ours} }}");
    let mut product = Backend::product_on(bench, Daemon::new(&bench.daemon)?, &bdev)?;
    let mut peer = Backend::storage_daemon_on(bench, theirs)?;
    for side in [&mut product, &mut peer] {
        (side.span, side.notify) = (span, Notify::Eventfd);
    }
    product.fill(bench)?;
    bench.schedule.alternate(|| product.iops(bench, work), || peer.iops(bench, work))
}
