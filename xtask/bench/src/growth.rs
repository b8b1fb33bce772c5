//! The `growth` suite: the daemon with ten times the usual number of a thing, against the usual.

use anyhow::{Result, ensure};
use rig::blk::Sweep;
use rig::cpu;

use super::disks::{Disks, Layer, Plan};
use super::generator::{Load, Protocol};
use super::net::guests::{Guests, PER_GUEST};
use super::pairs::Pair;
use super::{Bench, Comparison, anonymous_kib, net};

const FACTOR: usize = 10;

/// The fewest of anything that can be measured: frames take two ports.
const LEAST: usize = 2;

const DISKS: usize = 24;

/// All disks together, however many they are.
const DATA: u64 = 240 << 20;
const LOAD: Load = Load { depth: 16, read_percent: 70 };

/// Memory varies little, and each sample takes three new daemons.
const MEMORY_SAMPLES: usize = 3;

/// A running daemon, and a way to time it.
struct Subject {
    pid: u32,
    rate: Rate,
}

type Rate = Box<dyn FnMut(&Bench) -> Result<f64>>;

/// Starts a daemon with so many of a thing.
type Start = fn(&Bench, usize) -> Result<Subject>;

/// Each with how many are usual, that in words, and the unit of its rate.
const THINGS: [(&str, usize, &str, &str, Start); 6] = [
    ("devices", DISKS, "24 busy disks", "IOPS", |bench, n| disks(bench, Layer::Split, n)),
    ("volumes", DISKS, "24 busy volumes", "IOPS", |bench, n| disks(bench, Layer::Volume, n)),
    ("commits", 100, "a pool of 100 volumes", "commits/s", commits),
    ("capacity", 20, "a volume of 20 GiB", "IOPS", capacity),
    ("ports", 8, "8 busy ports", "Mpps", ports),
    ("macs", 1000, "1,000 addresses", "Mpps", macs),
];

pub(super) fn comparisons() -> Vec<Comparison> {
    let mut all = Vec::new();
    for (name, usual, against, unit, start) in THINGS {
        all.push(Comparison {
            name: format!("growth-{name}"),
            against,
            unit,
            floor: 0.8,
            goal: 0.95,
            measure: Box::new(move |bench| rates(bench, start, usual)),
        });
        all.push(Comparison {
            name: format!("growth-{name}-memory"),
            against: "linear growth",
            unit: "MiB",
            floor: 0.9,
            goal: 1.0,
            measure: Box::new(move |bench| memory(bench, start, usual)),
        });
    }
    all.push(Comparison {
        name: "growth-one-buffer".into(),
        against: "24 busy volumes",
        unit: "IOPS",
        floor: 0.8,
        goal: 0.95,
        measure: Box::new(|bench| rates(bench, volumes_with_one_buffer, DISKS)),
    });
    all.push(Comparison {
        name: "growth-changes".into(),
        against: "200 devices",
        unit: "changes/s",
        floor: 0.5,
        goal: 0.8,
        measure: Box::new(|bench| rates(bench, changes, 200)),
    });
    all.push(Comparison {
        name: "growth-idle-devices".into(),
        against: "one disk alone",
        unit: "IOPS",
        floor: 0.9,
        goal: 0.98,
        measure: Box::new(idle_devices),
    });
    all
}

fn rates(bench: &Bench, start: Start, usual: usize) -> Result<Vec<Pair>> {
    let (mut many, mut few) = (start(bench, FACTOR * usual)?, start(bench, usual)?);
    bench.schedule.alternate(|| (many.rate)(bench), || (few.rate)(bench))
}

/// The limit is on the line through the least and the usual, so what the daemon takes by itself
/// hides nothing.
fn memory(bench: &Bench, start: Start, usual: usize) -> Result<Vec<Pair>> {
    let bench = Bench { schedule: bench.schedule.brief(), ..bench.clone() };
    let mib = |count| {
        let mut subject = start(&bench, count)?;
        (subject.rate)(&bench)?;
        anyhow::Ok(anonymous_kib(subject.pid)? / 1024.0)
    };
    let sample = |_| {
        let (least, few, many) = (mib(LEAST)?, mib(usual)?, mib(FACTOR * usual)?);
        let each = (few - least).max(0.0) / (usual - LEAST) as f64;
        Ok(Pair::of_cost(many, few + each * ((FACTOR - 1) * usual) as f64))
    };
    bench.schedule.rounds().take(MEMORY_SAMPLES).map(sample).collect()
}

fn served(bench: &Bench, plan: Plan) -> Result<Subject> {
    let mut disks = Disks::serve(bench, &bench.cpus.paired(1), plan)?;
    let pid = disks.daemon.pid();
    Ok(Subject { pid, rate: Box::new(move |bench| disks.iops(plan.count, LOAD, bench.schedule)) })
}

fn disks(bench: &Bench, layer: Layer, count: usize) -> Result<Subject> {
    served(bench, Plan::on_ram(Protocol::Blk, layer, count, DATA / count as u64))
}

/// Leaves out what comes of the guests' buffers outgrowing the caches.
fn volumes_with_one_buffer(bench: &Bench, count: usize) -> Result<Subject> {
    let plan = Plan::on_ram(Protocol::Blk, Layer::Volume, count, DATA / count as u64);
    served(bench, Plan { buffers: 1, ..plan })
}

/// Every block is written. With no data to copy, the lookup is all the more of a request's cost.
fn capacity(bench: &Bench, gib: usize) -> Result<Subject> {
    let plan = Plan::on_ram(Protocol::Blk, Layer::Volume, 1, (gib as u64) << 30);
    served(bench, Plan { keeps_data: false, ..plan })
}

/// One of a pool's `volumes` writes a new cluster and flushes, again and again.
fn commits(bench: &Bench, volumes: usize) -> Result<Subject> {
    const CLUSTER: usize = 16 << 10;
    const SIZE: usize = 1 << 30;
    const COMMITS: usize = 500;
    let volume = |n| format!("bdev.v{n} = {{ kind = 'lvol', pool = 'main', size = {SIZE} }}\n");
    let daemon = bench.start(&format!(
        "bdev.base = {{ kind = 'ram', size = {} }}
         pool.main = {{ base = 'base', cluster_size = {CLUSTER} }}
         blk.vda = {{ bdev = 'v0', socket = 'vda' }}\n{}",
        2 * SIZE,
        (0..volumes).map(volume).collect::<String>()
    ))?;
    let (pid, mut end) = (daemon.pid(), 0);
    let rate = move |bench: &Bench| {
        let range = end..end + COMMITS * CLUSTER;
        end = range.end;
        ensure!(end <= SIZE, "the volume is full");
        let sweep = Sweep { range, request_len: CLUSTER, byte: 0x5a, flushes: true };
        let socket = daemon.path("vda");
        let time = cpu::run_on(bench.client_cpu, || sweep.run_one_by_one(&socket))?;
        Ok(COMMITS as f64 / time.as_secs_f64())
    };
    Ok(Subject { pid, rate: Box::new(rate) })
}

/// Creates and deletes one more device, by command, among so many.
fn changes(bench: &Bench, devices: usize) -> Result<Subject> {
    const ROUNDS: u32 = 10;
    let device = |n| {
        format!(
            "bdev.d{n} = {{ kind = 'null', size = '1G' }}
             blk.d{n} = {{ bdev = 'd{n}', socket = 'd{n}' }}\n"
        )
    };
    let spare = "bdev.spare = { kind = 'null', size = '1G' }\n";
    let daemon = bench.start(&((0..devices).map(device).collect::<String>() + spare))?;
    let pid = daemon.pid();
    let rate = move |_: &Bench| {
        let start = std::time::Instant::now();
        for _ in 0..ROUNDS {
            daemon.cli(["create", "blk", "extra", "--bdev", "spare", "--socket", "extra"])?;
            daemon.cli(["delete", "blk", "extra"])?;
        }
        Ok(f64::from(2 * ROUNDS) / start.elapsed().as_secs_f64())
    };
    Ok(Subject { pid, rate: Box::new(rate) })
}

fn ports(bench: &Bench, count: usize) -> Result<Subject> {
    let mut guests = Guests::on_one_switch(bench, &bench.cpus.paired(1), vec![64; count])?;
    let pid = guests.daemon.pid();
    let rate = move |bench: &Bench| Ok(guests.around(0..count, PER_GUEST, bench.schedule)? / 1e6);
    Ok(Subject { pid, rate: Box::new(rate) })
}

fn macs(bench: &Bench, count: usize) -> Result<Subject> {
    let mut load = net::light::Load::among(bench, count.try_into()?)?;
    Ok(Subject { pid: load.pid(), rate: Box::new(move |bench| load.mpps(bench)) })
}

/// One busy disk, with and without others that are attached, have worked, and are silent now.
fn idle_devices(bench: &Bench) -> Result<Vec<Pair>> {
    let plan = |count| Plan::on_ram(Protocol::Blk, Layer::Split, count, 2 << 20);
    let serve = |count| Disks::serve(bench, &bench.cpus.paired(1), plan(count));
    let (mut many, mut one) = (serve(FACTOR * DISKS)?, serve(1)?);
    let rate = |disks: &mut Disks| disks.iops(1, Load { depth: 32, ..LOAD }, bench.schedule);
    bench.schedule.alternate(|| rate(&mut many), || rate(&mut one))
}
