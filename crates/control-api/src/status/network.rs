//! Switches, ports and SR-IOV cards in `status`.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use super::Attachment;
use crate::{Custom, Table, measured};

measured! {
    /// An Ethernet switch.
    #[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
    pub struct SwitchStatus {
        /// MAC addresses that the switch has learned and still remembers.
        pub macs: Option<usize> => gauge("switch_macs"),
        /// The most addresses that the switch learns.
        pub max_macs: u32,
        /// How long the switch remembers a silent address.
        pub ageing_seconds: u64,
    }
}

measured! {
    /// A port of any kind. Its kind fills in those of the last five fields that apply.
    #[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
    pub struct PortStatus {
        /// The port's switch. A VF that is wired to one guest has none.
        pub switch: Option<String>,
        /// Whether frames can pass through the port.
        pub up: bool => gauge("port_up"),
        /// Why no frames can pass.
        pub why_down: Option<String>,
        /// The VLAN of the port's untagged frames.
        pub vlan: Option<u16>,
        /// The VLANs that the port carries with tags.
        pub trunk: Vec<VlanRange>,
        /// Whether the port drops frames from addresses that are not its own.
        pub locked: bool,
        /// Whether the port is kept apart from other isolated ports.
        pub isolated: bool,
        /// The `limit` key, as the topology spells it.
        pub limit: Table,
        /// The ports whose frames this one gets copies of.
        pub mirror: Vec<String>,
        /// The host's interface that the port uses.
        #[serde(flatten)]
        pub interface: Option<InterfaceStatus>,
        /// The socket and VMM of a guest's NIC.
        #[serde(flatten)]
        pub attachment: Option<Attachment> => nested(),
        /// The tunnel that the port is.
        #[serde(flatten)]
        pub tunnel: Option<TunnelStatus>,
        /// The SR-IOV VF that the port uses.
        #[serde(flatten)]
        pub vf: Option<VfAddress>,
        /// The members of any other kind of port.
        #[serde(flatten)]
        pub custom: Custom => nested(),
    }
}

/// An item of the `trunk` key.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(untagged)]
pub enum VlanRange {
    /// One VLAN.
    One(u16),
    /// The first and last of several VLANs, as in `100-199`.
    Several(String),
}

impl Display for VlanRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(id) => id.fmt(f),
            Self::Several(range) => range.fmt(f),
        }
    }
}

/// A port's interface on the host.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct InterfaceStatus {
    /// The interface's name.
    pub interface: String,
    /// How the port reaches the interface: `tap`, `af_packet` or `af_xdp`.
    pub driver: Option<String>,
    /// The interface's queues that the port serves.
    pub interface_queues: usize,
    /// Why the port has fallen back on `af_packet`.
    pub why_not_af_xdp: Option<String>,
}

/// Which VF a port uses.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct VfAddress {
    /// The interface of the physical function.
    pub pf: String,
    /// The VF's number on that function.
    pub vf: usize,
}

/// A VXLAN tunnel.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct TunnelStatus {
    /// The VXLAN network identifier.
    pub vni: u32,
    /// The IP address that the tunnel sends from.
    pub local: String,
    /// VXLAN's UDP port.
    pub udp_port: u16,
    /// ESP's cipher, if the tunnel is encrypted.
    pub cipher: Option<String>,
    /// Whether ESP uses extended sequence numbers.
    pub esn: Option<bool>,
    /// What carries ESP: `udp` or `ip`.
    pub esp_over: Option<String>,
    /// The hosts at the tunnel's other ends.
    pub peers: Vec<PeerStatus>,
}

/// A host at another end of a tunnel.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct PeerStatus {
    /// The peer's IP address.
    pub address: String,
    /// The largest MTU that a guest may have, while there is a route to the peer.
    pub mtu: Option<usize>,
    /// The addresses that were learned behind the peer.
    pub macs: usize,
    /// Frames from the peer.
    pub frames_in: u64,
    /// Frames to the peer.
    pub frames_out: u64,
    /// The SPI of the key that packets to the peer are sent under.
    pub spi_out: Option<u32>,
    /// The SPIs of the keys that the peer may send under.
    pub spis_in: Vec<u32>,
    /// The packets that can still be sent under the key.
    pub packets_left: Option<u64>,
    /// Whether the key's use is also recorded beside the key file.
    pub has_second_record: Option<bool>,
}

measured! {
    /// An SR-IOV physical function.
    #[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
    pub struct SriovStatus {
        /// VFs that the card has now.
        pub vfs_present: usize => gauge("sriov_vfs"),
        /// VFs of the card that a VMM has open.
        pub vfs_passed_through: usize => gauge("sriov_vfs_passed_through"),
        /// The VFs that the card should have.
        pub vfs: Vec<VfStatus>,
    }
}

/// An SR-IOV virtual function.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct VfStatus {
    /// The VF's PCI address.
    pub address: Option<String>,
    /// The VF's `driver` key.
    pub driver: Option<String>,
    /// The port that uses the VF.
    pub port: Option<String>,
    /// Whether a VMM has the VF open.
    pub passed_through: bool,
}
