//! The `tunnel` suite. Both ends of a tunnel run on the one core, in a namespace's loopback.

mod kernel;
mod sealing;

use anyhow::Result;
use rig::net::{Generator, Namespace, Station};
use rig::{Daemon, cpu};

use self::kernel::Bridges;
use super::{Bench, Comparison, Pair};

const FRAME_BYTES: u16 = 1400;

/// Loopback hands a run of datagrams over whole, as from a NIC with UDP segmentation to one with
/// GRO. Without that, the kernel cuts it up and carries each by itself.
const WHOLE: &str = "ip link set lo up mtu 1500";
const ONE_BY_ONE: &str = "ip link set lo up mtu 1500; ethtool -K lo tx-udp-segmentation off";

pub(super) fn comparisons() -> Vec<Comparison> {
    let vxlan = |name: &str, underlay: &'static str| Comparison {
        name: name.into(),
        against: "Linux's bridge and VXLAN, over TAP",
        unit: "Mpps",
        floor: 1.2,
        goal: 3.0,
        measure: Box::new(move |bench| against_kernel(bench, underlay)),
    };
    let sealing = Comparison {
        name: "esp-seal".into(),
        against: "a packet at a time",
        unit: "Mpps",
        floor: 1.7,
        goal: 2.4,
        measure: Box::new(sealing::bursts),
    };
    vec![vxlan("vxlan-gso", WHOLE), vxlan("vxlan-no-gso", ONE_BY_ONE), sealing]
}

fn namespace(underlay: &str) -> Result<Namespace> {
    xtask::setup::packages(&["ethtool", "iproute2"])?;
    let namespace = Namespace::new()?;
    namespace.run(underlay)?;
    Ok(namespace)
}

fn against_kernel(bench: &Bench, underlay: &str) -> Result<Vec<Pair>> {
    let (core, home) = (bench.backend_cpu, namespace(underlay)?);
    let mut daemon = Daemon::new(&bench.daemon)?;
    daemon.configure(home.entrance());
    daemon.configure(move |command| cpu::confine(command, core));
    let end = |(own, other)| {
        format!(
            "switch.s{own} = {{}}
             port.p{own} = {{ kind = 'vhost-user', switch = 's{own}', socket = 'p{own}' }}
             port.t{own} = {{ kind = 'vxlan', switch = 's{own}', vni = 1, \
                              local = '127.0.0.{own}', peers = '127.0.0.{other}' }}\n"
        )
    };
    daemon.run(&format!("version = 1\ncores = [{core}]\n{}{}", end((1, 2)), end((2, 1))))?;
    let connect = |name| Station::sending(FRAME_BYTES, &daemon.path(name), false, false);
    let mut generator = Generator::new([connect("p1")?, connect("p2")?], 1);

    let (bridges, schedule) = (Bridges::new(namespace(underlay)?)?, bench.schedule);
    // The daemon sleeps while it has no frames.
    schedule.alternate(
        || {
            cpu::run_on(bench.client_cpu, || {
                Ok(generator.run(schedule.warmup, schedule.length)? / 1e6)
            })
        },
        || cpu::run_on(core, || bridges.mpps(schedule.warmup).and(bridges.mpps(schedule.length))),
    )
}
