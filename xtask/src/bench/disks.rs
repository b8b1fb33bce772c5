//! A daemon with many disks on one base, and a generator attached to each.

use anyhow::Result;
use rig::{Daemon, cpu};

use super::cpus::{Lane, deal, total_rate};
use super::generator::{self, Generator, Load, Protocol, REQUEST_LEN};
use super::pairs::Schedule;
use super::{Bench, start_on};

/// A pool's default.
const CLUSTER: u32 = 1 << 20;

/// What lies between a device and the base.
#[derive(Clone, Copy)]
pub(super) enum Layer {
    Split,
    Volume,
}

#[derive(Clone, Copy)]
pub(super) struct Plan {
    pub(super) protocol: Protocol,
    pub(super) layer: Layer,
    pub(super) count: usize,
    /// Each disk's bytes, in whole MiB.
    pub(super) size: u64,
    /// Each disk's limit, or 0.
    pub(super) iops: u32,
    /// Whether the base is RAM. Otherwise it keeps nothing, and can be of any size.
    pub(super) keeps_data: bool,
}

impl Plan {
    pub(super) fn on_ram(protocol: Protocol, layer: Layer, count: usize, size: u64) -> Self {
        Self { protocol, layer, count, size, iops: 0, keeps_data: true }
    }

    fn topology(&self, lanes: &[Lane]) -> String {
        let Self { size, iops, .. } = *self;
        let (kind, data) = (if self.keeps_data { "ram" } else { "null" }, size * self.count as u64);
        let base = |size| format!("bdev.base = {{ kind = '{kind}', size = {size} }}\n");
        let mut text = match self.layer {
            Layer::Split => base(data),
            // A RAM disk takes memory only where it is written.
            Layer::Volume => base(2 * data + (1 << 30)) + "pool.main.base = 'base'\n",
        };
        for (n, Lane { core, .. }) in (0..self.count as u64).zip(lanes.iter().cycle()) {
            let bdev = match self.layer {
                Layer::Split => format!("kind = 'split', base = 'base', offset = {}", n * size),
                Layer::Volume => "kind = 'lvol', pool = 'main'".into(),
            };
            let limit = if iops > 0 { format!(", limit.iops = {iops}") } else { String::new() };
            let (table, disk) = match self.protocol {
                Protocol::Blk => ("blk", format!("bdev = 'd{n}'{limit}")),
                Protocol::Scsi => ("scsi", format!("luns = [{{ bdev = 'd{n}'{limit} }}]")),
            };
            text += &format!(
                "bdev.d{n} = {{ {bdev}, size = {size} }}
                 {table}.d{n} = {{ socket = 'd{n}', cores = [{core}], {disk} }}\n"
            );
        }
        text
    }
}

pub(super) struct Disks {
    generators: Vec<Generator>,
    lanes: Vec<Lane>,
    pub(super) daemon: Daemon,
}

impl Disks {
    /// Spreads the disks over `lanes`, and writes them, since holes are unrealistically fast to read.
    pub(super) fn serve(bench: &Bench, lanes: &[Lane], plan: Plan) -> Result<Self> {
        let cores: Vec<_> = lanes.iter().map(|lane| lane.core).collect();
        let daemon = start_on(Daemon::new(&bench.daemon)?, &cores, &plan.topology(lanes))?;
        let connect =
            |n| Generator::connect(&daemon.path(format!("d{n}")), plan.protocol, plan.size);
        let mut generators = (0..plan.count).map(connect).collect::<Result<Vec<_>>>()?;
        let stride = if plan.keeps_data { 1 } else { CLUSTER / REQUEST_LEN };
        cpu::run_on(bench.client_cpu, || generator::fill(&mut generators, stride))?;
        Ok(Self { generators, lanes: lanes.into(), daemon })
    }

    /// The requests a second of the first `busy` disks together, while the others are silent.
    pub(super) fn iops(&mut self, busy: usize, load: Load, schedule: Schedule) -> Result<f64> {
        let hands = deal(&self.lanes, &mut self.generators[..busy]);
        total_rate(hands, |mut disks| generator::iops(&mut disks, load, schedule))
    }
}
