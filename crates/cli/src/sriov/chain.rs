//! The value of `--chain`.

use engine::topology::Problem;
use engine::topology::spec::{Folder, nested, nested_table, spec};
use engine::topology::value::{Value, Whole, parsed};
use serde_json::Value as Json;
use sriov::advisor::Chain;

spec! {
    struct ChainKeys {
        /// The VMs in the chain
        vms: Whole<1, 64, u16> = Whole(1),
        /// The frames' bytes, with their checksum
        frame: Whole<64, 9018, u16>,
        /// The load that is offered to the chain
        load: Option<Load>,
        /// How many such chains there are
        count: Whole<1, 256, u16> = Whole(1),
    }
}

/// Bits or frames a second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Load {
    Bits(f64),
    Frames(f64),
}

impl Value for Load {
    const PLACEHOLDER: &'static str = "RATE";
    const EXPECTED: &'static str = "a rate with its unit, such as 500Mbps, 5Gbps, 100kpps or 2Mpps";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        parsed(json, |text| {
            let text = text.to_ascii_lowercase().replace("bit/s", "bps");
            let (number, unit) = text.split_at(text.find(char::is_alphabetic)?);
            let (prefix, unit) = unit.split_at_checked(unit.len().checked_sub(3)?)?;
            let (_, scale) = [("", 1.0), ("k", 1e3), ("m", 1e6), ("g", 1e9)]
                .into_iter()
                .find(|&(known, _)| known == prefix)?;
            let rate = number.trim().parse::<f64>().ok().filter(|&rate| rate > 0.0)? * scale;
            match unit {
                "bps" => Some(Self::Bits(rate)),
                "pps" => Some(Self::Frames(rate)),
                _ => None,
            }
        })
    }

    fn write(&self) -> Json {
        match *self {
            Self::Bits(rate) => format!("{}Gbps", rate / 1e9).into(),
            Self::Frames(rate) => format!("{}Mpps", rate / 1e6).into(),
        }
    }
}

impl ChainKeys {
    pub(super) fn copies(&self) -> usize {
        self.count.0.into()
    }

    pub(super) fn chain(&self) -> Chain {
        let chain = Chain::new(self.vms.0, self.frame.0);
        match self.load {
            Some(Load::Bits(rate)) => chain.load(rate / 8.0 / f64::from(self.frame.0)),
            Some(Load::Frames(rate)) => chain.load(rate),
            None => chain,
        }
    }
}

pub(super) fn parse(text: &str) -> Result<ChainKeys, String> {
    let table = nested_table::<Load>(&text.into());
    let table = table.map_err(|_| "give keys and values, such as vms=3,frame=512,load=5Gbps")?;
    nested(&table, &[], None).map_err(|problem| problem.to_string())
}
