//! The model's parameters.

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

/// The time that a core spends on one frame.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Cost {
    /// Nanoseconds, whatever its length.
    pub per_frame: f64,
    /// Nanoseconds more for each byte.
    pub per_byte: f64,
}

impl Cost {
    /// In nanoseconds.
    pub const fn new(per_frame: f64, per_byte: f64) -> Self {
        Self { per_frame, per_byte }
    }

    pub(super) fn seconds(self, bytes: f64) -> f64 {
        (self.per_frame + self.per_byte * bytes) * 1e-9
    }
}

/// A card, a switch and the VMs. Start from [`reference`](Self::reference), and set what differs.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Hardware {
    /// The wire's Gbit/s, each way.
    pub line_rate: f64,
    /// The PCIe link's generation, 1 to 6.
    pub pcie_generation: u8,
    /// Its lanes.
    pub pcie_lanes: u8,
    /// The millions of frames a second that the card can take from the wire while it sends as many.
    pub packet_rate: f64,
    /// What a VM spends to forward a frame.
    pub guest: Cost,
    /// The cores that the switch has. A port is served by one at a time.
    pub cores: u16,
    /// What the switch spends on a frame from one VM to another.
    pub between_guests: Cost,
    /// The same from the uplink to a VM.
    pub from_wire: Cost,
    /// The same from a VM to the uplink.
    pub to_wire: Cost,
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
