//! `[switch.NAME]`: an Ethernet switch, and the RPC methods that look into one.

pub mod capture;
pub mod fdb;
mod recordings;

use std::time::{Duration, Instant};

use bdev::WriteClaim;
use control_api::methods::switch as api;
use control_api::status::{Details, SwitchStatus};
use vswitch::{Saved, Switch, SwitchConfig};

use super::{Context, HandoverState, Kind, ResourceSpec, Running, SectionKinds};
use crate::Methods;
use crate::port::{decode, encode};
use engine::topology::Problem;
use engine::topology::spec::spec;
use engine::topology::value::Whole;

pub fn kinds() -> SectionKinds {
    let kinds = [Kind::only::<SwitchSpec>()];
    SectionKinds::new(crate::section::SWITCH, kinds)
}

pub(crate) fn register(methods: &mut impl Methods) {
    methods.query(api::FDB, fdb::list);
    methods.query(api::CAPTURE_START, capture::start);
    methods.query(api::CAPTURE_READ, capture::read);
    methods.query(api::CAPTURE_STOP, capture::stop);
}

/// A bound on learned addresses.
pub type MacCount = Whole<0, { 1 << 20 }>;

spec! {
    struct SwitchSpec {
        /// The most addresses that the switch learns [default: 32768]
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

impl Running for OpenSwitch {
    fn save_final(&self) -> Result<HandoverState, Problem> {
        encode(Ok(Saved { state: self.0.save_macs(Instant::now()), fds: Vec::new() }))
    }

    fn restore_final(&self, state: HandoverState) -> Result<Option<WriteClaim>, Problem> {
        self.0.restore_macs(&decode(&state)?.state, Instant::now());
        Ok(None)
    }
}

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

    fn status(&self, cx: &Context) -> Details {
        SwitchStatus {
            macs: cx.own::<OpenSwitch>().map(|open| open.0.learned(Instant::now())),
            max_macs: self.max_macs.0,
            ageing_seconds: self.ageing.as_secs(),
        }
        .into()
    }
}
