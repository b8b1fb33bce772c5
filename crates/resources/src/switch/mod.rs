//! `[switch.NAME]`: an Ethernet switch, and the RPC methods that look into one.

pub mod capture;
pub mod fdb;

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};
use vswitch::{Switch, SwitchConfig};

use super::{Context, Kind, ResourceSpec, Running, SectionKinds};
use crate::Method;
use control_api::Health;
use control_api::tables::{Rows, or_dash, table};
use engine::topology::Problem;
use engine::topology::spec::spec;
use engine::topology::value::Whole;

pub fn kinds() -> SectionKinds {
    let kinds = [Kind::only::<SwitchSpec>()];
    SectionKinds { status_table, ..SectionKinds::new(crate::section::SWITCH, kinds) }
}

pub(super) const METHODS: &[Method] = &[
    Method::Query("switch_fdb", fdb::list),
    Method::Query("switch_capture_start", capture::start),
    Method::Query("switch_capture_read", capture::read),
    Method::Query("switch_capture_stop", capture::stop),
];

/// A bound on learned addresses.
pub type MacCount = Whole<0, { 1 << 20 }>;

spec! {
    struct SwitchSpec {
        /// The most addresses that it learns [default: 32768]
        max_macs: MacCount = Whole(32_768),
        /// How long a silent address is remembered [default: 5m]
        ageing: Duration = Duration::from_secs(300),
    }
}

impl SwitchSpec {
    fn config(&self) -> SwitchConfig {
        SwitchConfig::new().max_macs(self.max_macs.0).ageing(self.ageing)
    }
}

pub struct OpenSwitch(pub Switch);

impl Running for OpenSwitch {}

impl ResourceSpec for SwitchSpec {
    fn check(&self) -> Result<(), Problem> {
        if self.ageing >= Duration::from_secs(1) {
            return Ok(());
        }
        let remedy = "give at least 1s; to learn nothing, set max_macs to 0";
        Err(Problem::new("the time is too short", remedy).under("ageing"))
    }

    fn can_overlap(&self) -> bool {
        true
    }

    fn start(&self, _: &Context) -> Result<Box<dyn Running>, Problem> {
        Ok(Box::new(OpenSwitch(Switch::new(self.config()).map_err(Problem::from_error)?)))
    }

    fn live_keys(&self) -> &'static [&'static str] {
        &["max_macs", "ageing"]
    }

    fn update(&self, cx: &Context) -> Result<(), Problem> {
        let updated = cx.own::<OpenSwitch>().map_or(Ok(()), |open| open.0.configure(self.config()));
        updated.map_err(Problem::from_error)
    }

    fn status(&self, cx: &Context) -> Json {
        json!(SwitchStatus {
            macs: cx.own::<OpenSwitch>().map(|open| open.0.learned(Instant::now())),
            max_macs: self.max_macs.0,
            ageing_seconds: self.ageing.as_secs(),
        })
    }
}

#[derive(Deserialize, Serialize)]
struct SwitchStatus {
    /// Those that it has learned and still remembers.
    macs: Option<usize>,
    max_macs: u32,
    ageing_seconds: u64,
}

fn status_table(rows: &Rows) -> String {
    let switches = rows.with_health().map(|(name, health, switch): (_, Health, SwitchStatus)| {
        let macs = format!("{} of {}", or_dash(switch.macs), switch.max_macs);
        [name, health.describe("running", &[]), macs, format!("{}s", switch.ageing_seconds)]
    });
    table(["SWITCH", "STATE", "MACS", "AGEING"], switches)
}
