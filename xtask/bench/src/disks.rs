//! A daemon with many disks on one base, and a generator attached to each.

use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use anyhow::{Context, Result};
use rig::blk::{Options, Sweep};
use rig::{Daemon, cpu};

use super::cpus::{Lane, deal};
use super::generator::{self, Generator, Load, MOST_DEPTH, Protocol};
use super::pairs::Schedule;
use super::{Bench, start_on};

/// A disk that keeps no data may be large, so it is filled with requests of this many bytes.
const LARGE_REQUEST: usize = 1 << 20;

/// The layer between a device and the base.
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
    /// The most that each guest has for its requests' data.
    pub(super) buffers: usize,
}

impl Plan {
    pub(super) fn on_ram(protocol: Protocol, layer: Layer, count: usize, size: u64) -> Self {
        Self { protocol, layer, count, size, iops: 0, keeps_data: true, buffers: MOST_DEPTH }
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

/// A thread on one CPU, with the generators of some of the disks, which cannot leave it.
struct Client {
    /// How many of all the disks are to be busy, and how.
    orders: Sender<(usize, Load, Schedule)>,
    /// One for being ready, and one for each order.
    rates: Receiver<Result<f64>>,
}

impl Client {
    /// Writes its `disks` first, since holes are unrealistically fast to read.
    fn start(cpu: usize, disks: Vec<(usize, PathBuf)>, plan: Plan) -> Self {
        let ((orders, ordered), (report, rates)) = (channel(), channel());
        thread::spawn(move || {
            let outcome = cpu::run_on(cpu, || {
                if !plan.keeps_data {
                    let range = 0..plan.size.try_into()?;
                    let sweep = Sweep { range, request_len: LARGE_REQUEST, byte: 1, flushes: true };
                    for (_, path) in &disks {
                        sweep.run(path, Options::default())?;
                    }
                }
                let connect = |(_, path): &(_, PathBuf)| {
                    Generator::connect(path, plan.protocol, plan.size, plan.buffers)
                };
                let mut generators = disks.iter().map(connect).collect::<Result<Vec<_>>>()?;
                if plan.keeps_data {
                    generator::fill(&mut generators)?;
                }
                report.send(Ok(0.0))?;
                ordered.into_iter().try_for_each(|(busy, load, schedule)| {
                    let own = &mut generators[..disks.partition_point(|&(n, _)| n < busy)];
                    let rate =
                        if own.is_empty() { 0.0 } else { generator::iops(own, load, schedule)? };
                    Ok(report.send(Ok(rate))?)
                })
            });
            drop(report.send(outcome.map(|()| 0.0)));
        });
        Self { orders, rates }
    }
}

pub(super) struct Disks {
    clients: Vec<Client>,
    pub(super) daemon: Daemon,
}

impl Disks {
    /// Spreads the disks over `lanes`.
    pub(super) fn serve(bench: &Bench, lanes: &[Lane], plan: Plan) -> Result<Self> {
        let cores: Vec<_> = lanes.iter().map(|lane| lane.core).collect();
        let daemon = start_on(Daemon::new(&bench.daemon)?, &cores, &plan.topology(lanes))?;
        let hands = deal(lanes, (0..plan.count).map(|n| (n, daemon.path(format!("d{n}")))));
        let clients = hands.into_iter().map(|(cpu, own)| Client::start(cpu, own, plan)).collect();
        let disks = Self { clients, daemon };
        disks.total().map(|_| disks)
    }

    /// The requests a second of the first `busy` disks together, while the others are silent.
    pub(super) fn iops(&mut self, busy: usize, load: Load, schedule: Schedule) -> Result<f64> {
        // A client that has failed has said why.
        self.clients.iter().for_each(|client| _ = client.orders.send((busy, load, schedule)));
        self.total()
    }

    fn total(&self) -> Result<f64> {
        self.clients.iter().map(|client| client.rates.recv().context("a load panicked")?).sum()
    }
}
