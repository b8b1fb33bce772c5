//! What fast first writes must not cost: reading in order, memory, and the time to open a pool.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rig::blk::{Notify, Operation, Options, Player, Request};
use rig::{Daemon, Process};
use rustix::fs::{Advice, fadvise};

use super::load::{in_order, scattered_writes};
use super::pool::Pool;
use super::turns::{Turn, against_best, sync};
use super::{BLOCK, MIB, SPAN, mib, row, together};
use crate::pairs::Pair;
use crate::{Bench, Comparison, anonymous_kib};

/// A guest's default readahead.
const READ_LEN: usize = 128 << 10;
const READ_DEPTH: usize = 8;

const DEEP: usize = 32;

const TIB: usize = 1 << 40;
const MEMORY_LIMIT_MIB: f64 = 128.0;

const MANY_SNAPSHOTS: usize = 200;
const FEW_SNAPSHOTS: usize = 2;

/// Writes the volume of the given name, which is the pool's latest.
type History = fn(&Pool, &str) -> Result<()>;
type Read = fn(&Pool) -> Result<Turn>;

pub(super) fn comparisons() -> Vec<Comparison> {
    let mut all = Vec::new();
    for (name, history) in [("read-scattered", at_random as History), ("read-deep", in_layers)] {
        let measures = together(move |bench| reads(bench, history));
        for (suffix, measure) in ["", "-cold"].into_iter().zip(measures) {
            all.push(row(
                &format!("{name}{suffix}"),
                "a fresh volume",
                "MiB/s",
                [0.8, 1.0],
                measure,
            ));
        }
    }
    all.push(row("full-tib-memory", "the limit", "MiB", [1.0, 1.0], memory));
    all.push(row("open-snapshots", "2 snapshots", "ms", [0.8, 1.0], opening));
    all
}

/// Writes each block once, in random order.
fn at_random(pool: &Pool, _: &str) -> Result<()> {
    pool.disk().then_flush(32, BLOCK, scattered_writes(1, SPAN / BLOCK, SPAN)).map(drop)
}

/// Fills the volume, and then overwrites blocks all over it after each snapshot. The layers
/// together overwrite half of the blocks.
fn in_layers(pool: &Pool, volume: &str) -> Result<()> {
    pool.disk().fill()?;
    let writes = scattered_writes(1, SPAN / BLOCK / 2, SPAN);
    for (n, layer) in writes.chunks(writes.len() / DEEP).enumerate() {
        pool.run(&format!("lvol snapshot {volume} s{n}"))?;
        pool.disk().then_flush(32, BLOCK, layer.iter().copied())?;
    }
    Ok(())
}

/// Reads from the page cache, and then from the disk.
fn reads(bench: &Bench, history: History) -> Result<[Vec<Pair>; 2]> {
    let (mut aged, mut fresh) = (Pool::new(bench)?, Pool::new(bench)?);
    let volume = aged.add_volume(SPAN)?;
    history(&aged, &volume)?;
    fresh.add_volume(SPAN)?;
    fresh.disk().fill()?;
    let compare = |read: Read| {
        let rate = |pool: &Pool| Ok(read(pool)?.times(mib(READ_LEN)));
        against_best(bench, || rate(&aged), std::slice::from_ref(&fresh), rate)
    };
    Ok([compare(read_cached)?, compare(read_cold)?])
}

fn read_cached(pool: &Pool) -> Result<Turn> {
    pool.disk().steady(READ_DEPTH, READ_LEN, in_order(Operation::Read, READ_LEN, SPAN).cycle())
}

/// Reads the volume once, with none of the pool's file in the page cache.
fn read_cold(pool: &Pool) -> Result<Turn> {
    let pid = pool.backend().daemon()?.pid();
    sync(&pool.file())?;
    fadvise(File::open(pool.file())?, 0, None, Advice::DontNeed)?;
    let before = bytes_from_storage(pid)?;
    let turn = pool.disk().connected(READ_DEPTH, READ_LEN, |player| {
        let start = Instant::now();
        let latencies = player.play(in_order(Operation::Read, READ_LEN, SPAN))?;
        Ok(Turn::of_requests(latencies, start.elapsed()))
    })?;
    // The kernel keeps pages that are mapped or in use, whatever it is advised.
    let read = bytes_from_storage(pid)? - before;
    ensure!(read >= SPAN / 10 * 9, "only {read} of {SPAN} bytes came from the disk");
    Ok(turn)
}

fn bytes_from_storage(pid: u32) -> Result<usize> {
    let counters = fs::read_to_string(format!("/proc/{pid}/io"))?;
    let bytes = counters.lines().find_map(|line| line.strip_prefix("read_bytes:"));
    Ok(bytes.context("the kernel does not count a process's reads")?.trim().parse()?)
}

/// The anonymous memory that a daemon gains as every block of a TiB is written, on a null disk.
/// If that takes too long, the gain so far is scaled up.
fn memory(bench: &Bench) -> Result<Vec<Pair>> {
    const PATIENCE: Duration = Duration::from_secs(15);
    let daemon = bench.start(&format!(
        "bdev.store = {{ kind = 'null', size = {} }}
         pool.main = {{ base = 'store' }}",
        2 * TIB
    ))?;
    let before = anonymous_kib(daemon.pid())?;
    daemon.cli(format!("create lvol full --pool main --size {TIB}").split(' '))?;
    daemon.cli("create blk vda --bdev full --socket vda.sock".split(' '))?;
    let socket = daemon.path("vda.sock");
    let (written, kib) = rig::cpu::run_on(bench.client_cpu, || {
        let mut player = Player::connect(&socket, Options::default(), MIB)?;
        let start = Instant::now();
        let writes =
            in_order(Operation::Write, MIB, TIB).take_while(|_| start.elapsed() < PATIENCE);
        let written = player.play(writes)?.len() * MIB;
        player.play([Request::FLUSH])?;
        Ok((written, anonymous_kib(daemon.pid())? - before))
    })?;
    if written < TIB {
        eprint!("(scaled up from {} GiB)", written >> 30);
    }
    Ok(vec![Pair::of_cost(kib / 1024.0 * TIB as f64 / written as f64, MEMORY_LIMIT_MIB)])
}

/// Both pools have had the same writes, and differ in how many snapshots were taken between them.
fn opening(bench: &Bench) -> Result<Vec<Pair>> {
    const WRITES_BETWEEN: usize = 16;
    let stopped_pool = |snapshots: usize| {
        let mut pool = Pool::new(bench)?;
        let volume = pool.add_volume(SPAN)?;
        let writes = scattered_writes(1, MANY_SNAPSHOTS * WRITES_BETWEEN, SPAN);
        for (n, part) in writes.chunks(writes.len() / snapshots).enumerate() {
            pool.disk().then_flush(16, BLOCK, part.iter().copied())?;
            pool.run(&format!("lvol snapshot {volume} s{n}"))?;
        }
        let (mut daemon, dir) = pool.into_daemon()?;
        daemon.kill()?;
        anyhow::Ok((daemon, format!("{volume}.sock"), dir))
    };
    let (many, few) = (stopped_pool(MANY_SNAPSHOTS)?, stopped_pool(FEW_SNAPSHOTS)?);
    let rate = |(daemon, socket, _): &(Daemon, String, _)| Ok(1.0 / open(daemon, socket)?);
    let pairs = bench.schedule.alternate(|| rate(&many), || rate(&few))?;
    let in_ms = |pair: Pair| Pair { product: 1e3 / pair.product, peer: 1e3 / pair.peer, ..pair };
    Ok(pairs.into_iter().map(in_ms).collect())
}

/// The seconds from starting a killed daemon again to the end of a first read. It is then killed.
fn open(daemon: &Daemon, socket: &str) -> Result<f64> {
    // The rig would poll for the "ready" line, which is too coarse to time it by.
    let (output, input) = std::io::pipe()?;
    let mut command = daemon.command(["run"]);
    command.arg("--state-dir").arg(daemon.state_dir());
    command.stdout(input).stderr(File::create(daemon.path("log"))?);
    let start = Instant::now();
    let _process = Process::spawn(command)?;
    let mut lines = BufReader::new(output).lines().map_while(Result::ok);
    ensure!(lines.any(|line| line.starts_with("ready")), "the daemon ended:\n{}", daemon.log());
    let options = Options { depth: 1, notify: Notify::Eventfd, ..Options::default() };
    let mut player = Player::connect(&daemon.path(socket), options, BLOCK)?;
    player.play([Request::new(Operation::Read, 0, BLOCK)])?;
    Ok(start.elapsed().as_secs_f64())
}
