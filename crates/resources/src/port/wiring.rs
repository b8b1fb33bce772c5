//! How a port of any kind is joined to its switch.

use crate::section;
use vswitch::{ConfigError, Port, PortConfig};

use super::AnyPort;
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
        let mut config = (self.limit.apply(PortConfig::new()))
            .trunk(self.trunk_ids())
            .macs(self.macs.iter().map(|mac| mac.0))
            .locked(self.locked)
            .isolated(self.isolated)
            .up(self.link == Link::Up)
            .mirror(self.mirror.iter().map(Name::as_str));
        config = self.vlan.iter().fold(config, |config, vlan| config.vlan(vlan.0));
        config = self.mtu.iter().fold(config, |config, mtu| config.mtu(mtu.0));
        self.max_macs.iter().fold(config, |config, count| config.max_macs(count.0))
    }

    /// The VLANs that the port is in, with 0 for the default network.
    pub(super) fn vlans(&self) -> impl Iterator<Item = u16> {
        let default = self.trunk.is_empty().then_some(0);
        self.vlan.map(|vlan| vlan.0).or(default).into_iter().chain(self.trunk_ids())
    }

    /// The trunk's VLANs in order, each once however the ranges overlap.
    fn trunk_ids(&self) -> impl Iterator<Item = u16> {
        let mut ranges: Vec<_> = self.trunk.iter().map(|it| (*it.0.start(), *it.0.end())).collect();
        ranges.sort_unstable();
        let mut next = 0;
        ranges.into_iter().flat_map(move |(first, last)| {
            let new = first.max(next)..=last;
            next = next.max(last + 1);
            new
        })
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
        AnyPort::own(cx).map_or(Ok(()), |own| own.port().configure(self.config())).map_err(problem)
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
