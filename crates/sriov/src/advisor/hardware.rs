//! The model's parameters.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use super::Chain;

/// A parameter that no hardware has.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{what} is {value}; give {least} to {most}")]
pub struct OutOfRange {
    what: &'static str,
    value: f64,
    least: f64,
    most: f64,
}

/// The time that a core spends on one frame. It displays as in `60+0.100`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cost {
    pub(super) per_frame: f64,
    pub(super) per_byte: f64,
}

impl Display for Cost {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:.0}+{:.3}", self.per_frame, self.per_byte)
    }
}

impl Cost {
    /// A cost of so many nanoseconds for each frame, and so many more for each byte.
    pub const fn new(per_frame: f64, per_byte: f64) -> Self {
        Self { per_frame, per_byte }
    }

    pub(super) fn seconds(self, bytes: f64) -> f64 {
        (self.per_frame + self.per_byte * bytes) * 1e-9
    }
}

/// A card, a switch and the VMs. Start from [`reference`](Self::reference), and set what differs.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Hardware {
    pub(super) line_rate: f64,
    pub(super) pcie_generation: u8,
    pub(super) pcie_lanes: u8,
    pub(super) packet_rate: f64,
    pub(super) cores: u16,
    pub(super) guest: Cost,
    pub(super) between_guests: Cost,
    pub(super) from_wire: Cost,
    pub(super) to_wire: Cost,
    /// The part of the PCIe link that flow control, read requests and the card's stalls leave.
    pub(super) pcie_efficiency: f64,
    /// The bytes of descriptors and doorbells that cross with each frame.
    pub(super) pcie_overhead: f64,
    /// How many frames to and from the wire cost the card as much as one from a VF to another.
    pub(super) loopback: f64,
}

impl Hardware {
    /// The host of Intel's technical brief "SR-IOV for NFV Solutions: Practical Considerations and
    /// Thoughts" (2017): an XL710 at 40 Gbit/s on PCIe 3 x8, a Xeon E5-2699 v4, testpmd in each VM,
    /// and Open vSwitch 2.6 on DPDK with a core for each port. The rest is fitted to its tables.
    pub fn reference() -> Self {
        Self {
            line_rate: 40.0,
            pcie_generation: 3,
            pcie_lanes: 8,
            cores: 9,
            packet_rate: 32.1,
            loopback: 2.07,
            pcie_efficiency: 0.818,
            pcie_overhead: 80.0,
            guest: Cost::new(38.3, 0.160),
            between_guests: Cost::new(183.0, 0.151),
            from_wire: Cost::new(77.3, 0.0478),
            to_wire: Cost::new(133.0, 0.0931),
        }
    }

    /// The wire's Gbit/s, each way.
    pub fn line_rate(self, line_rate: f64) -> Self {
        Self { line_rate, ..self }
    }

    /// The PCIe link's generation, 1 to 6, and its lanes.
    pub fn pcie(self, generation: u8, lanes: u8) -> Self {
        Self { pcie_generation: generation, pcie_lanes: lanes, ..self }
    }

    /// The millions of frames a second that the card can take from the wire while it sends as many.
    pub fn packet_rate(self, packet_rate: f64) -> Self {
        Self { packet_rate, ..self }
    }

    /// The cores that the switch has. A port is served by one at a time.
    pub fn cores(self, cores: u16) -> Self {
        Self { cores, ..self }
    }

    /// The time that a VM spends to forward a frame.
    pub fn guest(self, guest: Cost) -> Self {
        Self { guest, ..self }
    }

    /// The time that the switch spends on a frame from one VM to another.
    pub fn switch(self, between_guests: Cost) -> Self {
        Self { between_guests, ..self }
    }

    /// The time that the switch spends on a frame to or from its uplink.
    pub fn uplink(self, cost: Cost) -> Self {
        Self { from_wire: cost, to_wire: cost, ..self }
    }

    /// Each parameter as text for people, by the name of the method that sets it.
    #[doc(hidden)]
    pub fn parameters(&self) -> BTreeMap<&'static str, String> {
        let mut uplink = vec![self.from_wire.to_string(), self.to_wire.to_string()];
        uplink.dedup();
        BTreeMap::from([
            ("line_rate", self.line_rate.to_string()),
            ("pcie", format!("{}x{}", self.pcie_generation, self.pcie_lanes)),
            ("packet_rate", self.packet_rate.to_string()),
            ("cores", self.cores.to_string()),
            ("guest", self.guest.to_string()),
            ("switch", self.between_guests.to_string()),
            ("uplink", uplink.join(" in, ")),
        ])
    }

    pub(super) fn check(&self, chains: &[Chain]) -> Result<(), OutOfRange> {
        let within = |what, value: f64, least, most| match (least..=most).contains(&value) {
            true => Ok(()),
            false => Err(OutOfRange { what, value, least, most }),
        };
        within("the line rate in Gbit/s", self.line_rate, 0.01, 10_000.0)?;
        within("the PCIe generation", self.pcie_generation.into(), 1.0, 6.0)?;
        within("the number of PCIe lanes", self.pcie_lanes.into(), 1.0, 32.0)?;
        within("the packet rate in Mpps", self.packet_rate, 0.001, 100_000.0)?;
        within("the number of cores", self.cores.into(), 1.0, 4096.0)?;
        for cost in [self.guest, self.between_guests, self.from_wire, self.to_wire] {
            within("a frame's cost in ns", cost.per_frame, 0.0, 1e9)?;
            within("a byte's cost in ns", cost.per_byte, 0.0, 1e6)?;
        }
        within("the number of chains", chains.len() as f64, 1.0, 256.0)?;
        chains.iter().try_for_each(|chain| {
            within("a chain's number of VMs", chain.vms.into(), 1.0, 64.0)?;
            within("a frame's size in bytes", chain.frame.into(), 64.0, 9018.0)?;
            within("a load in frames a second", chain.load.unwrap_or(1.0), 1.0, 1e11)
        })
    }
}
