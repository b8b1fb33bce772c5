//! How exactly rate limits hold, and what waiting for one costs.

use std::path::PathBuf;

use anyhow::{Context, Result};
use rig::blk::{Checker, Fleet, Options};
use rig::{Daemon, cpu};

use super::{Bench, Comparison, Pair, idle};

const DEVICES: usize = 72;
const IOPS: u32 = 10_000;
const SLOW_IOPS: u32 = 100;

pub(super) fn comparisons() -> [Comparison; 3] {
    let exactness = |name: &str, against, measure: fn(&Bench) -> _| Comparison {
        name: name.into(),
        against,
        unit: "IOPS",
        floor: 0.98,
        goal: 0.995,
        measure: Box::new(measure),
    };
    let waiting = Comparison {
        name: "limit-cpu".into(),
        against: "the limit",
        unit: "%",
        floor: 1.0,
        goal: 1.0,
        measure: Box::new(waiting_cost),
    };
    [
        exactness("limit-devices", "each device's limit", each_device),
        exactness("limit-group", "the group's limit", one_group),
        waiting,
    ]
}

/// Disks on splits of one RAM disk, all on one core, and clients that keep them busy.
fn serve(bench: &Bench, devices: usize, limit: &str) -> Result<(Daemon, Fleet)> {
    let mut topology = format!(
        "limit.all = {{ iops = {} }}
         bdev.ram = {{ kind = 'ram', size = '{}M' }}\n",
        IOPS as usize * devices / 2,
        4 * devices
    );
    for n in 0..devices {
        topology += &format!(
            "bdev.{n} = {{ kind = 'split', base = 'ram', offset = '{}M', size = '4M' }}
             blk.{n} = {{ bdev = '{n}', socket = '{n}.sock', limit = {{ {limit} }} }}\n",
            4 * n
        );
    }
    let daemon = bench.start(&topology)?;
    let sockets: Vec<PathBuf> = (0..devices).map(|n| daemon.path(format!("{n}.sock"))).collect();
    for socket in &sockets {
        Checker::connect(socket, Options::default())?.fill(1)?;
    }
    Ok((daemon, Fleet::connect(&sockets, Options::default())?))
}

/// Judges every disk's rate over a second, again and again.
fn sample(bench: &Bench, limit: &str, judge: fn(&[f64]) -> Option<Pair>) -> Result<Vec<Pair>> {
    cpu::run_on(bench.client_cpu, || {
        let (_daemon, mut fleet) = serve(bench, DEVICES, limit)?;
        fleet.read_for(bench.schedule.length)?;
        let run =
            |_| judge(&fleet.read_for(4 * bench.schedule.length)?).context("there are no disks");
        bench.schedule.rounds().take(9).map(run).collect()
    })
}

/// The ratio is 1 less the error, whichever way that goes.
fn closeness(rate: f64, limit: f64) -> Pair {
    Pair { ratio: 1.0 - (rate / limit - 1.0).abs(), ..Pair::of_rates(rate, limit) }
}

fn each_device(bench: &Bench) -> Result<Vec<Pair>> {
    sample(bench, &format!("iops = {IOPS}"), |rates| {
        let each = rates.iter().map(|&rate| closeness(rate, IOPS.into()));
        each.min_by(|a, b| a.ratio.total_cmp(&b.ratio))
    })
}

fn one_group(bench: &Bench) -> Result<Vec<Pair>> {
    sample(bench, "group = 'all'", |rates| {
        Some(closeness(rates.iter().sum(), f64::from(IOPS) * DEVICES as f64 / 2.0))
    })
}

/// The daemon's CPU time while a full queue is held to a trickle.
fn waiting_cost(bench: &Bench) -> Result<Vec<Pair>> {
    cpu::run_on(bench.client_cpu, || {
        let (daemon, mut fleet) = serve(bench, 1, "")?;
        daemon.cli(["set", "blk", "0", "--limit", &format!("iops={SLOW_IOPS}")])?;
        let pid = daemon.pid();
        let run = |_| {
            let used = idle::cpu_percent_during(pid, || fleet.read_for(2 * bench.schedule.length))?;
            Ok(Pair::of_cost(used, idle::CPU_LIMIT_PERCENT))
        };
        bench.schedule.rounds().take(9).map(run).collect()
    })
}
