//! The three test cases of SPDK's vhost performance report, with RAM in place of its NVMe drives.

use anyhow::Result;

use crate::Bench;
use crate::blk::idle::cpu_percent_during;
use crate::cpus::Lane;
use crate::disks::{Disks, Layer, Plan};
use crate::experiment::Samples;
use crate::generator::{Load, Protocol};

const STACKS: [(&str, Protocol, Layer); 3] = [
    ("scsi on split", Protocol::Scsi, Layer::Split),
    ("scsi on volume", Protocol::Scsi, Layer::Volume),
    ("blk on volume", Protocol::Blk, Layer::Volume),
];

/// Each with its share of reads.
const MIXES: [(&str, u32); 3] = [("Read", 100), ("Write", 0), ("70% read, 30% write", 70)];

const CORES: [usize; 9] = [1, 2, 3, 4, 5, 6, 8, 10, 12];
const DISKS_A_CORE: usize = 6;

const LIMITED_DISKS: [usize; 3] = [24, 48, 72];
const LIMITED_CORES: usize = 4;
const LIMIT: u32 = 10_000;

const DEPTHS: [usize; 4] = [1, 8, 32, 64];

const UNIT: &str = "million IOPS";

/// A daemon for each stack. Those that are not being measured sleep.
fn serve(
    bench: &Bench,
    lanes: &[Lane],
    plan: impl Fn(Protocol, Layer) -> Plan,
) -> Result<Vec<(&'static str, Disks)>> {
    let serve =
        |(name, protocol, layer)| Ok((name, Disks::serve(bench, lanes, plan(protocol, layer))?));
    STACKS.into_iter().map(serve).collect()
}

pub(super) fn cores(bench: &Bench, samples: &mut Samples) -> Result<()> {
    samples.setup = "4 KiB at random and at depth 32, on disks of 48 MiB in RAM.".into();
    let schedule = bench.schedule.brief();
    for cores in CORES {
        let (lanes, count) = (bench.cpus.paired(cores), DISKS_A_CORE * cores);
        if lanes.len() < cores {
            samples.left_out.push(cores);
            continue;
        }
        let plan = |protocol, layer| Plan::on_ram(protocol, layer, count, 48 << 20);
        let mut stacks = serve(bench, &lanes, plan)?;
        for _ in schedule.rounds() {
            for (mix, read_percent) in MIXES {
                for (stack, disks) in &mut stacks {
                    let rate = disks.iops(count, Load { depth: 32, read_percent }, schedule)?;
                    samples.add((mix, UNIT), stack, cores, rate / 1e6);
                }
            }
        }
    }
    Ok(())
}

/// In runs of the usual length, since a limit lets requests go on a tick.
pub(super) fn limited(bench: &Bench, samples: &mut Samples) -> Result<()> {
    let (lanes, [.., most]) = (bench.cpus.paired(LIMITED_CORES), LIMITED_DISKS);
    samples.setup = format!(
        "4 KiB at random and at depth 1, on disks of 4 MiB in RAM, through {} (the report has {}).",
        super::cores(lanes.len()),
        LIMITED_CORES
    );
    let plan =
        |protocol, layer| Plan { iops: LIMIT, ..Plan::on_ram(protocol, layer, most, 4 << 20) };
    let mut stacks = serve(bench, &lanes, plan)?;
    for _ in bench.schedule.rounds() {
        for (mix, read_percent) in [MIXES[0], MIXES[1]] {
            for count in LIMITED_DISKS {
                for (stack, disks) in &mut stacks {
                    let (pid, mut rate) = (disks.daemon.pid(), 0.0);
                    let used = cpu_percent_during(pid, || {
                        let load = Load { depth: 1, read_percent };
                        disks.iops(count, load, bench.schedule).map(|found| rate = found)
                    })?;
                    samples.add((mix, "thousand IOPS"), stack, count, rate / 1e3);
                    samples.add((&format!("{mix}, CPU used"), "% of a core"), stack, count, used);
                }
            }
        }
    }
    Ok(())
}

pub(super) fn depths(bench: &Bench, samples: &mut Samples) -> Result<()> {
    const DISKS: usize = 2;
    samples.setup = "4 KiB at random, on disks of 128 MiB in RAM.".into();
    let plan = |protocol, layer| Plan::on_ram(protocol, layer, DISKS, 128 << 20);
    let (mut stacks, schedule) =
        (serve(bench, &bench.cpus.paired(1), plan)?, bench.schedule.brief());
    for _ in schedule.rounds() {
        for (mix, read_percent) in MIXES {
            for depth in DEPTHS {
                for (stack, disks) in &mut stacks {
                    let rate = disks.iops(DISKS, Load { depth, read_percent }, schedule)?;
                    samples.add((mix, UNIT), stack, depth, rate / 1e6);
                }
            }
        }
    }
    Ok(())
}
