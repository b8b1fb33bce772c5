//! The keys of one VF.

use serde_json::{Value as Json, json};
use sriov::{Driver, LinkState, MAX_VFS, VfConfig};
use vswitch::MacAddr;

use super::VfClaim;
use crate::port::keys::Vlan;
use control_api::text::quoted;
use engine::topology::access::Group;
use engine::topology::spec::{Folder, Spec, nested, nested_table, spec};
use engine::topology::value::{Value, Whole, parsed, words, wrong_type};
use engine::topology::{Problem, schema};

type Rate = Whole<0, 10_000_000>;

words! {
    enum Protocol { Customer = "802.1q", Service = "802.1ad" }
}

words! {
    enum Link { Auto = "auto", Up = "up", Down = "down" }
}

spec! {
    struct VfKeys {
        /// The VF's MAC address
        mac: Option<crate::port::keys::MacKey>,
        /// The VLAN that the card tags the VF's frames with
        vlan: Option<Vlan>,
        /// The VLAN tag's priority
        qos: Whole<0, 7, u8> = Whole(0),
        /// The VLAN tag's protocol
        vlan_protocol: Protocol = Protocol::Customer,
        /// Let the VF send only from its own address
        spoof_check: Option<bool>,
        /// Let the VF be promiscuous, and take other addresses
        trust: Option<bool>,
        /// The Mbit/s kept for the VF to send
        min_tx_rate: Rate = Whole(0),
        /// The most Mbit/s that the VF sends
        max_tx_rate: Rate = Whole(0),
        /// The state of the VF's link
        link_state: Link = Link::Auto,
        /// The driver that the VF is bound to
        driver: DriverKey = DriverKey(Driver::Kernel),
        /// Who may open the VF through VFIO
        owner: Option<Owner>,
    }
}

impl VfKeys {
    /// The keys of a VF that is not listed.
    pub(super) const PLAIN: &Self = &Self {
        mac: None,
        vlan: None,
        qos: Whole(0),
        vlan_protocol: Protocol::Customer,
        spoof_check: None,
        trust: None,
        min_tx_rate: Whole(0),
        max_tx_rate: Whole(0),
        link_state: Link::Auto,
        driver: DriverKey(Driver::Kernel),
        owner: None,
    };

    fn check(&self) -> Result<(), Problem> {
        let is_tagged = self.qos.0 > 0 || self.vlan_protocol == Protocol::Service;
        let (cause, remedy, key) = if self.mac.is_some_and(|mac| !mac.0.is_station()) {
            ("no station has this address", "give one whose first byte is even, such as 02", "mac")
        } else if is_tagged && self.vlan.is_none() {
            ("qos and vlan_protocol belong to a tag", "give a vlan too", "vlan")
        } else if (1..self.min_tx_rate.0).contains(&self.max_tx_rate.0) {
            ("the rate is over max_tx_rate", "lower it", "min_tx_rate")
        } else if self.owner.is_some() && !self.driver.0.is_vfio() {
            ("only a VF on VFIO has an owner", "add driver = \"vfio-pci\"", "owner")
        } else {
            return Ok(());
        };
        Err(Problem::new(cause, remedy).under(key))
    }

    /// The VF's own address, or else that of the guest that it is wired to.
    pub(super) fn address(&self, claim: Option<&VfClaim>) -> Option<MacAddr> {
        self.mac.map(|mac| mac.0).or(claim.and_then(|claim| claim.guest))
    }

    /// A setting that the keys leave open follows from the port that has the VF. An owner who
    /// cannot be found counts as root, and is reported by the preflight.
    pub(super) fn config(&self, claim: Option<&VfClaim>) -> VfConfig {
        let is_uplink = claim.is_some_and(|claim| claim.guest.is_none());
        let mut config = VfConfig::new()
            .vlan(self.vlan.map_or(0, |vlan| vlan.0), self.qos.0)
            .service_tag(self.vlan_protocol == Protocol::Service)
            .spoof_check(self.spoof_check.unwrap_or(!is_uplink))
            .trust(self.trust.unwrap_or(is_uplink))
            .tx_rate(self.min_tx_rate.0, self.max_tx_rate.0)
            .link_state(match self.link_state {
                Link::Auto => LinkState::Auto,
                Link::Up => LinkState::Up,
                Link::Down => LinkState::Down,
            })
            .driver(self.driver.0.clone());
        config = self.address(claim).into_iter().map(MacAddr::octets).fold(config, VfConfig::mac);
        if let Some(owner) = &self.owner {
            let (uid, gid) = owner.resolve().unwrap_or_default();
            config = config.owner(uid, gid);
        }
        claim.into_iter().map(|claim| claim.port.to_string()).fold(config, VfConfig::user)
    }
}

/// The VFs in order. A flag puts semicolons between them, as each has commas.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Vfs(pub(super) Vec<VfKeys>);

impl Value for Vfs {
    const PLACEHOLDER: &'static str = "KEY=VALUE,...;...";
    const EXPECTED: &'static str = "a list of tables, such as [{ vlan = 7 }, {}]";

    fn read(json: &Json, folder: Folder) -> Result<Self, Problem> {
        let items: Vec<Json> = match json {
            Json::Array(items) => items.clone(),
            Json::String(text) if text.trim().is_empty() => Vec::new(),
            Json::String(text) => text.split(';').map(|item| item.trim().into()).collect(),
            Json::Number(number) => {
                let remedy = format!("for {number} plain VFs, write count = {number}");
                return Err(Problem::new("a list of VFs is expected, not a number", remedy));
            }
            _ => return Err(wrong_type(json, Self::EXPECTED)),
        };
        if items.len() > MAX_VFS {
            return Err(Problem::new(
                "there are too many VFs",
                format_args!("list at most {MAX_VFS}"),
            ));
        }
        let read = |item: &Json| {
            let table = if item == "" { Default::default() } else { nested_table::<Self>(item)? };
            nested::<VfKeys>(&table, &[], folder).and_then(|keys| keys.check().map(|()| keys))
        };
        let placed = |(nth, item): (usize, _)| read(item).map_err(|it| it.under(&nth.to_string()));
        items.iter().enumerate().map(placed).collect::<Result<_, _>>().map(Self)
    }

    fn write(&self) -> Json {
        self.0.iter().map(|keys| Json::from(keys.write())).collect()
    }

    fn schema() -> Json {
        let list = json!({ "type": "array", "items": schema::nested(VfKeys::keys(), &[]) });
        schema::either([list, json!({ "type": "string" })])
    }
}

/// A driver as the value of a key.
#[derive(Clone, Debug, PartialEq)]
pub struct DriverKey(pub Driver);

impl Value for DriverKey {
    const PLACEHOLDER: &'static str = "DRIVER";
    const EXPECTED: &'static str = "\"vfio-pci\", \"kernel\", \"none\" or another driver's name";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
        let driver = |text: &str| match text {
            "kernel" => Some(Driver::Kernel),
            "none" => Some(Driver::Unbound),
            "vfio" | "vfio_pci" => Some(Driver::vfio()),
            _ => ((1..=64).contains(&text.len()) && text.chars().all(is_plain))
                .then(|| Driver::Named(text.into())),
        };
        parsed(json, |text| driver(text).map(Self))
    }

    fn write(&self) -> Json {
        match &self.0 {
            Driver::Named(name) => name.as_str().into(),
            Driver::Unbound => "none".into(),
            _ => "kernel".into(),
        }
    }

    fn schema() -> Json {
        schema::either([
            schema::words(&["vfio-pci", "kernel", "none"]),
            schema::text(r"^[-\w\s]+$"),
        ])
    }
}

/// `USER`, `USER:GROUP` or `:GROUP`, by name or number. Both are looked up when used.
#[derive(Clone, Debug, PartialEq)]
pub struct Owner(String);

impl Owner {
    /// The user's number, and the group's.
    pub(super) fn resolve(&self) -> Result<(u32, u32), Problem> {
        let (user, group) = self.0.split_once(':').unwrap_or((&self.0, "0"));
        let user = if user.is_empty() { "0" } else { user };
        let by_name = uzers::get_user_by_name(user).map(|user| user.uid());
        let uid =
            by_name.or(user.parse().ok().filter(|&uid| uid != u32::MAX)).ok_or_else(|| {
                let cause = format!("there is no user {}", quoted(user));
                Problem::new(cause, "give one that `getent passwd` lists, or a number")
            })?;
        Ok((uid, Group::read(&group.into(), None)?.resolve()?.as_raw()))
    }
}

impl Value for Owner {
    const PLACEHOLDER: &'static str = "USER[:GROUP]";
    const EXPECTED: &'static str = "a user, \"user:group\" or \":group\"";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        let is_valid = |text: &str| (1..=256).contains(&text.len()) && !text.ends_with(':');
        parsed(json, |text| is_valid(text).then(|| Self(text.into())))
    }

    fn write(&self) -> Json {
        self.0.as_str().into()
    }
}
