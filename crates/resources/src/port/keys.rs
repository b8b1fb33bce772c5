//! The types of the keys that only ports have.

use std::num::NonZeroU64;
use std::ops::RangeInclusive;

use serde_json::Value as Json;
use vswitch::host::Interface;
use vswitch::{MAX_MTU, MAX_QUEUES, MacAddr, PortConfig};

use crate::limit::Count;
use engine::topology::size::Size;
use engine::topology::spec::{Folder, Spec, nested, nested_table, spec};
use engine::topology::value::{Value, Whole, parsed, verbatim, words};
use engine::topology::{Problem, schema};

const MAX_VLAN: u16 = 4094;

pub type Vlan = Whole<1, { MAX_VLAN as u32 }, u16>;
pub type Mtu = Whole<68, { MAX_MTU as u32 }, u16>;
pub type QueueCount = Whole<1, { MAX_QUEUES as u32 }, u16>;

words! {
    enum Link { Up = "up", Down = "down" }
}

/// One VLAN of a trunk, or a run of them.
#[derive(Clone, Debug, PartialEq)]
pub struct Vlans(pub RangeInclusive<u16>);

impl Value for Vlans {
    const PLACEHOLDER: &'static str = "VLAN";
    const EXPECTED: &'static str = "a VLAN from 0 to 4094, or a range such as \"100-199\"";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        parsed(json, |text| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
            (first <= last && last <= MAX_VLAN).then_some(Self(first..=last))
        })
    }

    fn write(&self) -> Json {
        match (*self.0.start(), *self.0.end()) {
            (first, last) if first == last => first.into(),
            (first, last) => format!("{first}-{last}").into(),
        }
    }

    fn schema() -> Json {
        schema::ranges(MAX_VLAN.into())
    }
}

/// A MAC address as the value of a key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MacKey(pub MacAddr);

impl Value for MacKey {
    const PLACEHOLDER: &'static str = "MAC";
    const EXPECTED: &'static str = "a MAC address such as \"02:00:00:00:00:01\"";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        parsed(json, |text| text.parse().ok().map(Self))
    }

    fn write(&self) -> Json {
        self.0.to_string().into()
    }

    fn schema() -> Json {
        schema::text(r"^\s*[0-9A-Fa-f]{2}([:-][0-9A-Fa-f]{2}){5}\s*$")
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct InterfaceName(pub String);

impl Value for InterfaceName {
    const PLACEHOLDER: &'static str = "NAME";
    const EXPECTED: &'static str = "the name of a network interface";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        let text = verbatim::<Self>(json)?;
        Interface::check_name(text).map(|()| Self(text.into())).map_err(Problem::from_error)
    }

    fn write(&self) -> Json {
        self.0.as_str().into()
    }

    fn schema() -> Json {
        schema::text(r"^[^/:\s]{1,15}$")
    }
}

spec! {
    #[derive(Default)]
    struct Rates {
        /// Frames a second
        pps: Option<Count>,
        /// Bytes a second, such as 100M
        bps: Option<Size>,
        /// Flooded frames a second
        broadcast_pps: Option<Count>,
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PortLimit(Rates);

impl PortLimit {
    /// A rate of 0 is no limit, as it is for disks.
    pub(super) fn apply(&self, config: PortConfig) -> PortConfig {
        let rate = |count: Option<Count>| count.and_then(|count| NonZeroU64::new(count.0));
        let Rates { pps, bps, broadcast_pps } = self.0;
        let bytes = bps.and_then(|size| NonZeroU64::new(size.0));
        config.frame_rate(rate(pps)).byte_rate(bytes).flood_rate(rate(broadcast_pps))
    }
}

impl Value for PortLimit {
    const PLACEHOLDER: &'static str = "KEY=VALUE,...";
    const EXPECTED: &'static str = "a table such as { bps = \"100M\", broadcast_pps = 1000 }";

    fn read(json: &Json, folder: Folder) -> Result<Self, Problem> {
        nested(&nested_table::<Self>(json)?, &[], folder).map(Self)
    }

    fn write(&self) -> Json {
        self.0.write().into()
    }

    fn schema() -> Json {
        schema::nested(Rates::keys(), &[])
    }
}
