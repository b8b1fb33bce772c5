//! Ports in `status` and `stats`.

use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};
use vswitch::host::Driver;

use super::keys::Link;
use super::{Served, Wiring};
use crate::Context;
use crate::device::Attachment;
use control_api::Health;
use control_api::tables::{Rows, or_dash, paragraphs, table};
use control_api::text::{list, printable};
use engine::topology::spec::Table;
use engine::topology::value::Value;

/// What every kind of port has.
#[derive(Deserialize, Serialize)]
struct PortStatus {
    switch: Option<String>,
    up: bool,
    why_down: Option<String>,
    vlan: Option<u16>,
    trunk: Vec<Json>,
    locked: bool,
    isolated: bool,
    limit: Json,
    mirror: Vec<String>,
    /// An [`Attachment`] or an [`InterfaceStatus`].
    #[serde(flatten)]
    own: Json,
}

#[derive(Deserialize, Serialize)]
struct InterfaceStatus {
    interface: String,
    driver: Option<String>,
    interface_queues: usize,
    why_not_af_xdp: Option<String>,
}

/// `why_down` is what keeps the other side of the port from working.
pub(super) fn status(wiring: &Wiring, cx: &Context, why_down: Option<String>, own: Json) -> Json {
    let why_down = match cx.own::<Served>() {
        None => Some("it is not running".into()),
        Some(_) if wiring.link == Link::Down => Some("its link is set down".into()),
        Some(_) => why_down,
    };
    json!(PortStatus {
        switch: Some(wiring.switch.as_str().to_owned()),
        up: why_down.is_none(),
        why_down,
        vlan: wiring.vlan.map(|vlan| vlan.0),
        trunk: wiring.trunk.iter().map(Value::write).collect(),
        locked: wiring.locked,
        isolated: wiring.isolated,
        limit: wiring.limit.write(),
        mirror: wiring.mirror.iter().map(|name| name.as_str().to_owned()).collect(),
        own,
    })
}

pub(super) fn host_status(wiring: &Wiring, cx: &Context, interface: &str) -> Json {
    let host = cx.own().and_then(Served::host).map(|server| server.status());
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
    status(wiring, cx, host.and_then(|host| host.why_down), json!(own))
}

pub(super) fn status_table(rows: &Rows) -> String {
    let mut notes = String::new();
    let ports = rows.with_health().map(|(name, health, port): (String, Health, PortStatus)| {
        let (queues, place, why_not_xdp) = match InterfaceStatus::deserialize(&port.own) {
            Ok(host) => {
                let queues =
                    host.driver.map(|driver| format!("{} {driver}", host.interface_queues));
                (queues, Some(host.interface), host.why_not_af_xdp)
            }
            Err(_) if port.own.get("vni").is_some() => (None, super::vxlan::place(&port.own), None),
            Err(_) => {
                let nic = Attachment::deserialize(&port.own).ok();
                (nic.as_ref().and_then(Attachment::queues), nic.map(|nic| nic.socket), None)
            }
        };
        let why_down = port.why_down.filter(|_| health.error.is_none()).map(|why| ("is down", why));
        for (what, why) in why_down.into_iter().chain(why_not_xdp.map(|why| ("has no AF_XDP", why)))
        {
            notes += &(printable(format_args!("port {name} {what}: {why}")) + "\n");
        }
        let tagged = port.trunk.iter().map(|ids| ids.as_str().map_or(ids.to_string(), Into::into));
        let tagged = (!port.trunk.is_empty())
            .then(|| format!("trunk {}", tagged.collect::<Vec<_>>().join(",")));
        let vlans = list(port.vlan.map(|id| id.to_string()).into_iter().chain(tagged));
        let marks = [
            (port.locked, "locked"),
            (port.isolated, "isolated"),
            (port.limit != json!({}), "limited"),
            (!port.mirror.is_empty(), "mirror"),
        ];
        [
            name,
            or_dash(health.kind.as_ref()),
            or_dash(port.switch),
            or_dash(Some(vlans).filter(|vlans| !vlans.is_empty())),
            health.describe(if port.up { "up" } else { "down" }, &marks),
            or_dash(queues),
            or_dash(place),
        ]
    });
    let table = table(["PORT", "KIND", "SWITCH", "VLAN", "STATE", "QUEUES", "ATTACHED BY"], ports);
    paragraphs([table, super::vxlan::peers_table(rows), notes])
}

/// "In" is from the port into the switch.
#[derive(Deserialize, Serialize)]
struct PortStats {
    frames_in: u64,
    bytes_in: u64,
    frames_out: u64,
    bytes_out: u64,
    dropped: u64,
    /// Every reason, with its part of `dropped`.
    drops: Table,
    unlearned: u64,
    moves: u64,
    ring_errors: u64,
}

pub(super) fn stats(served: &Served) -> Json {
    let stats = if let Served::Vf(vf) = served { vf.stats() } else { served.port().stats() };
    json!(PortStats {
        frames_in: stats.frames_in,
        bytes_in: stats.bytes_in,
        frames_out: stats.frames_out,
        bytes_out: stats.bytes_out,
        dropped: stats.drops.iter().map(|(_, count)| count).sum(),
        drops: stats.drops.iter().map(|&(why, count)| (why.name().into(), count.into())).collect(),
        unlearned: stats.unlearned,
        moves: stats.moves,
        ring_errors: served.nic().map_or(0, |server| server.status().ring_errors),
    })
}

pub(super) fn stats_table(rows: &Rows) -> String {
    let mebibytes = |bytes: u64| format!("{:.1}MiB", bytes as f64 / f64::from(1 << 20));
    let ports = rows.each().map(|(name, port): (_, PortStats)| {
        let reasons = port.drops.iter().filter(|(_, count)| **count != 0);
        let reasons = list(reasons.map(|(why, count)| format!("{why}={count}")));
        [
            name,
            port.frames_in.to_string(),
            mebibytes(port.bytes_in),
            port.frames_out.to_string(),
            mebibytes(port.bytes_out),
            port.dropped.to_string(),
            or_dash(Some(reasons).filter(|reasons| !reasons.is_empty())),
        ]
    });
    table(["PORT", "FRAMES IN", "IN", "FRAMES OUT", "OUT", "DROPPED", "REASONS"], ports)
}
