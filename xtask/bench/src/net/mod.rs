//! The `net` suite: frames received through one switch core.

pub(super) mod guests;
mod huge_pages;
pub(super) mod light;
mod switch;
mod testpmd;

use anyhow::Result;

use self::switch::Peer;
use super::pairs::Pair;
use super::{Bench, Comparison};

/// Split rings, or packed ones in order.
#[derive(Clone, Copy, PartialEq)]
enum Layout {
    Split,
    Packed,
}

pub(super) fn comparisons() -> Vec<Comparison> {
    let mut all = Vec::new();
    for (layout, suffix) in [(Layout::Split, "split"), (Layout::Packed, "packed")] {
        let mut add = |name: &str, against, unit, (floor, goal), measure: super::Measure| {
            let measure = Box::new(move |bench: &Bench| -> Result<Vec<Pair>> {
                let _pages = huge_pages::Reservation::new()?;
                measure(bench)
            });
            all.push(Comparison {
                name: format!("net-{name}-{suffix}"),
                against,
                unit,
                floor,
                goal,
                measure,
            });
        };
        for (peer, name, against, small, large) in [
            (Peer::Ovs, "ovs", "OVS-DPDK, NORMAL", (1.15, 2.0), (1.4, 2.0)),
            (Peer::Loop, "loop", "DPDK's vhost loop", (0.95, 1.3), (1.1, 1.6)),
        ] {
            let light = Box::new(move |bench: &Bench| light::against(bench, peer, layout));
            add(&format!("{name}-light"), against, "cycles/frame", small, light);
            for (size, targets) in [(64, small), (512, large), (1518, large)] {
                let measure =
                    Box::new(move |bench: &Bench| testpmd::against(bench, peer, layout, size));
                add(&format!("{name}-{size}"), against, "Mpps", targets, measure);
            }
        }
        add(
            "macs",
            "two MACs",
            "Mpps",
            (0.8, 0.95),
            Box::new(move |bench| light::many_macs(bench, layout)),
        );
        let ports = Box::new(move |bench: &Bench| light::many_ports(bench, layout));
        add("ports", "two ports alone", "Mpps", (0.9, 0.98), ports);
    }
    all.push(Comparison {
        name: "net-idle-cpu".into(),
        against: "the limit",
        unit: "%",
        floor: 1.0,
        goal: 1.0,
        measure: Box::new(light::idle),
    });
    all
}
