//! `[sriov.PF]`: the virtual functions of one network card.

pub mod keys;
mod managed;
mod periodic;
mod report;
mod setup_wait;

use std::collections::BTreeMap;
use std::sync::Arc;

use bdev::Info;
use control_api::status::Details;
use serde_json::{Value as Json, json};
use sriov::{Error, MAX_VFS, Pf, VfConfig};
use vswitch::MacAddr;

use self::keys::{VfKeys, Vfs};
use self::managed::ManagedPf;
pub(crate) use self::periodic::repeat;
use self::setup_wait::during_setup;
pub use self::setup_wait::wait_for_cards;
use super::port::vf::VfSpec;
use super::{Context, Kind, PreflightInput, ResourceSpec, Running, SectionKinds, StartOptions};
use engine::topology::spec::{Folder, Key, Spec, Table, spec};
use engine::topology::value::Whole;
use engine::topology::{Id, Problem, Problems, Resource, Topology};

pub fn kinds() -> SectionKinds {
    let kinds = [Kind::only::<SriovSpec>()];
    SectionKinds::new(crate::section::SRIOV, kinds)
}

#[expect(clippy::cast_possible_truncation, reason = "it is 256")]
pub const MAX_COUNT: u32 = MAX_VFS as u32;

spec! {
    struct Keys {
        /// Each VF's keys, such as 'mac=02:00:00:00:00:10,vlan=7;driver=vfio-pci'
        vfs: Vfs = Vfs::default(),
        /// How many VFs the card has, if more than are listed
        count: Option<Whole<0, MAX_COUNT, u16>>,
    }
}

/// A `vf` port's claim on a VF.
#[derive(Clone, Debug)]
pub struct VfClaim {
    pub port: Id,
    /// The address of the one guest that the port wires it to. An uplink has none.
    pub guest: Option<MacAddr>,
}

#[derive(Clone, Debug)]
pub struct SriovSpec {
    keys: Keys,
    /// `pf` and `claims` are filled in by [`derive_config`].
    pf: String,
    pub claims: BTreeMap<usize, VfClaim>,
    /// The spec that this one follows, which tells what is being given up.
    before: Option<Arc<Self>>,
}

/// Tells each physical function its name, and which ports have its VFs. A VF's whole state then
/// follows from one spec, so a daemon that starts finds nothing to change before its ports do.
pub fn derive_config(topology: &mut Topology) {
    let mut claims = BTreeMap::<Id, BTreeMap<_, _>>::new();
    for (id, resource) in topology.section(crate::section::PORT) {
        if let Some(port) = resource.spec::<VfSpec>() {
            claims.entry(port.pf()).or_default().entry(port.vf()).or_insert_with(|| port.claim(id));
        }
    }
    for (id, resource) in topology.resources.range_mut(crate::section::SRIOV.lower_bound()..) {
        let Some(spec) = resource.spec::<SriovSpec>() else { break };
        let (pf, claims) = (id.name.as_str().into(), claims.remove(id).unwrap_or_default());
        resource.respecify(SriovSpec { pf, claims, ..spec.clone() });
    }
}

impl Spec for SriovSpec {
    fn keys() -> &'static [Key] {
        Keys::keys()
    }

    fn read(table: &Table, also: &[&str], folder: Folder) -> Result<Self, Problems> {
        let (pf, claims) = Default::default();
        Ok(Self { keys: Keys::read(table, also, folder)?, pf, claims, before: None })
    }

    fn write(&self) -> Table {
        self.keys.write()
    }
}

impl SriovSpec {
    pub fn count(&self) -> usize {
        self.keys.count.map_or(self.keys.vfs.0.len(), |count| count.0.into())
    }

    pub fn vf(&self, nth: usize) -> Option<&VfKeys> {
        (nth < self.count()).then(|| self.keys.vfs.0.get(nth).unwrap_or(VfKeys::PLAIN))
    }

    pub fn vfs(&self) -> impl Iterator<Item = (usize, &VfKeys)> {
        (0..).map_while(|nth| Some((nth, self.vf(nth)?)))
    }

    /// The address that the VF is given, by its keys or by its port.
    pub fn mac(&self, nth: usize) -> Option<MacAddr> {
        self.vf(nth)?.address(self.claims.get(&nth))
    }

    fn configs(&self) -> Vec<VfConfig> {
        self.vfs().map(|(nth, keys)| keys.config(self.claims.get(&nth))).collect()
    }

    /// The settings that were last applied. For a card that is being restored, those are this
    /// spec's.
    fn applied(&self, options: StartOptions) -> Vec<VfConfig> {
        let before = if options.is_known { Some(self) } else { self.before.as_deref() };
        before.map(Self::configs).unwrap_or_default()
    }

    fn destroy(
        &self,
        how: impl FnOnce(&Pf, &[VfConfig]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        // A card that is gone has taken its VFs along.
        Pf::find(&self.pf).map_or(Ok(()), |pf| how(&pf, &self.configs()))
    }
}

pub fn problem(error: Error) -> Problem {
    // These are found before the card is changed, so trying again disturbs no VF.
    let may_pass = matches!(
        error,
        Error::Missing(_)
            | Error::NoSuchVf { .. }
            | Error::NoInterface(_)
            | Error::NoDriver(_)
            | Error::InUse { .. }
    );
    let problem = Problem { may_pass, ..Problem::from_error(&error) };
    match error {
        Error::Refused { vf, setting, .. } => in_vf(problem.under(setting), vf),
        Error::NoIommu(vf) | Error::SharedGroup { vf, .. } | Error::NotBound { vf, .. } => {
            in_vf(problem.under("driver"), vf)
        }
        _ => problem,
    }
}

pub fn in_vf(problem: Problem, nth: usize) -> Problem {
    problem.under(&nth.to_string()).under("vfs")
}

impl ResourceSpec for SriovSpec {
    fn check(&self) -> Result<(), Problem> {
        let listed = &self.keys.vfs.0;
        if self.count() < listed.len() {
            let cause = format!("the count is less than the {} VFs in vfs", listed.len());
            return Err(Problem::new(cause, "raise it, or leave it out").under("count"));
        }
        for (nth, vf) in listed.iter().enumerate().filter(|(_, vf)| vf.mac.is_some()) {
            let duplicate =
                listed[..nth].iter().position(|it| (it.mac, it.vlan) == (vf.mac, vf.vlan));
            if let Some(duplicate) = duplicate {
                let cause = format!("VF {duplicate} has this address too, in the same VLAN");
                return Err(in_vf(Problem::new(cause, "give each its own").under("mac"), nth));
            }
        }
        Ok(())
    }

    fn inherit_defaults(&self, before: &Resource) -> Option<Arc<dyn ResourceSpec>> {
        let before = Self { before: None, ..before.spec::<Self>()?.clone() };
        Some(Arc::new(Self { before: Some(Arc::new(before)), ..self.clone() }))
    }

    fn derived_config(&self) -> Json {
        let claim = |(nth, it): (_, &VfClaim)| {
            json!([nth, it.port.to_string(), it.guest.map(|mac| mac.to_string())])
        };
        self.claims.iter().map(claim).collect()
    }

    /// The new daemon changes nothing on the card.
    fn can_overlap(&self) -> bool {
        true
    }

    fn preflight(&self, preflight: &PreflightInput) -> Result<Option<Info>, Problem> {
        for (nth, owner) in self.vfs().filter_map(|(nth, vf)| Some((nth, vf.owner.as_ref()?))) {
            owner.resolve().map_err(|problem| in_vf(problem.under("owner"), nth))?;
        }
        // A card that is restored is checked as it starts, unless an upgrade takes it over as it is.
        if preflight.options.is_known {
            return Ok(None);
        }
        let pf = Pf::find(&self.pf).map_err(problem)?;
        pf.check(&self.applied(preflight.options), &self.configs()).map(|()| None).map_err(problem)
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        Ok(Box::new(match cx.handover {
            Some(_) => ManagedPf::adopt(cx, &self.pf, self.configs())?,
            None => during_setup(cx, || {
                ManagedPf::start(cx, &self.pf, &self.applied(cx.options), self.configs())
            })?,
        }))
    }

    fn has_drifted(&self) -> bool {
        !Pf::find(&self.pf).and_then(|pf| pf.has(&self.configs())).unwrap_or(false)
    }

    fn live_keys(&self) -> &'static [&'static str] {
        &["vfs", "count"]
    }

    fn update(&self, cx: &Context) -> Result<(), Problem> {
        cx.own::<ManagedPf>().map_or(Ok(()), |own| during_setup(cx, || own.apply(self.configs())))
    }

    /// A VF that has lost its kernel driver does not count as drift, and is offered to it here.
    fn grow(&self, cx: &Context) -> Result<(), Problem> {
        self.update(cx)
    }

    fn check_removal(&self) -> Result<(), Problem> {
        self.destroy(|pf, configs| pf.check(configs, &[])).map_err(|error| {
            Problem::from_error(format_args!(
                "{error}, or use --force to leave the VFs as they are"
            ))
        })
    }

    fn remove(&self) -> Result<(), Problem> {
        self.destroy(|pf, configs| pf.apply(configs, &[]).map(drop))
            .map_err(|error| Problem::from_error(format_args!("its VFs are left: {error}")))
    }

    fn status(&self, _: &Context) -> Details {
        report::status(self)
    }
}

#[cfg(test)]
mod tests {
    use engine::topology::value::Value;

    use super::*;
    use crate::examples::{id, topology};
    use control_api::Action;
    use engine::topology::plan::{Observed, plan};

    const CARD: &str = "switch.s = {}\nsriov.eth0 = { count = 2, vfs = [{ vlan = 7 }] }\n";
    const UPLINK: &str = "port.up = { kind = 'vf', switch = 's', pf = 'eth0', vf = 1 }";

    #[test]
    fn a_port_that_comes_or_goes_updates_its_vf_and_leaves_the_keys_alone() {
        let (bare, claimed) = (topology(CARD), topology(&[CARD, UPLINK].concat()));
        let card = id("sriov.eth0");
        for (from, to, is_uplink) in [(&bare, &claimed, true), (&claimed, &bare, false)] {
            let plan = plan(from, to, &Observed::default());
            assert!(plan.ids(|action| action == Action::Update).eq([&card]));
            let vf = to.resources[&card].spec::<SriovSpec>().unwrap().configs().remove(1);
            let uplink = VfConfig::new().trust(true).spoof_check(false).user("port.up");
            assert_eq!(vf, if is_uplink { uplink } else { VfConfig::new() });
        }
        assert_eq!(bare.write()["sriov"], claimed.write()["sriov"]);
        assert_eq!(Topology::read(&crate::registry(), &claimed.write(), None), Ok(claimed));
    }

    #[test]
    fn a_card_that_was_changed_from_outside_is_updated_and_its_ports_stay() {
        let (claimed, card) = (topology(&[CARD, UPLINK].concat()), id("sriov.eth0"));
        let observed = Observed { drifted: [card.clone()].into(), ..Observed::default() };
        let steps = plan(&claimed, &claimed, &observed).steps;
        assert!(steps.iter().map(|step| (step.action, &step.id)).eq([(Action::Update, &card)]));
    }

    #[test]
    fn a_flag_spells_the_same_vfs_as_a_file() {
        let read = |json| Vfs::read(&json, None).unwrap();
        assert_eq!(
            read(json!("vlan=7, link-state=up;;driver=vfio-pci")),
            read(json!([{ "vlan": 7, "link_state": "up" }, {}, { "driver": "vfio-pci" }]))
        );
    }

    #[test]
    fn a_mistake_is_placed_at_its_vf_and_key() {
        let duplicate = "mac=02:00:00:00:00:01";
        for (keys, said) in [
            (
                json!({ "vfs": 4 }),
                "vfs: a list of VFs is expected, not a number; for 4 plain VFs, write count = 4",
            ),
            (json!({ "vfs": ";vlna=7" }), "vfs.1.vlna: unknown key \"vlna\"; did you mean"),
            (json!({ "vfs": "mac=01:00:00:00:00:01" }), "vfs.0.mac: no station"),
            (json!({ "vfs": format!("{duplicate};{duplicate}") }), "vfs.1.mac: VF 0 has"),
            (json!({ "vfs": "qos=3" }), "vfs.0.vlan: qos"),
            (
                json!({ "vfs": "min_tx_rate=9,max_tx_rate=8" }),
                "vfs.0.min_tx_rate: the rate is over",
            ),
            (json!({ "vfs": "owner=qemu" }), "vfs.0.owner: only"),
            (json!({ "vfs": "driver=../x" }), "vfs.0.driver: \"../x\" is not valid"),
            (json!({ "vfs": ";", "count": 1 }), "count: the count is less"),
        ] {
            let problems =
                Topology::read(&crate::registry(), &json!({ "sriov": { "e": keys } }), None)
                    .unwrap_err();
            assert!(problems.to_string().starts_with(&format!("sriov.e.{said}")), "{problems}");
        }
    }
}
