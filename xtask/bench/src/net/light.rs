//! 64-byte frames from the rig's generator, where testpmd would itself be the limit.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::Result;
use rig::cpu;
use rig::net::{Generator, Station};

use super::switch::{Peer, Switch, awake};
use super::{Bench, Layout, Pair};
use crate::blk::idle::{CPU_LIMIT_PERCENT, cpu_percent};

const MANY_MACS: u32 = 10_000;
const MANY_PORTS: usize = 64;

/// A switch with a station on every port. The first two are busy.
pub(crate) struct Load {
    generator: Generator,
    _silent: Vec<Station>,
    switch: Switch,
}

impl Load {
    fn start(switch: Switch, layout: Layout, huge_pages: bool) -> Result<Self> {
        let connect = |nth: usize| {
            Station::connect(&switch.sockets[nth], layout == Layout::Packed, huge_pages && nth < 2)
        };
        let (generator, _silent) = awake(&[switch.pid], || {
            let silent: Result<_> = (2..switch.sockets.len()).map(connect).collect();
            let generator = Generator::new([connect(0)?, connect(1)?], 1);
            // OVS takes up a port some time after its last message.
            std::thread::sleep(Duration::from_millis(300));
            Ok((generator, silent?))
        })?;
        Ok(Self { generator, _silent, switch })
    }

    /// The product with two stations, which have `macs` addresses between them.
    pub(crate) fn among(bench: &Bench, macs: u32) -> Result<Self> {
        let mut load = Self::start(Switch::product(bench, 2)?, Layout::Split, false)?;
        load.generator.set_macs(macs / 2);
        Ok(load)
    }

    pub(crate) fn pid(&self) -> u32 {
        self.switch.pid
    }

    pub(crate) fn mpps(&mut self, bench: &Bench) -> Result<f64> {
        let (generator, schedule) = (&mut self.generator, bench.schedule);
        let run = || Ok(generator.run(schedule.warmup, schedule.length)? / 1e6);
        awake(&[self.switch.pid], || cpu::run_on(bench.client_cpu, run))
    }
}

/// The figures are all of the core's cycles, spinning included, over the frames received.
pub(super) fn against(bench: &Bench, peer: Peer, layout: Layout) -> Result<Vec<Pair>> {
    let mut ours = Load::start(Switch::product(bench, 2)?, layout, true)?;
    let mut theirs = Load::start(Switch::peer(bench, peer)?, layout, true)?;
    let pairs = bench.schedule.alternate(|| ours.mpps(bench), || theirs.mpps(bench))?;
    let clock = megahertz()?;
    let in_cycles =
        |pair: Pair| Pair { product: clock / pair.product, peer: clock / pair.peer, ..pair };
    Ok(pairs.into_iter().map(in_cycles).collect())
}

/// The clock rate that the kernel reports.
fn megahertz() -> Result<f64> {
    let info = std::fs::read_to_string("/proc/cpuinfo")?;
    let line = info.lines().find_map(|line| line.strip_prefix("cpu MHz")?.split_once(':'));
    Ok(line.map_or("", |(_, value)| value.trim()).parse()?)
}

/// In one daemon, whose table keeps the many while two are in use.
pub(super) fn many_macs(bench: &Bench, layout: Layout) -> Result<Vec<Pair>> {
    let load = RefCell::new(Load::start(Switch::product(bench, 2)?, layout, true)?);
    let with = |macs: u32| {
        load.borrow_mut().generator.set_macs(macs / 2);
        load.borrow_mut().mpps(bench)
    };
    bench.schedule.alternate(|| with(MANY_MACS), || with(2))
}

pub(super) fn many_ports(bench: &Bench, layout: Layout) -> Result<Vec<Pair>> {
    let mut many = Load::start(Switch::product(bench, MANY_PORTS)?, layout, true)?;
    let mut two = Load::start(Switch::product(bench, 2)?, layout, true)?;
    bench.schedule.alternate(|| many.mpps(bench), || two.mpps(bench))
}

/// With every port attached, after some traffic.
pub(super) fn idle(bench: &Bench) -> Result<Vec<Pair>> {
    let mut load = Load::start(Switch::product(bench, MANY_PORTS)?, Layout::Split, false)?;
    load.mpps(bench)?;
    let pid = load.switch.pid;
    let sample = |_| Ok(Pair::of_cost(cpu_percent(bench, pid)?, CPU_LIMIT_PERCENT));
    awake(&[pid], || bench.schedule.rounds().map(sample).collect())
}
