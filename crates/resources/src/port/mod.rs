//! `[port.NAME]`: a switch's ports. A kind is one module here and one line in `KINDS`.

/// Declares a kind of port: its own keys, and after them those that every port has.
macro_rules! port_spec {
    (struct $spec:ident { $($own:tt)+ }) => {
        engine::topology::spec::spec! {
            struct $spec {
                /// The switch that the port is on
                switch: engine::topology::Name,
                $($own)+
                /// The VLAN of the port's untagged frames [default: none, the default network]
                vlan: Option<super::keys::Vlan>,
                /// The VLANs that the port carries with tags, such as 10,20,100-199; 0 adds the default network, untagged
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
                /// The most that the port may send: pps=100000,bps=100M,broadcast_pps=1000
                limit: super::keys::PortLimit = Default::default(),
                /// Only get copies of what these ports send and receive, or with * all ports
                mirror: Vec<engine::topology::Name> = Vec::new(),
                /// The daemon's cores that the port's queues may use [default: any]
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

mod host;
pub mod keys;
mod netdev;
mod report;
mod rules;
mod running;
mod tap;
pub mod vf;
pub mod vhost_user;
mod vxlan;
mod wiring;

use engine::topology::{Id, Problem, Resource, Topology};

pub use self::rules::conflicts;
use self::running::RunningPort;
pub(crate) use self::running::{AnyPort, decode, encode};
use self::wiring::Wiring;
use super::{Kind, ResourceSpec, SectionKinds};

const KINDS: [PortKind; 5] = [
    PortKind::of::<vhost_user::NicSpec>("vhost-user", "A guest's virtio-net NIC"),
    PortKind::of::<tap::TapSpec>("tap", "A TAP device, by which the host is on a switch"),
    PortKind::of::<netdev::NetdevSpec>("netdev", "An existing interface, as a switch's uplink"),
    PortKind::of::<vxlan::VxlanSpec>(
        "vxlan",
        "A tunnel to switches on other hosts, plain or encrypted",
    ),
    PortKind::of::<vf::VfSpec>("vf", "An SR-IOV VF, as a switch's uplink or wired to one guest"),
];

pub fn kinds() -> SectionKinds {
    SectionKinds::new(crate::section::PORT, KINDS.map(|port| port.kind))
}

/// The part of a port's spec that the rules over all ports need.
trait PortSpec: ResourceSpec {
    /// The port's place on its switch, unless it is on none.
    fn on_switch(&self) -> Option<Wiring<'_>>;

    /// The host's interface that the port has for itself.
    fn interface<'a>(&'a self, _: &'a Id) -> Option<&'a str> {
        None
    }

    /// The kind's own rules over the whole topology. They run at every change, in linear time.
    fn conflicts(_: &Topology) -> Vec<Problem>
    where
        Self: Sized,
    {
        Vec::new()
    }
}

struct PortKind {
    kind: Kind,
    /// A resource's spec, if the resource is of this kind.
    spec: fn(&Resource) -> Option<&dyn PortSpec>,
    conflicts: fn(&Topology) -> Vec<Problem>,
}

impl PortKind {
    const fn of<S: PortSpec>(name: &'static str, about: &'static str) -> Self {
        Self {
            kind: Kind::of::<S>(name, about),
            spec: |resource| Some(resource.spec::<S>()?),
            conflicts: S::conflicts,
        }
    }
}
