//! A guest's first boot and package installation, replayed on a clone and on a qcow2 overlay.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use super::load::Disk;
use super::pool::{Pool, allocated};
use super::qemu::{BUFFERED, QCOW2, Qemu};
use super::trace::Trace;
use super::turns::{Turn, against_best};
use super::{mib, row, together, with_fewer_pairs};
use crate::pairs::Pair;
use crate::{Bench, Comparison};

/// The trace never has more requests in flight.
const DEPTH: usize = 16;

pub(super) fn comparisons() -> Vec<Comparison> {
    let [time, space] = together(|bench| measure(&with_fewer_pairs(bench)));
    vec![
        row("first-boot-time", QCOW2, "s", [1.0, 2.0], time),
        row("first-boot-space", QCOW2, "MiB", [0.9, 1.0], space),
    ]
}

/// The time of each replay, and the space of each on a clone against the least that an overlay took.
fn measure(bench: &Bench) -> Result<[Vec<Pair>; 2]> {
    let replay = Replay::new(bench)?;
    let (mut clones, mut overlay) = (Vec::new(), usize::MAX);
    let ours = || {
        let (turn, bytes) = replay.on_clone()?;
        clones.push(bytes);
        Ok(turn)
    };
    let rates = against_best(bench, ours, &BUFFERED, |access| {
        let (turn, bytes) = replay.on_overlay(access)?;
        overlay = overlay.min(bytes);
        Ok(turn)
    })?;
    let count = replay.trace.requests.len() as f64;
    let time = |it: Pair| Pair { product: count / it.product, peer: count / it.peer, ..it };
    let space = |bytes| Pair::of_cost(mib(bytes), mib(overlay));
    Ok([rates.into_iter().map(time).collect(), clones.into_iter().map(space).collect()])
}

/// Each replay has new files, and returns how many of the host's bytes they gained.
struct Replay<'a> {
    bench: &'a Bench,
    qemu: Qemu<'a>,
    trace: Trace,
    /// It has data where the guest's image had, though not the same data.
    image: PathBuf,
}

impl<'a> Replay<'a> {
    fn new(bench: &'a Bench) -> Result<Self> {
        xtask::setup::program("xz", "xz-utils")?;
        let (qemu, trace) = (Qemu::new(bench)?, Trace::first_boot()?);
        let image = qemu.raw_image(trace.image_len, trace.data.iter().cloned())?;
        Ok(Self { bench, qemu, trace, image })
    }

    fn on_clone(&self) -> Result<(Turn, usize)> {
        let mut pool = Pool::with_base(self.bench, &self.image)?;
        let before = pool.allocated()?;
        let clone = pool.add_clone()?;
        pool.run(&format!("lvol resize {clone} {}", self.trace.disk_len))?;
        Ok((self.play(pool.disk())?, pool.allocated()?.saturating_sub(before)))
    }

    fn on_overlay(&self, access: &str) -> Result<(Turn, usize)> {
        let overlay = self.qemu.serve_qcow2(self.trace.disk_len, Some(&self.image), access)?;
        let outcome = (self.play(overlay.disk())?, allocated(&overlay.file)?);
        fs::remove_file(&overlay.file)?;
        Ok(outcome)
    }

    /// The guest's pauses are left out: a request waits only for those that the guest saw complete.
    fn play(&self, disk: Disk) -> Result<Turn> {
        disk.then_flush(DEPTH, self.trace.longest(), self.trace.requests.iter().copied())
    }
}
