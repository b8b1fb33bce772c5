//! The tables of SR-IOV cards, switches, ports and tunnels in `status`.

use control_api::Status;
use control_api::status::{PortStatus, SriovStatus, SwitchStatus, TunnelStatus};
use control_api::text::printable;

use super::status::queues;
use super::{list_or_dash, or_dash, paragraphs, state, table};

pub(super) fn cards(status: &Status) -> String {
    let rows = status.each::<SriovStatus>().map(|(name, health, card)| {
        [
            name.to_owned(),
            state(health, "running", &[]),
            card.vfs_present.to_string(),
            card.vfs_passed_through.to_string(),
            card.vfs.iter().filter(|vf| vf.port.is_some()).count().to_string(),
        ]
    });
    table(["SRIOV", "STATE", "VFS", "PASSED THROUGH", "PORTS"], rows)
}

pub(super) fn switches(status: &Status) -> String {
    let rows = status.each::<SwitchStatus>().map(|(name, health, switch)| {
        let macs = format!("{} of {}", or_dash(switch.macs), switch.max_macs);
        let ageing = format!("{}s", switch.ageing_seconds);
        [name.to_owned(), state(health, "running", &[]), macs, ageing]
    });
    table(["SWITCH", "STATE", "MACS", "AGEING"], rows)
}

pub(super) fn ports(status: &Status) -> String {
    let rows = status.each::<PortStatus>().map(|(name, health, port)| {
        let tagged: Vec<_> = port.trunk.iter().map(ToString::to_string).collect();
        let tagged = (!tagged.is_empty()).then(|| format!("trunk {}", tagged.join(",")));
        let marks = [
            (port.locked, "locked"),
            (port.isolated, "isolated"),
            (!port.limit.is_empty(), "limited"),
            (!port.mirror.is_empty(), "mirror"),
        ];
        let (queues, place) = attached_by(port);
        [
            name.to_owned(),
            or_dash(health.kind.as_ref()),
            or_dash(port.switch.as_ref()),
            list_or_dash(port.vlan.map(|id| id.to_string()).into_iter().chain(tagged)),
            state(health, if port.up { "up" } else { "down" }, &marks),
            or_dash(queues),
            or_dash(place),
        ]
    });
    let ports = table(["PORT", "KIND", "SWITCH", "VLAN", "STATE", "QUEUES", "ATTACHED BY"], rows);
    paragraphs([ports, peers(status), notes(status)])
}

/// A port's queues, and its interface, socket or tunnel.
fn attached_by(port: &PortStatus) -> (Option<String>, Option<String>) {
    match (&port.interface, &port.attachment, &port.tunnel) {
        (Some(host), ..) => {
            let queues = host.driver.as_ref().map(|it| format!("{} {it}", host.interface_queues));
            (queues, Some(host.interface.clone()))
        }
        (_, Some(nic), _) => (Some(queues(nic)), Some(nic.socket.clone())),
        (.., Some(TunnelStatus { vni, cipher, .. })) => {
            (None, Some(format!("VNI {vni}, {}", cipher.as_deref().unwrap_or("not encrypted"))))
        }
        _ => (None, None),
    }
}

fn peers(status: &Status) -> String {
    let rows = status.each::<PortStatus>().flat_map(|(name, _, port)| {
        port.tunnel.iter().flat_map(|tunnel| &tunnel.peers).map(move |peer| {
            [
                name.to_owned(),
                peer.address.clone(),
                or_dash(peer.mtu),
                peer.macs.to_string(),
                peer.frames_in.to_string(),
                peer.frames_out.to_string(),
                or_dash(peer.spi_out.map(|spi| format!("{spi:#x}"))),
            ]
        })
    });
    table(["TUNNEL", "PEER", "MTU", "MACS", "FRAMES IN", "FRAMES OUT", "SPI OUT"], rows)
}

/// Why ports are down or slow. A port's error is printed with the warnings instead.
fn notes(status: &Status) -> String {
    let notes = status.each::<PortStatus>().flat_map(|(name, health, port)| {
        let why_down = port.why_down.as_ref().filter(|_| health.error.is_none());
        let why_not_xdp = port.interface.as_ref().and_then(|host| host.why_not_af_xdp.as_ref());
        [("is down", why_down), ("has no AF_XDP", why_not_xdp)].into_iter().filter_map(
            move |(what, why)| Some(printable(format!("port {name} {what}: {}", why?)) + "\n"),
        )
    });
    notes.collect()
}
