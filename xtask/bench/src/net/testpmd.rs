//! testpmd as both guests. A fixed number of frames goes round: each that arrives is sent back.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use rig::net::{Dpdk, Testpmd, VirtioUser};
use rig::{WAIT_TIMEOUT, wait_until};

use super::switch::{Peer, Switch, awake};
use super::{Bench, Layout, Pair};

const MACS: [&str; 2] = ["02:00:00:00:00:0a", "02:00:00:00:00:0b"];

/// The bursts, of 32 frames each, that each port starts with: a quarter of a ring.
const BURSTS_IN_FLIGHT: usize = 8;

struct Loop {
    guests: Testpmd,
    switch: Switch,
    size: u64,
}

impl Loop {
    fn start(bench: &Bench, switch: Switch, layout: Layout, size: u64) -> Result<Self> {
        let mut eal = Dpdk::eal_options(96, true);
        for (nth, (socket, mac)) in switch.sockets.iter().zip(MACS).enumerate() {
            let packed = layout == Layout::Packed;
            eal.push(VirtioUser { socket, mac, listens: false, packed, queues: 1 }.option(nth));
        }
        let [a, b] = MACS;
        let options = format!(
            "--total-num-mbufs=5120 --txpkts={size} --port-topology=loop --rxd=1024 --txd=1024 \
             --eth-peer=0,{b} --eth-peer=1,{a} --forward-mode=rxonly"
        );
        let guests = awake(&[switch.pid], || {
            let mut guests = Testpmd::start(&Dpdk::fetch()?, bench.client_cpu, &eal, &options)?;
            wait_until("frames to cross the switch", WAIT_TIMEOUT, || {
                guests.ask("start tx_first 1")?;
                sleep(Duration::from_millis(50));
                guests.ask("stop")?;
                let [received] = guests.counters(["RX-packets"])?;
                Ok(received.iter().all(|&frames| frames > 0).then_some(()))
            })?;
            guests.ask("set fwd macswap")?;
            guests.ask(&format!("start tx_first {BURSTS_IN_FLIGHT}"))?;
            awake(&[guests.pid()], || Ok(guests))
        })?;
        Ok(Self { guests, switch, size })
    }

    fn mpps(&mut self, bench: &Bench) -> Result<f64> {
        awake(&[self.switch.pid, self.guests.pid()], || {
            sleep(bench.schedule.warmup);
            self.guests.counters([])?;
            sleep(bench.schedule.length);
            let [rates, frames, bytes] =
                self.guests.counters(["Rx-pps", "RX-packets", "RX-bytes"])?;
            ensure!(rates.len() == 2 && !rates.contains(&0), "the frames have stopped going round");
            let size = bytes.iter().sum::<u64>() as f64 / frames.iter().sum::<u64>() as f64;
            ensure!((size - self.size as f64).abs() < 1.0, "frames of {size} bytes arrive");
            Ok(rates.iter().sum::<u64>() as f64 / 1e6)
        })
    }
}

pub(super) fn against(bench: &Bench, peer: Peer, layout: Layout, size: u64) -> Result<Vec<Pair>> {
    let mut ours = Loop::start(bench, Switch::product(bench, 2)?, layout, size)?;
    let mut theirs = Loop::start(bench, Switch::peer(bench, peer)?, layout, size)?;
    bench.schedule.alternate(|| ours.mpps(bench), || theirs.mpps(bench))
}
