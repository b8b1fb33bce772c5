//! `kind = "raid"`.
//!
//! The spec only lists the devices that the array may use. Which of them holds which slot is in
//! their superblocks, so it lasts whatever happens to the saved state.

mod consent;
mod identity;
pub(crate) mod jobs;
mod keys;
mod methods;
mod problem;
mod report;

use crate::ContextExt;
use crate::section;
use control_api::status::{BdevKindStatus, Details, RaidStatus};
use std::sync::Arc;
use std::time::Duration;

use bdev::{Bdev, Info};
use pmem_raid::{Array, ArrayOptions, Error, Health, Member, MemberState, MemberStatus, Quorum};

use self::identity::Identity;
use self::keys::{Count, LevelWord, Names};
pub use self::methods::fail_member;
pub(crate) use self::methods::register;
use self::problem::problem;
use super::file::OpenFile;
use super::pmem::OpenPmem;
use crate::{Context, HandoverState, PreflightInput, ResourceSpec, Running, Use};
use engine::topology::size::Size;
use engine::topology::spec::spec;
use engine::topology::{Name, Problem, Resource};

const STRIPES: std::ops::RangeInclusive<u64> = 4096..=2 << 20;

const TIMES: std::ops::RangeInclusive<Duration> =
    Duration::from_micros(100)..=Duration::from_secs(3600);

spec! {
    struct RaidSpec {
        /// linear, raid0, raid1, raid5, raid6 or raid10
        level: LevelWord,
        /// The bdevs that the array is made of. Their order counts only when it is created
        members: Names,
        /// Blank bdevs that take the place of members that fail
        spares: Names = Names::default(),
        /// The bytes that go to one member before the next, from 4KiB to 2MiB [default: 64KiB]
        stripe: Option<Size>,
        /// Have a power failure leave each block wholly old or wholly new
        atomic_sectors: bool = false,
        /// What a rebuild or scrub does in a second on each member, at most [default: 256MiB]
        rebuild_rate: Size = Size(256 << 20),
        /// The bdevs that `raid add` has added [default: as before]
        added: Option<Names>,
        /// Members to start without, such as one side of mirrors that have diverged
        exclude: Names = Names::default(),
        /// Members that are left out as by `exclude`, and whose bdevs may be deleted
        removed: Names = Names::default(),
        /// Makes a raid1's members replicas, of which this many must have each write
        write_quorum: Option<Count>,
        /// How long a write that has its quorum waits for another replica [default: 10ms]
        max_lag: Option<Duration>,
        /// How long a write waits for a quorum before it fails [default: no limit]
        write_timeout: Option<Duration>,
    }
}

impl RaidSpec {
    /// Each device with the key that lists it. An added device may since have been listed too.
    fn devices(&self) -> impl Iterator<Item = (&'static str, &Name)> {
        let members = self.members.0.iter().map(|name| ("members", name));
        let spares = self.spares.0.iter().map(|name| ("spares", name));
        let added =
            self.added.iter().flat_map(|added| &added.0).filter(|name| !self.declares(name));
        members.chain(spares).chain(added.map(|name| ("added", name)))
    }

    fn declares(&self, name: &Name) -> bool {
        self.members.0.contains(name) || self.spares.0.contains(name)
    }

    fn lists(&self, name: &str) -> bool {
        self.devices().any(|(_, listed)| listed.as_str() == name)
    }

    fn wants(&self, name: &str) -> bool {
        let mut left_out = self.exclude.0.iter().chain(&self.removed.0);
        self.lists(name) && !left_out.any(|it| it.as_str() == name)
    }

    /// The devices whose bdevs must be declared.
    fn bases(&self) -> impl Iterator<Item = (&'static str, &Name)> {
        self.devices().filter(|(_, name)| !self.removed.0.contains(name))
    }

    fn quorum(&self) -> Option<Quorum> {
        let quorum =
            self.max_lag.into_iter().fold(Quorum::new(self.write_quorum?.0), Quorum::max_lag);
        Some(self.write_timeout.into_iter().fold(quorum, Quorum::timeout))
    }

    fn check_quorum(&self) -> Result<(), Problem> {
        for (key, time) in [("max_lag", self.max_lag), ("write_timeout", self.write_timeout)] {
            let (cause, remedy) = match time {
                Some(_) if self.write_quorum.is_none() => {
                    ("this key is only for replicas", "give write_quorum too")
                }
                Some(time) if !TIMES.contains(&time) => {
                    ("the time is out of range", "give from 100us to 1h")
                }
                _ => continue,
            };
            return Err(Problem::new(cause, remedy).under(key));
        }
        let check =
            |it: Quorum| it.check(self.level.level(), self.members.0.len(), self.atomic_sectors);
        self.quorum().map_or(Ok(()), check).map_err(|error| problem(error).under("write_quorum"))
    }

    fn member(&self, cx: &Context, name: &Name) -> Member {
        let id = section::BDEV.id(name);
        match (cx.base::<OpenPmem>(&id), cx.base::<OpenFile>(&id), cx.bdev(name)) {
            _ if !self.wants(name.as_str()) => Member::excluded(name.as_str()),
            (Ok(open), ..) => Member::pmem(name.as_str(), open.pmem.clone()),
            (_, Ok(open), _) => Member::file(name.as_str(), open.file.clone()),
            (.., Ok(bdev)) => Member::new(name.as_str(), bdev),
            _ => Member::missing(name.as_str(), &format!("{id} has failed")),
        }
    }
}

impl ResourceSpec for RaidSpec {
    fn verifies_bases(&self) -> bool {
        true
    }

    fn rebuilds_bases(&self) -> bool {
        true
    }

    fn check(&self) -> Result<(), Problem> {
        let level = self.level.level();
        level.check_members(self.members.0.len()).map_err(|e| problem(e).under("members"))?;
        if let Some(Size(stripe)) = self.stripe
            && !(stripe.is_power_of_two() && STRIPES.contains(&stripe))
        {
            return Err(problem(Error::Stripe(stripe)).under("stripe"));
        }
        if self.rebuild_rate < Size(4096) {
            return Err(
                Problem::new("the rate is too low", "give at least 4KiB").under("rebuild_rate")
            );
        }
        for (index, (key, name)) in self.devices().enumerate() {
            if self.devices().take(index).any(|(_, earlier)| earlier == name) {
                return Err(problem(Error::Repeated { member: name.as_str().into() }).under(key));
            }
            if key != "members" && !level.is_redundant() {
                let cause = format!("{level} has no redundancy to rebuild a member from");
                return Err(Problem::new(cause, "remove this key").under(key));
            }
        }
        self.check_quorum()?;
        for (key, names) in [("exclude", &self.exclude), ("removed", &self.removed)] {
            if let Some(name) = names.0.iter().find(|name| !self.lists(name.as_str())) {
                let cause = format!("{:?} is not a member", name.as_str());
                return Err(Problem::new(cause, "name one that is").under(key));
            }
        }
        Ok(())
    }

    /// A file that is applied again must not take away a device that now holds a slot.
    fn inherit_defaults(&self, before: &Resource) -> Option<Arc<dyn ResourceSpec>> {
        let before = before.spec::<Self>().filter(|before| before.level == self.level)?;
        let mut added = self.added.clone().or_else(|| before.added.clone())?;
        added.0.retain(|name| !self.declares(name));
        Some(Arc::new(Self {
            added: Some(added).filter(|added| !added.0.is_empty()),
            ..self.clone()
        }))
    }

    fn uses(&self) -> Vec<Use> {
        let optional = self.level.level().is_redundant();
        self.bases()
            .map(|(key, name)| Use { optional, ..Use::whole(key, crate::section::BDEV.id(name)) })
            .collect()
    }

    fn keeps_state_on_bases(&self) -> bool {
        true
    }

    fn preflight(&self, preflight: &PreflightInput) -> Result<Option<Info>, Problem> {
        let mut devices = self.bases().zip(&preflight.bases);
        match devices.find(|(_, shape)| shape.is_some_and(|shape| shape.read_only())) {
            Some(((key, name), _)) => {
                let cause = format!("{:?} is read-only", name.as_str());
                Err(Problem::new(cause, "an array writes all its members, so use another")
                    .under(key))
            }
            None => Ok(preflight.running),
        }
    }

    fn check_start(&self, cx: &Context) -> Result<(), Problem> {
        self.check_contents(cx)
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        let mut options = (Array::options(self.level.level()).name(cx.id.name.as_str()))
            .atomic_sectors(self.atomic_sectors)
            .rebuild_rate(self.rebuild_rate.0)
            .existing(cx.options.is_known)
            .adopt(cx.options.adopt)
            .resume(cx.handover.is_some())
            .delisted(cx.options.has_dropped_base)
            .force(self.may_wipe(cx)?);
        if let Some(stripe) = self.stripe {
            options = options.stripe(stripe.0);
        }
        for (_, name) in self.devices().skip(self.members.0.len()) {
            options = options.spare(self.member(cx, name));
        }
        options = self.quorum().into_iter().fold(options, ArrayOptions::quorum);
        let identity = Identity::load(cx)?;
        options = options.last_primary_file(identity.last_primary_file());
        let watch = cx.engine.jobs.watch(cx.id);
        options = options.on_task(move || watch.notify());
        if !cx.options.is_volatile {
            options = options.state_dir(cx.state_dir);
        }
        options = identity.expected(cx).into_iter().fold(options, |options, id| options.id(id));
        let array = options.open(self.members.0.iter().map(|name| self.member(cx, name)));
        let array = Arc::new(array.map_err(|error| self.refusal(cx, error))?);
        let open = Box::new(OpenArray { array, identity });
        if !cx.options.is_volatile
            && let Err(problem) = open.identity.save(open.array.id())
        {
            // The first error is the one to report.
            let _ = open.undo();
            return Err(problem);
        }
        Ok(open)
    }

    fn live_keys(&self) -> &'static [&'static str] {
        &[
            "members",
            "spares",
            "added",
            "exclude",
            "removed",
            "rebuild_rate",
            "max_lag",
            "write_timeout",
        ]
    }

    /// A quorum changes while the array runs, but only a start makes replicas of mirrors.
    fn can_update_in_place(&self, next: &Resource, _: &Context) -> bool {
        next.spec::<Self>().is_some_and(|next| {
            let shape = |it: &Self| (it.level, it.stripe, it.atomic_sectors, it.quorum().is_some());
            shape(self) == shape(next)
        })
    }

    fn check_update(&self, cx: &Context) -> Result<(), Problem> {
        let members = cx.own().map(|OpenArray { array, .. }| array.status().members);
        let leaves = |member: &MemberStatus| !self.wants(&member.name) && serves(member);
        members.into_iter().flatten().find(leaves).map_or(Ok(()), |member| {
            let cause = format!("{:?} is in service", member.name);
            Err(Problem::new(cause, "keep it listed, or `raid fail` it first"))
        })
    }

    fn release(&self, cx: &Context) -> Result<(), Problem> {
        let Some(OpenArray { array, .. }) = cx.own() else { return Ok(()) };
        for member in array.status().members.iter().filter(|member| !self.wants(&member.name)) {
            // A spare has taken a slot since the check, or the change that added it is undone.
            if serves(member) {
                array.fail(&member.name).map_err(problem)?;
            }
            if !self.lists(&member.name) || member.state != MemberState::Missing {
                array.remove(&member.name).map_err(problem)?;
            }
        }
        Ok(())
    }

    fn update(&self, cx: &Context) -> Result<(), Problem> {
        let Some(OpenArray { array, .. }) = cx.own() else { return Ok(()) };
        self.release(cx)?;
        array.set_rebuild_rate(self.rebuild_rate.0);
        self.quorum().map_or(Ok(()), |quorum| array.set_quorum(quorum)).map_err(problem)?;
        let known = array.status().members;
        for (key, name) in
            self.devices().filter(|(_, n)| self.wants(n.as_str()) && cx.bdev(n).is_ok())
        {
            let add = || array.add(self.member(cx, name), false).map_err(problem);
            match known.iter().find(|member| member.name == name.as_str()) {
                None => add().map_err(|problem| problem.under(key))?,
                // The member's bdev is back. That is no mistake, even if the array cannot take it.
                Some(member) if member.state == MemberState::Missing => {
                    add().unwrap_or_else(|problem| tracing::warn!("{}", problem.of(cx.id)));
                }
                Some(_) => {}
            }
        }
        Ok(())
    }

    fn status(&self, cx: &Context) -> Details {
        let raid = cx.own().map(|OpenArray { array, .. }| Box::new(report::status(array)));
        let health = raid.as_ref().map(|array| array.health.clone());
        BdevKindStatus::Raid(RaidStatus { health, raid }).into()
    }
}

fn serves(member: &MemberStatus) -> bool {
    matches!(member.state, MemberState::Active | MemberState::Rebuilding)
}

struct OpenArray {
    array: Arc<Array>,
    identity: Identity,
}

impl Running for OpenArray {
    fn bdev(&self) -> Option<Arc<dyn Bdev>> {
        Some(self.array.clone())
    }

    fn is_placeholder(&self) -> bool {
        let status = self.array.status();
        status.health == Health::Stopped || status.flush_failure.is_some()
    }

    /// An upgrade closes the array, so it is refused while neither daemon could open it again.
    fn save(&self) -> Result<HandoverState, Problem> {
        let cause = "members that it cannot do without are out of reach";
        let refusal = || Problem::new(cause, "upgrade once they are back");
        self.array.can_resume().then(|| Identity::to_handover(self.array.id())).ok_or_else(refusal)
    }

    fn warnings(&self) -> Vec<String> {
        report::warnings(&report::status(&self.array))
    }

    fn end_upgrade(&self) {
        self.array.end_upgrade();
    }

    fn undo(self: Box<Self>) -> Result<(), Problem> {
        let restored = self.identity.restore(self.array.id());
        let created = Arc::into_inner(self.array).filter(Array::was_created);
        created.map_or(Ok(()), Array::erase).map_err(problem).and(restored)
    }
}
