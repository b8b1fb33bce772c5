//! How a port of any kind is joined to its switch.

use crate::section;
use vswitch::{ConfigError, Port, PortConfig};

use super::Served;
use super::keys::{Link, Mtu, PortLimit, Vlan, Vlans};
use crate::switch::MacCount;
use crate::{Context, Use};
use engine::topology::{Name, Problem};

/// The keys that every port has. All but `switch` can change while it runs.
pub(super) struct Wiring<'a> {
    pub(super) switch: &'a Name,
    pub(super) vlan: Option<Vlan>,
    pub(super) trunk: &'a [Vlans],
    pub(super) macs: &'a [super::keys::MacKey],
    pub(super) locked: bool,
    pub(super) isolated: bool,
    pub(super) link: Link,
    pub(super) mtu: Option<Mtu>,
    pub(super) max_macs: Option<MacCount>,
    pub(super) limit: &'a PortLimit,
    pub(super) mirror: &'a [Name],
}

impl Wiring<'_> {
    pub(super) const LIVE_KEYS: &'static [&'static str] = &[
        "vlan", "trunk", "macs", "locked", "isolated", "link", "mtu", "max_macs", "limit", "mirror",
    ];

    pub(super) fn config(&self) -> PortConfig {
        // Ranges may overlap, so this and not their sum bounds the work.
        let trunk = (0..4096).filter(|id| self.trunk.iter().any(|vlans| vlans.0.contains(id)));
        let mut config = (self.limit.apply(PortConfig::new()))
            .trunk(trunk)
            .macs(self.macs.iter().map(|mac| mac.0))
            .locked(self.locked)
            .isolated(self.isolated)
            .up(self.link == Link::Up)
            .mirror(self.mirror.iter().map(Name::as_str));
        config = self.vlan.iter().fold(config, |config, vlan| config.vlan(vlan.0));
        config = self.mtu.iter().fold(config, |config, mtu| config.mtu(mtu.0));
        self.max_macs.iter().fold(config, |config, count| config.max_macs(count.0))
    }

    pub(super) fn check(&self) -> Result<(), Problem> {
        let is_ordinary = self.vlan.is_some() || !self.trunk.is_empty() || !self.macs.is_empty();
        if is_ordinary && !self.mirror.is_empty() {
            let cause = "a mirror gets every VLAN and has no address";
            return Err(Problem::new(cause, "remove vlan, trunk and macs").under("mirror"));
        }
        self.config().check().map_err(problem)
    }

    pub(super) fn uses(&self) -> Vec<Use> {
        vec![Use::shared("switch", section::SWITCH.id(self.switch))]
    }

    pub(super) fn join(&self, cx: &Context) -> Result<Port, Problem> {
        let switch = &cx.base::<crate::switch::OpenSwitch>(&section::SWITCH.id(self.switch))?.0;
        switch.add_port(cx.id.name.as_str(), self.config()).map_err(problem)
    }

    pub(super) fn update(&self, cx: &Context) -> Result<(), Problem> {
        cx.own::<Served>()
            .map_or(Ok(()), |own| own.port().configure(self.config()))
            .map_err(problem)
    }
}

pub(super) fn problem(error: ConfigError) -> Problem {
    let (key, remedy) = match error {
        ConfigError::TwoUntagged(_) => ("trunk", "take the 0 out, or remove vlan"),
        ConfigError::LockedToNothing => ("locked", "list the addresses in macs"),
        ConfigError::NotAStation(_) => ("macs", "give one whose first byte is even, such as 02"),
        ConfigError::MacTaken { .. } => ("macs", "take it from that port first"),
        ConfigError::TooManyStatic => ("macs", "leave the rest to be learned"),
        _ => return Problem::from_error(error),
    };
    Problem::new(error, remedy).under(key)
}
