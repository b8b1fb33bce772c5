//! The `fair` suite: what a VM keeps of its rate beside a neighbour at full load on its core.

mod vm;

use std::cell::RefCell;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rig::blk::{Checker, Options, pattern};
use rig::{Daemon, cpu};

use self::vm::{RECEIVER, Vm, Work};
use super::pairs::Pair;
use super::{Bench, Comparison};

/// A VM alone finds part of a small disk in the last cache, and beside a neighbour less of it.
const SMALL_DISK: u64 = 128 << 20;
const BIG_DISK: u64 = 1 << 30;

const SMALL: Work = Work::Read(4096);
const LARGE: Work = Work::Read(1 << 20);

/// A VM's socket, its work, its queues and their depth.
type Load = (&'static str, Work, u16, usize);

const DEEP: Load = ("own", SMALL, 1, 32);

/// Each with the VM that is measured, and its neighbour.
const CASES: [(&str, Load, &[Load]); 7] = [
    ("small", DEEP, &[("ram", SMALL, 1, 32)]),
    ("large", DEEP, &[("ram", LARGE, 1, 8)]),
    ("queues", DEEP, &[("ram", SMALL, 16, 32)]),
    ("file", DEEP, &[("file", LARGE, 1, 8)]),
    ("crypt", DEEP, &[("crypt", LARGE, 1, 8)]),
    ("nic", DEEP, &[("sender", Work::Send, 1, 128), ("receiver", Work::Receive, 1, 128)]),
    ("depth1", ("own", SMALL, 1, 1), &[("ram", LARGE, 1, 8)]),
];

pub(super) fn comparisons() -> Vec<Comparison> {
    let comparison = |(name, own, neighbour), suffix, disk_len| Comparison {
        name: format!("fair-{name}{suffix}"),
        against: "half of its rate alone",
        unit: "IOPS",
        floor: 0.9,
        goal: 1.0,
        measure: Box::new(move |bench| measure(bench, own, neighbour, disk_len)),
    };
    let on_big_disks = CASES[..3].iter().map(|&case| comparison(case, "-1g", BIG_DISK));
    CASES.into_iter().map(|case| comparison(case, "", SMALL_DISK)).chain(on_big_disks).collect()
}

fn measure(bench: &Bench, own: Load, neighbour: &[Load], disk_len: u64) -> Result<Vec<Pair>> {
    let (core, dir) = (bench.backend_cpu, rig::disk_dir()?);
    let mut daemon = Daemon::new(&bench.daemon)?;
    daemon.configure(move |command| cpu::confine(command, core));
    std::fs::write(daemon.path("key"), pattern(1, 0..64))?;
    let disk = |name| format!("blk.{name} = {{ bdev = '{name}', socket = '{name}' }}\n");
    let mac = RECEIVER.map(|octet| format!("{octet:02x}")).join(":");
    daemon.run(&format!(
        "cores = [{core}]
         bdev.own = {{ kind = 'ram', size = {disk_len} }}
         bdev.ram = {{ kind = 'ram', size = {disk_len} }}
         bdev.file = {{ kind = 'file', path = '{image}', size = {disk_len} }}
         bdev.base = {{ kind = 'ram', size = {disk_len} }}
         bdev.crypt = {{ kind = 'crypt', base = 'base', key_file = 'key' }}
         {disks}
         switch.br0 = {{}}
         port.sender = {{ kind = 'vhost-user', switch = 'br0', socket = 'sender' }}
         port.receiver = {{ kind = 'vhost-user', switch = 'br0', socket = 'receiver', macs = ['{mac}'] }}",
        image = dir.path().join("image").display(),
        disks = ["own", "ram", "file", "crypt"].map(disk).concat(),
    ))?;
    let connect = |&(socket, work, queues, depth): &Load| {
        if let Work::Read(_) = work {
            Checker::connect(&daemon.path(socket), Options::default())?.fill(1)?;
        }
        Vm::connect(&daemon.path(socket), work, queues, depth, disk_len)
    };
    cpu::run_on(bench.client_cpu, || {
        let mut neighbour = neighbour.iter().map(connect).collect::<Result<Vec<_>>>()?;
        let own = RefCell::new(connect(&own)?);
        let rate = |neighbour: &mut [Vm]| {
            run(&mut own.borrow_mut(), neighbour, bench.schedule.warmup)?;
            run(&mut own.borrow_mut(), neighbour, bench.schedule.length)
        };
        bench.schedule.alternate(|| rate(&mut neighbour), || Ok(rate(&mut [])? / 2.0))
    })
}

/// Returns `own`'s requests a second.
fn run(own: &mut Vm, neighbour: &mut [Vm], length: Duration) -> Result<f64> {
    neighbour.iter_mut().chain([&mut *own]).for_each(|vm| vm.completed = 0);
    let start = Instant::now();
    while start.elapsed() < length {
        for _ in 0..64 {
            own.step()?;
            neighbour.iter_mut().try_for_each(Vm::step)?;
        }
    }
    ensure!(neighbour.iter().all(|vm| vm.completed > 0), "the neighbour got nothing done");
    Ok(f64::from(own.completed) / start.elapsed().as_secs_f64())
}
