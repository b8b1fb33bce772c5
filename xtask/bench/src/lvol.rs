//! The `lvol` suite: what a volume or a split costs over its base, and how a large pool opens.

use std::fs;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use rig::blk::{Load, Options, Sweep};
use rig::{Daemon, cpu};

use super::pairs::Pair;
use super::{Bench, Comparison, anonymous_kib};

const DISK_LEN: usize = 256 << 20;
const REQUEST_LEN: usize = 4096;
const SOCKET: &str = "disk.sock";

const VOLUMES: usize = 1000;
const OPEN_LIMIT_SECONDS: f64 = 2.0;
const MEMORY_LIMIT_MIB: f64 = 64.0;

/// The layer between the device and the RAM disk.
#[derive(Clone, Copy)]
enum Layer {
    Split,
    Volume { snapshots: usize },
}

pub(super) fn comparisons() -> Vec<Comparison> {
    let mut all = Vec::new();
    for (name, layer, floor, goal) in [
        ("volume", Layer::Volume { snapshots: 0 }, 0.9, 0.97),
        ("deep", Layer::Volume { snapshots: 32 }, 0.9, 0.97),
        ("split", Layer::Split, 0.97, 1.0),
    ] {
        all.extend([("read", 100), ("write", 0)].map(|(direction, read_percent)| Comparison {
            name: format!("{name}-{direction}"),
            against: "its base",
            unit: "IOPS",
            floor,
            goal,
            measure: Box::new(move |bench| match layer {
                Layer::Split => split(bench, read_percent),
                Layer::Volume { snapshots } => volume(bench, snapshots, read_percent),
            }),
        }));
    }
    all.extend([("first-write", false), ("first-write-cold", true)].map(|(name, is_cold)| {
        Comparison {
            name: name.into(),
            against: "overwrites",
            unit: "IOPS",
            floor: 0.5,
            goal: 0.8,
            measure: Box::new(move |bench| first_writes(bench, is_cold)),
        }
    }));
    all.extend([("open-time", "s", 0), ("open-memory", "MiB", 1)].map(|(name, unit, which)| {
        Comparison {
            name: name.into(),
            against: "the limit",
            unit,
            floor: 1.0,
            goal: 1.0,
            measure: Box::new(move |bench| Ok(open(bench)?.iter().map(|it| it[which]).collect())),
        }
    }));
    all
}

fn command(daemon: &Daemon, line: &str) -> Result<()> {
    daemon.cli(line.split(' ')).map(drop)
}

fn write(bench: &Bench, daemon: &Daemon, socket: &str, range: Range<usize>) -> Result<Duration> {
    let sweep = Sweep { range, request_len: REQUEST_LEN, byte: 0x5a, flushes: true };
    let path = daemon.path(socket);
    cpu::run_on(bench.client_cpu, || sweep.run(&path, Options::default()))
}

/// A pool on RAM with one thin volume, which is served.
fn pool(discards: bool) -> String {
    format!(
        "bdev.memory = {{ kind = 'ram', size = {} }}
         pool.main = {{ base = 'memory', discard = {discards} }}
         bdev.disk = {{ kind = 'lvol', pool = 'main', size = {DISK_LEN} }}
         blk.vda = {{ bdev = 'disk', socket = '{SOCKET}' }}\n",
        3 * DISK_LEN
    )
}

fn random_iops(bench: &Bench, daemon: &Daemon, socket: &str, read_percent: usize) -> Result<f64> {
    let (warmup, length) = (bench.schedule.warmup, bench.schedule.length);
    let load = Load { read_percent, request_len: REQUEST_LEN, warmup, length };
    let path = daemon.path(socket);
    Ok(cpu::run_on(bench.client_cpu, || load.run(&path, Options::default()))?.iops)
}

/// One RAM disk is served with and without a split in turn, since another would lie in other
/// memory, which matters more than the split does.
fn split(bench: &Bench, read_percent: usize) -> Result<Vec<Pair>> {
    let daemon = bench.start(&format!("bdev.memory = {{ kind = 'ram', size = {DISK_LEN} }}"))?;
    let serving = |bdev: &str, work: &dyn Fn() -> Result<f64>| {
        command(&daemon, &format!("create blk vda --bdev {bdev} --socket {SOCKET}"))?;
        let rate = work()?;
        command(&daemon, "delete blk vda --force").map(|()| rate)
    };
    serving("memory", &|| write(bench, &daemon, SOCKET, 0..DISK_LEN).map(|_| 0.0))?;
    let iops = || random_iops(bench, &daemon, SOCKET, read_percent);
    let through_split = || {
        command(&daemon, &format!("create split part --base memory --offset {REQUEST_LEN}"))?;
        let rate = serving("part", &iops)?;
        command(&daemon, "delete split part").map(|()| rate)
    };
    bench.schedule.alternate(through_split, || serving("memory", &iops))
}

/// One daemon serves the volume and, beside it, a RAM disk like its base.
fn volume(bench: &Bench, snapshots: usize, read_percent: usize) -> Result<Vec<Pair>> {
    let plain = format!(
        "bdev.plain = {{ kind = 'ram', size = {DISK_LEN} }}
         blk.vdb = {{ bdev = 'plain', socket = 'plain.sock' }}"
    );
    let daemon = bench.start(&(pool(true) + &plain))?;
    write(bench, &daemon, "plain.sock", 0..DISK_LEN)?;
    // Each snapshot is the first to have one part of the data.
    for n in 0..snapshots {
        write(bench, &daemon, SOCKET, n * DISK_LEN / snapshots..(n + 1) * DISK_LEN / snapshots)?;
        command(&daemon, &format!("lvol snapshot disk s{n}"))?;
    }
    if snapshots == 0 || read_percent == 0 {
        write(bench, &daemon, SOCKET, 0..DISK_LEN)?;
    }
    let iops = |socket| random_iops(bench, &daemon, socket, read_percent);
    bench.schedule.alternate(|| iops(SOCKET), || iops("plain.sock"))
}

/// Each pass ends with a flush. A cold base has given its memory back, so that first writes also
/// pay for the kernel's zeroing it.
fn first_writes(bench: &Bench, is_cold: bool) -> Result<Vec<Pair>> {
    let daemon = bench.start(&pool(is_cold))?;
    command(&daemon, "lvol snapshot disk blank")?;
    let pass = || {
        let time = write(bench, &daemon, SOCKET, 0..DISK_LEN)?;
        Ok((DISK_LEN / REQUEST_LEN) as f64 / time.as_secs_f64())
    };
    pass()?;
    let first = || {
        // The daemon may not have seen the last client leave yet.
        let revert = || Ok(command(&daemon, "lvol revert disk blank").ok());
        rig::wait_until("the volume to be reverted", rig::WAIT_TIMEOUT, revert)
            .and_then(|()| pass())
    };
    bench.schedule.alternate(first, pass)
}

/// From `kill -9` to ready, and the anonymous memory then, with 1,000 written volumes in 16 TiB.
/// Small clusters make the most of any cost that goes with capacity.
fn open(bench: &Bench) -> Result<Vec<[Pair; 2]>> {
    let dir = rig::tmpfs_dir()?;
    let mut volumes = format!(
        "bdev.image = {{ kind = 'file', path = '{}', size = '16TiB' }}
         pool.main = {{ base = 'image', cluster_size = '64K' }}
         blk.vda = {{ bdev = 'v0', socket = '{SOCKET}' }}\n",
        dir.path().join("pool.raw").display()
    );
    for n in 0..VOLUMES {
        volumes += &format!("bdev.v{n} = {{ kind = 'lvol', pool = 'main', size = '1TiB' }}\n");
    }
    let devices = (1..VOLUMES).map(|n| format!("blk.d{n} = {{ bdev = 'v{n}', socket = '{n}' }}\n"));
    let mut daemon = bench.start(&(volumes.clone() + &devices.collect::<String>()))?;
    for n in 1..VOLUMES {
        // Each volume writes on both sides of another multiple of 64 MiB, so in two parts of its map.
        let border = (n + 1) << 26;
        write(bench, &daemon, &n.to_string(), border - REQUEST_LEN..border + REQUEST_LEN)?;
    }
    fs::write(daemon.topology_file(), format!("cores = [{}]\n{volumes}", bench.backend_cpu))?;
    command(&daemon, "apply topology.toml --prune --force")?;

    let mut sample = || {
        daemon.kill()?;
        let start = Instant::now();
        daemon.restart()?;
        let time = Pair::of_cost(start.elapsed().as_secs_f64(), OPEN_LIMIT_SECONDS);
        Ok([time, Pair::of_cost(anonymous_kib(daemon.pid())? / 1024.0, MEMORY_LIMIT_MIB)])
    };
    bench.schedule.rounds().map(|_| sample()).collect()
}
