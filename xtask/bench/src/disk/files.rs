//! Writes to a plain file, against qemu-storage-daemon with the same caching.

use anyhow::{Context, Result};
use rig::Daemon;
use tempfile::TempDir;

use super::load::{self, Disk, random_writes};
use super::qemu::{BUFFERED, DIRECT, Qemu};
use super::turns::{Turn, against_best};
use super::{BLOCK, SPAN, row};
use crate::blk::backend::Backend;
use crate::blk::idle::cpu_time;
use crate::pairs::Pair;
use crate::{Bench, Comparison};

const FLUSHED_WRITES: usize = 1000;

pub(super) type Load = fn(Disk) -> Result<Turn>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Caching {
    Default,
    Direct,
}

pub(super) fn comparisons() -> Vec<Comparison> {
    let cases: [(_, _, _, _, Load); 4] = [
        ("file-write", "IOPS", [1.1, 2.0], Caching::Default, |disk| disk.overwrite()),
        ("file-write-1m", "MiB/s", [1.0, 1.5], Caching::Default, |disk| disk.write_in_order()),
        ("file-flushed", "IOPS", [1.3, 2.0], Caching::Default, |disk| {
            disk.flush_each(random_writes().take(FLUSHED_WRITES))
        }),
        ("file-flushed-cpu", "writes/CPU s", [1.0, 2.0], Caching::Direct, flushed_per_cpu_second),
    ];
    Vec::from(cases.map(|(name, unit, targets, caching, load)| {
        row(name, "qemu-storage-daemon", unit, targets, move |it| measure(it, caching, load))
    }))
}

fn measure(bench: &Bench, caching: Caching, load: Load) -> Result<Vec<Pair>> {
    let (qemu, ours) = (Qemu::new(bench)?, Files::one(bench, caching)?);
    let mut peers = Vec::new();
    for access in if caching == Caching::Direct { &[DIRECT][..] } else { &BUFFERED } {
        let peer = qemu.serve_raw(SPAN, access)?;
        peer.disk().fill()?;
        peers.push(peer);
    }
    against_best(bench, || load(ours.disk()), &peers, |peer| load(peer.disk()))
}

/// The CPU time is that of all the back end's threads, with io_uring's workers.
fn flushed_per_cpu_second(disk: Disk) -> Result<Turn> {
    let pid = disk.backend.pid.context("the back end has no process id")?;
    disk.connected(1, BLOCK, |player| {
        let before = cpu_time(pid)?;
        let turn = load::flush_each(player, random_writes().take(FLUSHED_WRITES))?;
        Ok(Turn { rate: FLUSHED_WRITES as f64 / (cpu_time(pid)? - before).as_secs_f64(), ..turn })
    })
}

/// The product, serving a filled disk that is made of files.
pub(super) struct Files<'a> {
    bench: &'a Bench,
    backend: Backend,
    dir: TempDir,
}

impl<'a> Files<'a> {
    /// Serves one file as it is.
    pub(super) fn one(bench: &'a Bench, caching: Caching) -> Result<Self> {
        Self::new(bench, caching, &["disk"], SPAN, "")
    }

    /// Serves the bdev `disk`, which is one of the files `names`, or is declared in `more`.
    pub(super) fn new(
        bench: &'a Bench,
        caching: Caching,
        names: &[&str],
        size: usize,
        more: &str,
    ) -> Result<Self> {
        let dir = rig::disk_dir()?;
        let direct = if caching == Caching::Direct { ", direct = true" } else { "" };
        let file = |name: &&str| {
            let path = dir.path().join(name);
            let path = path.display();
            format!("bdev.{name} = {{ kind = 'file', path = '{path}', size = {size}{direct} }}\n")
        };
        let bdevs = names.iter().map(file).collect::<String>() + more;
        let backend = Backend::product_on(bench, Daemon::new(&bench.daemon)?, &bdevs)?;
        let files = Self { bench, backend, dir };
        files.disk().fill()?;
        Ok(files)
    }

    pub(super) fn disk(&self) -> Disk<'_> {
        Disk { bench: self.bench, backend: &self.backend, dir: self.dir.path() }
    }
}
