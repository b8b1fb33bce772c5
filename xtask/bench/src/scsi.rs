//! The `scsi` suite: virtio-scsi against the product's own virtio-blk, under one load generator.

use anyhow::Result;
use rig::blk::{Checker, Options};
use rig::cpu;

use super::generator::{self, Generator, Load, Protocol};
use super::pairs::Pair;
use super::{Bench, Comparison};

const DISK_LEN: u64 = 256 << 20;
const SOCKET: &str = "disk.sock";

pub(super) fn comparisons() -> Vec<Comparison> {
    let comparison = |(name, read_percent): (&str, u32)| Comparison {
        name: format!("scsi-{name}"),
        against: "virtio-blk",
        unit: "IOPS",
        floor: 0.9,
        goal: 0.97,
        measure: Box::new(move |bench| measure(bench, Load { depth: 32, read_percent })),
    };
    [("read", 100), ("write", 0)].map(comparison).into()
}

/// One RAM disk is served by each kind of device in turn, since another would lie in other memory.
fn measure(bench: &Bench, load: Load) -> Result<Vec<Pair>> {
    let daemon = bench.start(&format!("bdev.ram = {{ kind = 'ram', size = {DISK_LEN} }}"))?;
    let socket = daemon.path(SOCKET);
    let serving = |protocol, work: &(dyn Fn() -> Result<f64> + Sync)| {
        let (kind, key) = match protocol {
            Protocol::Blk => ("blk", "--bdev"),
            Protocol::Scsi => ("scsi", "--luns"),
        };
        daemon.cli(["create", kind, "disk", key, "ram", "--socket", SOCKET])?;
        let rate = cpu::run_on(bench.client_cpu, work)?;
        daemon.cli(["delete", kind, "disk", "--force"]).map(|_| rate)
    };
    serving(Protocol::Blk, &|| {
        Checker::connect(&socket, Options::default())?.fill(1).map(|()| 0.0)
    })?;
    let iops = |protocol| {
        serving(protocol, &|| {
            let disk = Generator::connect(&socket, protocol, DISK_LEN, generator::MOST_DEPTH)?;
            generator::iops(&mut [disk], load, bench.schedule)
        })
    };
    bench.schedule.alternate(|| iops(Protocol::Scsi), || iops(Protocol::Blk))
}
