//! The two traffic patterns of Intel's brief on SR-IOV for NFV, through vhost-user ports.
//!
//! Each frame size has guests of its own, which are silent while another is measured.

use std::ops::Range;

use anyhow::{Context, Result};
use rig::Daemon;
use rig::net::{Forwarder, Namespace};

use crate::Bench;
use crate::experiment::Samples;
use crate::net::guests::{Guests, PER_GUEST};

const SIZES: [u16; 6] = [64, 128, 256, 512, 1024, 1518];
const MOST_GUESTS: usize = 8;
const ALL_GUESTS: usize = SIZES.len() * MOST_GUESTS;

/// The frames on their way through the uplink: as many as a veth holds.
const WINDOW: usize = 256;

/// AF_XDP wants tags left in the frames. The kernel is to send nothing of its own.
const WIRE: &str = "
    ip link add near mtu 2000 type veth peer far mtu 2000
    for end in near far; do
        ethtool -K $end rxvlan off txvlan off
        ip link set $end addrgenmode none; ip link set $end up
    done";

/// The first `count` of the guests that send the `nth` size.
fn guests_of(nth: usize, count: usize) -> Range<usize> {
    nth * MOST_GUESTS..nth * MOST_GUESTS + count
}

fn frame_lens() -> impl Iterator<Item = u16> {
    SIZES.into_iter().flat_map(|size| [size; MOST_GUESTS])
}

fn record(samples: &mut Samples, size: u16, guests: usize, rate: f64) {
    let series = format!("{size} B");
    samples.add(("Frames", "Mpps"), &series, guests, rate / 1e6);
    samples.add(("Data", "Gbit/s"), &series, guests, rate * f64::from(size) * 8.0 / 1e9);
}

/// East to west. The chain is closed, and all that its guests send is counted, as in the brief.
pub(super) fn chain(bench: &Bench, samples: &mut Samples) -> Result<()> {
    let (lanes, schedule) = (bench.cpus.paired(MOST_GUESTS), bench.schedule.brief());
    samples.setup = format!(
        "What all the guests forward, each to the next, through {}.",
        super::cores(lanes.len())
    );
    let mut guests = Guests::on_one_switch(bench, &lanes, frame_lens().collect())?;
    for _ in schedule.rounds() {
        for (nth, size) in SIZES.into_iter().enumerate() {
            for count in 2..=MOST_GUESTS {
                let rate = guests.around(guests_of(nth, count), PER_GUEST, schedule)?;
                record(samples, size, count, rate);
            }
        }
    }
    Ok(())
}

/// North to south. The brief's second machine is a guest on a second switch, beyond a veth.
pub(super) fn uplink(bench: &Bench, samples: &mut Samples) -> Result<()> {
    let (lanes, schedule) = (bench.cpus.paired(MOST_GUESTS), bench.schedule.brief());
    xtask::setup::packages(&["ethtool", "iproute2"])?;
    let (home, mut daemon) = (Namespace::new()?, Daemon::new(&bench.daemon)?);
    home.run(WIRE)?;
    daemon.configure(home.entrance());

    let testers = ALL_GUESTS..ALL_GUESTS + SIZES.len();
    let end = |name: &str, core: usize, own: Range<usize>, beyond: Range<usize>| {
        let macs: Vec<_> = beyond.map(Forwarder::address).collect();
        let keys =
            format!("switch = '{name}', interface = '{name}', cores = [{core}], macs = {macs:?}");
        Guests::switch(name, &lanes, own)
            + &format!("port.{name} = {{ kind = 'netdev', {keys} }}\n")
    };
    let topology = end("near", lanes[0].core, 0..ALL_GUESTS, testers.clone())
        + &end("far", lanes[lanes.len() - 1].core, testers.clone(), 0..ALL_GUESTS);
    let mut guests = Guests::attach(daemon, &lanes, &topology, frame_lens().chain(SIZES))?;
    samples.setup = format!(
        "What returns to a sender beyond a veth, under {}, with both of its ends served by {}.",
        driver(&guests.daemon)?,
        super::cores(lanes.len())
    );
    for _ in schedule.rounds() {
        for ((nth, size), tester) in SIZES.into_iter().enumerate().zip(testers.clone()) {
            for count in 1..=MOST_GUESTS {
                let rate = guests.out_and_back(tester, guests_of(nth, count), WINDOW, schedule)?;
                record(samples, size, count, rate);
            }
        }
    }
    Ok(())
}

/// The one that the daemon has chosen for the uplink.
fn driver(daemon: &Daemon) -> Result<String> {
    let status: serde_json::Value = serde_json::from_str(&daemon.cli(["status", "--json"])?)?;
    let driver = status["port"]["near"]["driver"].as_str();
    Ok(driver.context("the uplink has no driver")?.to_uppercase())
}
