//! `[port.NAME]`: a switch's ports. A kind is one module here and one line in [`kinds`].

/// Declares a kind of port: its own keys, and after them those that every port has.
macro_rules! port_spec {
    (struct $spec:ident { $($own:tt)+ }) => {
        engine::topology::spec::spec! {
            struct $spec {
                /// The switch that it is on
                switch: engine::topology::Name,
                $($own)+
                /// The VLAN of its untagged frames [default: none, the default network]
                vlan: Option<super::keys::Vlan>,
                /// The VLANs that it carries with tags, such as 10,20,100-199; 0 adds the default network, untagged
                trunk: Vec<super::keys::Vlans> = Vec::new(),
                /// Addresses that are always at this port. vmm-args gives a guest the first
                macs: Vec<$crate::port::keys::MacKey> = Vec::new(),
                /// Drop frames whose source is not in macs
                locked: bool = false,
                /// Exchange no frames with other isolated ports
                isolated: bool = false,
                /// "up", or "down" to pass no frames [default: up]
                link: super::keys::Link = super::keys::Link::Up,
                /// The largest payload of a frame, which a guest or TAP device is then told [default: 9000]
                mtu: Option<super::keys::Mtu>,
                /// The most addresses learned at this port [default: 16384]
                max_macs: Option<$crate::switch::MacCount>,
                /// The most that it may send: pps=100000,bps=100M,broadcast_pps=1000
                limit: super::keys::PortLimit = Default::default(),
                /// Only get copies of what these ports send and receive, or with * all ports
                mirror: Vec<engine::topology::Name> = Vec::new(),
                /// Those of the daemon's cores that its queues may use [default: any]
                cores: Option<engine::topology::settings::Cpus>,
            }
        }

        impl $spec {
            pub(super) fn wiring(&self) -> super::Wiring<'_> {
                let Self { switch, vlan, trunk, macs, locked, isolated, link, mtu, max_macs, limit, mirror, .. } = self;
                super::Wiring {
                    switch, vlan: *vlan, trunk, macs, locked: *locked, isolated: *isolated, link: *link,
                    mtu: *mtu, max_macs: *max_macs, limit, mirror,
                }
            }
        }
    };
}

pub mod keys;
mod netdev;
mod report;
mod rules;
mod tap;
pub mod vf;
pub mod vhost_user;
mod vxlan;
mod wiring;

use control_api::stats::Counters;
use virtio_devices::{HostPort, NicServer};
use vswitch::Port;

pub use self::rules::conflicts;
use self::wiring::Wiring;
use super::{HandoverState, Kind, Running, SectionKinds};
use engine::topology::Problem;

pub fn kinds() -> SectionKinds {
    let kinds = [
        Kind::of::<vhost_user::NicSpec>("vhost-user", "A guest's virtio-net NIC"),
        Kind::of::<tap::TapSpec>("tap", "A TAP device, by which the host is on a switch"),
        Kind::of::<netdev::NetdevSpec>("netdev", "An existing interface, as a switch's uplink"),
        Kind::of::<vxlan::VxlanSpec>(
            "vxlan",
            "A tunnel to switches on other hosts, plain or encrypted",
        ),
        Kind::of::<vf::VfSpec>("vf", "An SR-IOV VF, as a switch's uplink or wired to one guest"),
    ];
    SectionKinds::new(crate::section::PORT, kinds)
}

/// A port that runs.
pub enum Served {
    Nic(NicServer),
    Host(HostPort),
    Tunnel(vxlan::OpenTunnel),
    Vf(vf::VfPort),
}

impl Served {
    pub fn port(&self) -> &Port {
        match self {
            Self::Nic(server) => server.port(),
            Self::Host(server) => server.port(),
            Self::Tunnel(open) => open.tunnel.port(),
            Self::Vf(vf) => vf.port(),
        }
    }

    /// The guest's NIC that it serves.
    pub fn nic(&self) -> Option<&NicServer> {
        match self {
            Self::Nic(server) => Some(server),
            Self::Vf(vf) => vf.nic.as_ref(),
            _ => None,
        }
    }

    /// The host's interface that it serves.
    pub fn host(&self) -> Option<&HostPort> {
        match self {
            Self::Host(server) => Some(server),
            Self::Vf(vf) => Some(&vf.host),
            _ => None,
        }
    }
}

impl Running for Served {
    fn is_connected(&self) -> bool {
        self.nic().is_some_and(|server| server.status().connected)
    }

    fn set_cpus(&self, cpus: &[usize]) {
        match self {
            Self::Nic(server) => server.set_cpus(cpus),
            Self::Host(server) => server.set_cpus(cpus),
            Self::Tunnel(open) => open.set_cpus(cpus),
            Self::Vf(vf) => {
                vf.host.set_cpus(cpus);
                vf.nic.iter().for_each(|server| server.set_cpus(cpus));
            }
        }
    }

    /// A TAP device would vanish with its last descriptor, and its addresses with it.
    fn save(&self) -> Result<HandoverState, Problem> {
        let interface = if let Self::Host(server) = self { server.interface() } else { None };
        HandoverState::of(interface.iter().flat_map(|interface| interface.tap_queues()))
    }

    fn warnings(&self) -> Vec<String> {
        match self {
            Self::Vf(vf) => vf.warnings(),
            Self::Tunnel(open) => open.tunnel.status().warnings,
            _ => Vec::new(),
        }
    }

    fn stats(&self) -> Option<Counters> {
        Some(report::stats(self))
    }
}
