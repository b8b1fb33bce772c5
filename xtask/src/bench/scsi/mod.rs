//! The `scsi` suite: virtio-scsi against the product's own virtio-blk, under one load generator.

mod generator;

use anyhow::Result;
use rig::blk::{Checker, Options};
use rig::{Daemon, cpu};

use self::generator::{Generator, Protocol};
use super::pairs::Pair;
use super::{Bench, Comparison};

const DISK_LEN: usize = 256 << 20;
const SOCKET: &str = "disk.sock";

pub(super) fn comparisons() -> Vec<Comparison> {
    let comparison = |(name, writes): (&str, bool)| Comparison {
        name: format!("scsi-{name}"),
        against: "virtio-blk",
        unit: "IOPS",
        floor: 0.9,
        goal: 0.97,
        measure: Box::new(move |bench| measure(bench, writes)),
    };
    [("read", false), ("write", true)].map(comparison).into()
}

/// One RAM disk is served by each kind of device in turn, since another would lie in other memory.
fn measure(bench: &Bench, writes: bool) -> Result<Vec<Pair>> {
    let core = bench.backend_cpu;
    let mut daemon = Daemon::new(&bench.daemon)?;
    daemon.configure(move |command| cpu::confine(command, core));
    daemon.run(&format!("cores = [{core}]\nbdev.ram = {{ kind = 'ram', size = {DISK_LEN} }}"))?;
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
        serving(protocol, &|| Generator::connect(&socket, protocol, writes)?.iops(bench.schedule))
    };
    bench.schedule.alternate(|| iops(Protocol::Scsi), || iops(Protocol::Blk))
}
