//! `kind = "vf"`: an SR-IOV VF, as a `netdev` port on a switch, or wired to one guest's NIC.

mod filters;
mod rules;
mod running;

use crate::section;
use control_api::status::{Details, PortStatus, VfAddress};
use std::sync::LazyLock;

use serde_json::Value as Json;

use self::running::VfPort;
use super::netdev::Choice;
use super::vhost_user::NicSpec;
use super::{AnyPort, PortSpec, Wiring, report};
use crate::device::SocketKeys;
use crate::sriov::{MAX_COUNT, SriovSpec, VfClaim};
use crate::{Context, ResourceSpec, Running, Use};
use engine::topology::settings::Cpus;
use engine::topology::spec::{Folder, Key, Spec, Table};
use engine::topology::value::Whole;
use engine::topology::{Id, Name, Problem, Problems, Topology};

/// The keys that mean something only on a switch.
const SWITCHED: [&str; 7] = ["switch", "vlan", "trunk", "locked", "isolated", "max_macs", "mirror"];

port_spec! {
    struct PortKeys {
        /// The physical function, which needs an [sriov] table
        pf: Name,
        /// The VF's number, from 0
        vf: Whole<0, { MAX_COUNT - 1 }, u16>,
        /// "af_xdp", "af_packet", or "auto" for AF_XDP where it works [default: auto]
        driver: Choice = Choice::Auto,
    }
}

/// With a `switch`, a `vf` port has a `netdev` port's keys. With a `socket`, it has a `vhost-user`
/// port's, and both halves are read as if on a switch, whose name is never used.
#[derive(Debug)]
pub struct VfSpec {
    keys: PortKeys,
    nic: Option<NicSpec>,
}

fn names(keys: &[Key]) -> Vec<&'static str> {
    keys.iter().map(|key| key.name).collect()
}

impl Spec for VfSpec {
    fn keys() -> &'static [Key] {
        static ALL: LazyLock<Vec<Key>> = LazyLock::new(|| {
            let own = names(PortKeys::keys());
            let more = NicSpec::keys().iter().filter(|key| !own.contains(&key.name));
            let either = |key: &Key| match key.name {
                "switch" | "socket" => Key { default: || Some(Json::Null), ..*key },
                _ => Key { ..*key },
            };
            PortKeys::keys().iter().chain(more).map(either).collect()
        });
        &ALL
    }

    fn read(table: &Table, also: &[&str], folder: Folder) -> Result<Self, Problems> {
        let has = |key: &&str| table.get(*key).is_some_and(|json| !json.is_null());
        let (own, guests) = (names(PortKeys::keys()), names(NicSpec::keys()));
        let except = |others: &[&'static str], these: &[&str]| -> Vec<&str> {
            also.iter().chain(others.iter().filter(|key| !these.contains(key))).copied().collect()
        };
        let (not_own, not_guests) = (except(&guests, &own), except(&own, &guests));
        let refuse = |key, cause, remedy| Err(Problem::new(cause, remedy).under(key).into());
        if has(&"switch") {
            if let Some(key) = guests.iter().find(|key| !own.contains(key) && has(key)) {
                return refuse(
                    key,
                    "an uplink has no guest of its own",
                    "remove this key, or switch",
                );
            }
            return Ok(Self { keys: PortKeys::read(table, &not_own, folder)?, nic: None });
        }
        if !has(&"socket") {
            let remedy = "give a switch for an uplink, or a socket to wire the VF to one guest";
            return Err(Problem::new("\"switch\" or \"socket\" is missing", remedy).into());
        }
        if let Some(key) = SWITCHED.into_iter().find(has) {
            let remedy = "remove this key; the VF has its own vlan and spoof_check under [sriov]";
            return refuse(key, "a VF that is wired to a guest is on no switch", remedy);
        }
        let mut table = table.clone();
        table.insert("switch".into(), "-".into());
        let keys = PortKeys::read(&table, &not_own, folder)?;
        Ok(Self { keys, nic: Some(NicSpec::read(&table, &not_guests, folder)?) })
    }

    fn write(&self) -> Table {
        let mut table = self.keys.write();
        if let Some(nic) = &self.nic {
            table.extend(nic.write());
            table.shift_remove("switch");
        }
        table
    }
}

impl VfSpec {
    pub fn pf(&self) -> Id {
        section::SRIOV.id(&self.keys.pf)
    }

    pub fn vf(&self) -> usize {
        self.keys.vf.0.into()
    }

    pub fn claim(&self, id: &Id) -> VfClaim {
        VfClaim { port: id.clone(), guest: self.nic.as_ref().map(|nic| nic.mac(&id.name)) }
    }

    /// The NIC that the VF is wired to, with the VF's address.
    pub fn guest(&self, name: &Name, topology: &Topology) -> Option<NicSpec> {
        let (nic, card) = (self.nic.as_ref()?, topology.resources.get(&self.pf())?);
        let mac = card.spec::<SriovSpec>()?.mac(self.vf()).unwrap_or(nic.mac(name));
        Some(NicSpec { macs: vec![super::keys::MacKey(mac)], ..nic.clone() })
    }
}

impl PortSpec for VfSpec {
    fn on_switch(&self) -> Option<Wiring<'_>> {
        self.nic.is_none().then(|| self.keys.wiring())
    }

    fn conflicts(topology: &Topology) -> Vec<Problem> {
        rules::conflicts(topology)
    }
}

impl ResourceSpec for VfSpec {
    fn check(&self) -> Result<(), Problem> {
        if self.nic.is_some() && self.keys.macs.len() > 1 {
            let cause = "a guest that is wired to a VF has one address, which the VF takes";
            return Err(Problem::new(cause, "for more, put it on a switch").under("macs"));
        }
        self.keys.wiring().check()
    }

    fn uses(&self) -> Vec<Use> {
        let switch = self.on_switch().map(|wiring| wiring.uses()).unwrap_or_default();
        switch.into_iter().chain([Use::shared("pf", self.pf())]).collect()
    }

    fn socket(&self) -> Option<SocketKeys<'_>> {
        self.nic.as_ref()?.socket()
    }

    fn can_overlap(&self) -> bool {
        true
    }

    fn cores(&self) -> Option<&Cpus> {
        self.keys.cores.as_ref()
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        VfPort::start(self, cx).map(AnyPort::boxed)
    }

    fn live_keys(&self) -> &'static [&'static str] {
        Wiring::LIVE_KEYS
    }

    fn update(&self, cx: &Context) -> Result<(), Problem> {
        if let Some(port) = AnyPort::own_as::<VfPort>(cx) {
            port.set_mtu(self.keys.mtu.map(|mtu| mtu.0))?;
        }
        self.nic.as_ref().map_or_else(|| self.keys.wiring().update(cx), |nic| nic.update(cx))
    }

    fn status(&self, cx: &Context) -> Details {
        let interface = running::find(self.keys.pf.as_str(), self.vf());
        let name = interface.as_ref().map_or("-", |interface| interface.name());
        let mut status = report::host_status(&self.keys.wiring(), cx, name);
        if let Some(Details::Port(guest)) = self.nic.as_ref().map(|nic| nic.status(cx)) {
            let PortStatus { why_down, interface, .. } = status;
            let why_down = why_down.or_else(|| guest.why_down.clone());
            status =
                PortStatus { switch: None, up: why_down.is_none(), why_down, interface, ..guest };
        }
        status.vf = Some(VfAddress { pf: self.keys.pf.as_str().to_owned(), vf: self.vf() });
        status.into()
    }
}
