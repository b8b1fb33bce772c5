//! The loads that a client puts on a disk. Each first writes back what earlier turns left dirty.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use rig::blk::{Notify, Operation, Options, Player, Request};
use rig::cpu;

use super::turns::{Turn, sync};
use super::{BLOCK, MIB, SPAN};
use crate::Bench;
use crate::blk::backend::Backend;

/// A back end's disk, and a directory on the filesystem that stores it.
#[derive(Clone, Copy)]
pub(super) struct Disk<'a> {
    pub(super) bench: &'a Bench,
    pub(super) backend: &'a Backend,
    pub(super) dir: &'a Path,
}

impl Disk<'_> {
    /// Wakes the back end, and runs `work` on the client's CPU with a new connection to it.
    pub(super) fn connected<T: Send>(
        self,
        depth: usize,
        longest: usize,
        work: impl FnOnce(&mut Player) -> Result<T> + Send,
    ) -> Result<T> {
        sync(self.dir)?;
        let options = Options { depth, notify: Notify::Eventfd, ..Options::default() };
        let socket = &self.backend.socket;
        let work = || work(&mut Player::connect(socket, options, longest)?);
        self.backend.awake(|| cpu::run_on(self.bench.client_cpu, work))
    }

    /// Sends `requests`, and a flush when all have completed. The rate includes that flush's time.
    pub(super) fn then_flush(
        self,
        depth: usize,
        longest: usize,
        requests: impl IntoIterator<Item = Request> + Send,
    ) -> Result<Turn> {
        self.connected(depth, longest, |player| {
            let start = Instant::now();
            let latencies = player.play(requests)?;
            player.play([Request::FLUSH])?;
            Ok(Turn::of_requests(latencies, start.elapsed()))
        })
    }

    /// Writes the span in order: holes are unrealistically fast to read, and slow to write.
    pub(super) fn fill(self) -> Result<()> {
        self.then_flush(8, MIB, in_order(Operation::Write, MIB, SPAN)).map(drop)
    }

    /// Sends endless `requests` for a warm-up, and then for the length of a turn.
    pub(super) fn steady(
        self,
        depth: usize,
        longest: usize,
        mut requests: impl Iterator<Item = Request> + Send,
    ) -> Result<Turn> {
        let schedule = self.bench.schedule;
        self.connected(depth, longest, |player| {
            let mut run = |length| {
                let start = Instant::now();
                let timely = requests.by_ref().take_while(|_| start.elapsed() < length);
                anyhow::Ok(Turn::of_requests(player.play(timely)?, start.elapsed()))
            };
            run(schedule.warmup)?;
            run(schedule.length)
        })
    }

    /// Overwrites blocks of the span at random, at depth 32.
    pub(super) fn overwrite(self) -> Result<Turn> {
        self.steady(32, BLOCK, random_writes())
    }

    /// Flushes after each of `writes`, at depth 1. A write and its flush count as one request.
    pub(super) fn flush_each(self, writes: impl Iterator<Item = Request> + Send) -> Result<Turn> {
        self.connected(1, BLOCK, |player| flush_each(player, writes))
    }

    /// Writes half of the span in order, 1 MiB at a time at depth 8, with a flush after every 32 MiB.
    /// The rate is in MiB a second.
    pub(super) fn write_in_order(self) -> Result<Turn> {
        const BETWEEN_FLUSHES: usize = 32;
        let writes: Vec<_> = in_order(Operation::Write, MIB, SPAN / 2).collect();
        self.connected(8, MIB, |player| {
            let (start, mut latencies) = (Instant::now(), Vec::new());
            for batch in writes.chunks(BETWEEN_FLUSHES) {
                latencies.extend(player.play(batch.iter().copied())?);
                player.play([Request::FLUSH])?;
            }
            Ok(Turn::of_requests(latencies, start.elapsed()))
        })
    }
}

/// Does what [`Disk::flush_each`] does, on a connection of depth 1 that the caller has made.
pub(super) fn flush_each(
    player: &mut Player,
    writes: impl Iterator<Item = Request>,
) -> Result<Turn> {
    let start = Instant::now();
    let latencies = player.play(writes.flat_map(|write| [write, Request::FLUSH]))?;
    let elapsed = start.elapsed();
    Ok(Turn::of_requests(latencies.chunks(2).map(|pair| pair.iter().sum()).collect(), elapsed))
}

/// Requests of `len` bytes that cover the first `span` bytes of a disk.
pub(super) fn in_order(
    operation: Operation,
    len: usize,
    span: usize,
) -> impl Iterator<Item = Request> + Clone {
    (0..span).step_by(len).map(move |offset| Request::new(operation, offset, len))
}

/// Endless writes of single blocks, anywhere in the span.
pub(super) fn random_writes() -> impl Iterator<Item = Request> {
    let mut rng = fastrand::Rng::with_seed(1);
    let write = move || Request::new(Operation::Write, rng.usize(..SPAN / BLOCK) * BLOCK, BLOCK);
    std::iter::repeat_with(write)
}

/// Writes of `count` different blocks among the first `span` bytes, in an order that `seed` gives.
pub(super) fn scattered_writes(seed: u64, count: usize, span: usize) -> Vec<Request> {
    let mut blocks: Vec<_> = (0..span / BLOCK).collect();
    fastrand::Rng::with_seed(seed).shuffle(&mut blocks);
    let write = |block: &usize| Request::new(Operation::Write, block * BLOCK, BLOCK);
    blocks.iter().take(count).map(write).collect()
}
