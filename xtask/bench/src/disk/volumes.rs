//! Writes to clones and volumes against qcow2, and the space that they take.

use std::iter::once;

use anyhow::Result;

use super::load::{Disk, scattered_writes};
use super::pool::Pool;
use super::qemu::{BUFFERED, QCOW2, Qemu};
use super::turns::{Turn, against_best};
use super::{BLOCK, SPAN, row, together};
use crate::pairs::Pair;
use crate::{Bench, Comparison};

/// First writes are scattered over this many bytes, all of which a clone's base has.
const VOLUME_LEN: usize = 1 << 30;
const DEPTH: usize = 16;

/// The most bytes that each written byte may take, and how many are hoped for.
const HOST_BYTES: [f64; 2] = [2.0, 1.1];
const CAPACITY: [f64; 2] = [16.0, 2.0];

#[derive(Clone, Copy, PartialEq)]
enum Start {
    Clone,
    Blank,
}

pub(super) fn comparisons() -> Vec<Comparison> {
    let [host_bytes, capacity] = together(space);
    let under = |[limit, hope]: [f64; 2]| [1.0, (100.0 * limit / hope).ceil() / 100.0];
    vec![
        row("clone-first-write", QCOW2, "IOPS", [1.0, 2.0], |bench| {
            first_writes(bench, Start::Clone, burst)
        }),
        row("thin-first-write", QCOW2, "IOPS", [1.0, 2.0], |bench| {
            first_writes(bench, Start::Blank, burst)
        }),
        row("clone-flushed", QCOW2, "IOPS", [1.5, 3.0], |bench| {
            first_writes(bench, Start::Clone, flushed)
        }),
        row("clone-host-bytes", "the limit", "B/B", under(HOST_BYTES), host_bytes),
        row("clone-capacity", "the limit", "B/B", under(CAPACITY), capacity),
        row("volume-overwrite", QCOW2, "IOPS", [1.0, 2.0], overwrites),
    ]
}

fn burst(disk: Disk) -> Result<Turn> {
    disk.then_flush(DEPTH, BLOCK, scattered_writes(1, 2000, VOLUME_LEN))
}

fn flushed(disk: Disk) -> Result<Turn> {
    disk.flush_each(scattered_writes(1, 500, VOLUME_LEN).into_iter())
}

/// Each turn has a new disk. None is deleted, so that neither side reuses space or frees it meanwhile.
fn first_writes(bench: &Bench, start: Start, load: fn(Disk) -> Result<Turn>) -> Result<Vec<Pair>> {
    let qemu = Qemu::new(bench)?;
    let image = || qemu.raw_image(VOLUME_LEN, once(0..VOLUME_LEN));
    let base = (start == Start::Clone).then(image).transpose()?;
    let mut pool =
        base.as_ref().map_or_else(|| Pool::new(bench), |it| Pool::with_base(bench, it))?;
    let ours = || {
        match start {
            Start::Clone => pool.add_clone()?,
            Start::Blank => pool.add_volume(VOLUME_LEN)?,
        };
        load(pool.disk())
    };
    against_best(bench, ours, &BUFFERED, |access| {
        load(qemu.serve_qcow2(VOLUME_LEN, base.as_deref(), access)?.disk())
    })
}

/// The growth of the pool's file and of its `used`, for each byte of 1,000 scattered writes to each
/// of several clones. Each sample covers all clones so far, since the median of single ones would
/// miss space that is taken in rare, large steps.
fn space(bench: &Bench) -> Result<[Vec<Pair>; 2]> {
    const WRITES: usize = 1000;
    let qemu = Qemu::new(bench)?;
    let mut pool = Pool::with_base(bench, &qemu.raw_image(VOLUME_LEN, once(0..VOLUME_LEN))?)?;
    let (allocated, used) = (pool.allocated()?, pool.used()?);
    let (mut host_bytes, mut capacity) = (Vec::new(), Vec::new());
    for round in bench.schedule.rounds() {
        pool.add_clone()?;
        pool.disk().then_flush(DEPTH, BLOCK, scattered_writes(round as u64, WRITES, VOLUME_LEN))?;
        let per_byte = |growth: usize| growth as f64 / ((round + 1) * WRITES * BLOCK) as f64;
        host_bytes.push(Pair::of_cost(
            per_byte(pool.allocated()?.saturating_sub(allocated)),
            HOST_BYTES[0],
        ));
        capacity.push(Pair::of_cost(per_byte(pool.used()?.saturating_sub(used)), CAPACITY[0]));
    }
    Ok([host_bytes, capacity])
}

fn overwrites(bench: &Bench) -> Result<Vec<Pair>> {
    let (qemu, mut pool) = (Qemu::new(bench)?, Pool::new(bench)?);
    pool.add_volume(SPAN)?;
    pool.disk().fill()?;
    let mut peers = Vec::new();
    for access in BUFFERED {
        let peer = qemu.serve_qcow2(SPAN, None, access)?;
        peer.disk().fill()?;
        peers.push(peer);
    }
    against_best(bench, || pool.disk().overwrite(), &peers, |peer| peer.disk().overwrite())
}
