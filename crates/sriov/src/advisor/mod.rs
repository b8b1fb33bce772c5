//! Predicts what chains of VMs can forward on VFs, on a software switch, and on a mix of the two.
//!
//! Each frame that enters a [`Chain`] takes some time of each [`Part`] of the [`Hardware`] that it
//! passes. All chains speed up together, each toward the load offered to it, and a chain stops
//! when a part that it needs has no time left. That part is its bottleneck.

mod hardware;
mod model;
#[cfg(test)]
mod published;

use std::fmt::{self, Display};

pub use self::hardware::{Cost, Hardware, OutOfRange};

/// Predictions closer than this are a tie.
const TIE: f64 = 0.03;

/// Frames that come from the wire, pass through some VMs in turn, and go back to the wire.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Chain {
    vms: u16,
    frame: u16,
    load: Option<f64>,
}

impl Chain {
    /// A chain through `vms` VMs, in frames of `frame` bytes with the checksum, as fast as the wire
    /// goes.
    pub fn new(vms: u16, frame: u16) -> Self {
        Self { vms, frame, load: None }
    }

    /// Offers the chain only so many frames a second.
    pub fn load(self, frames_per_second: f64) -> Self {
        Self { load: Some(frames_per_second), ..self }
    }
}

/// How VMs are attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// Each VM has a VF passed through, and the card carries frames from one to the next.
    Vf,
    /// Each VM has a virtio NIC on a switch, whose uplink is a VF.
    Switch,
    /// A chain's first and last VMs have VFs for the wire, and a switch carries the hops between.
    Mixed,
}

/// A part of the host that can be the bottleneck.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Part {
    /// The wire.
    Wire,
    /// The card's PCIe link.
    Pcie,
    /// The card's packet rate.
    Card,
    /// The core on which a VM forwards.
    Guest,
    /// The switch's core that takes frames from the uplink.
    Uplink,
    /// The switch's core that takes frames from one VM.
    Port,
    /// All of the switch's cores together.
    Cores,
}

impl Display for Part {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Wire => "the line rate",
            Self::Pcie => "the PCIe link",
            Self::Card => "the NIC's packet rate",
            Self::Guest => "a VM's own core",
            Self::Uplink => "the uplink's core",
            Self::Port => "one port's core",
            Self::Cores => "the switch's cores",
        })
    }
}

/// The predicted throughput of one chain.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Flow {
    /// The frames a second that pass from one end to the other.
    pub frames_per_second: f64,
    /// The bits a second of those frames, with no overhead of the wire.
    pub bits_per_second: f64,
    /// The part that limits the chain, unless it carries all that it is offered.
    pub bottleneck: Option<Part>,
}

/// The predicted throughput of one layout.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Prediction {
    /// The layout.
    pub layout: Layout,
    /// A prediction for each chain.
    pub flows: Vec<Flow>,
    /// How many cores' worth of time the switch would spend.
    pub switch_cores: f64,
    /// The mean over the chains of the part of its load that each carries, up to 1.
    pub carried: f64,
}

/// The predictions, and what follows from them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Advice {
    /// A prediction for each layout.
    pub predictions: Vec<Prediction>,
    /// The best layout: the switch if it carries the whole load, since its guests can migrate.
    /// Otherwise the layout that carries the most, with VFs, which cost the host no core, winning a
    /// tie.
    pub best: Layout,
}

impl Hardware {
    /// Predicts each layout, and picks one.
    pub fn advise(&self, chains: &[Chain]) -> Result<Advice, OutOfRange> {
        self.check(chains)?;
        let all = [Layout::Vf, Layout::Switch, Layout::Mixed].map(|it| self.predict(it, chains));
        let [_, switch, _] = &all;
        let is_met = chains.iter().all(|chain| chain.load.is_some())
            && switch.flows.iter().all(|flow| flow.bottleneck.is_none());
        let most = all.iter().map(|it| it.carried).fold(0.0, f64::max);
        let best = all.iter().find(|it| !is_met && it.carried >= most * (1.0 - TIE));
        Ok(Advice { best: best.unwrap_or(switch).layout, predictions: all.into() })
    }
}
