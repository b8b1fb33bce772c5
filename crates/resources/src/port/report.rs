//! Ports in `status` and `stats`.

use crate::limit::keys_of;
use control_api::stats::{Counters, Drops, PortStats};
use control_api::status::{InterfaceStatus, PortStatus, VlanRange};
use vswitch::host::Driver;

use super::keys::{Link, Vlans};
use super::{AnyPort, RunningPort, Wiring};
use crate::Context;
use engine::topology::value::Value;

/// The status that every kind of port has. `why_down` is what keeps the other side of the port from
/// working.
pub(super) fn status(wiring: &Wiring, cx: &Context, why_down: Option<String>) -> PortStatus {
    let why_down = match AnyPort::own(cx) {
        None => Some("it is not running".into()),
        Some(_) if wiring.link == Link::Down => Some("its link is set down".into()),
        Some(_) => why_down,
    };
    PortStatus {
        switch: Some(wiring.switch.as_str().to_owned()),
        up: why_down.is_none(),
        why_down,
        vlan: wiring.vlan.map(|vlan| vlan.0),
        trunk: wiring.trunk.iter().map(vlan_range).collect(),
        locked: wiring.locked,
        isolated: wiring.isolated,
        limit: keys_of(wiring.limit),
        mirror: wiring.mirror.iter().map(|name| name.as_str().to_owned()).collect(),
        ..PortStatus::default()
    }
}

fn vlan_range(vlans: &Vlans) -> VlanRange {
    let written = vlans.write();
    let one = written.as_u64().and_then(|id| id.try_into().ok());
    one.map_or_else(
        || VlanRange::Several(written.as_str().unwrap_or_default().into()),
        VlanRange::One,
    )
}

pub(super) fn host_status(wiring: &Wiring, cx: &Context, interface: &str) -> PortStatus {
    let host = AnyPort::own(cx).and_then(RunningPort::host).map(|server| server.status());
    let driver = host.as_ref().and_then(|host| host.driver).map(|driver| match driver {
        Driver::Xdp => "af_xdp",
        Driver::Packet => "af_packet",
        _ => "tap",
    });
    let own = InterfaceStatus {
        interface: interface.to_owned(),
        driver: driver.map(Into::into),
        interface_queues: host.as_ref().map_or(0, |host| host.queues),
        why_not_af_xdp: host.as_ref().and_then(|host| host.why_not_xdp.clone()),
    };
    PortStatus { interface: Some(own), ..status(wiring, cx, host.and_then(|host| host.why_down)) }
}

pub(super) fn stats(running: &dyn RunningPort) -> Counters {
    let stats = running.stats();
    PortStats {
        frames_in: stats.frames_in,
        bytes_in: stats.bytes_in,
        frames_out: stats.frames_out,
        bytes_out: stats.bytes_out,
        dropped: stats.drops.iter().map(|(_, count)| count).sum(),
        drops: Drops(stats.drops.iter().map(|&(why, count)| (why.name().into(), count)).collect()),
        unlearned: stats.unlearned,
        moves: stats.moves,
        ring_errors: running.nic().map_or(0, |server| server.status().ring_errors),
        ..PortStats::default()
    }
    .into()
}
