//! Carries out a plan entirely, or leaves things as they were.
//!
//! All that can be made beside the old is made first, so nearly every failure comes before any VM
//! is disturbed. Old sockets and bdevs are kept until the change is saved, and with them a RAM
//! disk's contents. The exception is a file that the new topology opens again: its lock admits
//! one holder, so it is closed first and a rollback reopens it.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;

use super::live::{Live, OpenBdev, Spare, socket_for};
use super::request::Goal;
use super::socket::Socket;
use crate::topology::host::Identity;
use crate::topology::plan::{Action, Plan};
use crate::topology::{Id, Problem, Problems, Resource, Topology};

pub(super) struct Transaction<'a> {
    live: &'a Live,
    old: &'a Topology,
    goal: &'a Goal,
    plan: &'a Plan,
    /// What was running and has to stop.
    leaving: BTreeSet<Id>,
    spare: Spare,
    /// The sockets of the devices that are starting.
    sockets: BTreeMap<&'a Id, Arc<Socket>>,
    /// Bdevs that are open and not yet live.
    fresh: BTreeMap<Id, OpenBdev>,
    /// Bdevs that are no longer live and not yet closed.
    retired: BTreeMap<Id, OpenBdev>,
    /// Whether `fresh` has taken the place of `retired`.
    switched: bool,
    warnings: Problems,
}

impl<'a> Transaction<'a> {
    pub(super) fn new(live: &'a Live, old: &'a Topology, goal: &'a Goal, plan: &'a Plan) -> Self {
        let inventory = live.lock();
        let leaving: BTreeSet<_> =
            plan.ids(Action::stops).filter(|id| inventory.is_running(id)).cloned().collect();
        let spare = leaving.iter().filter_map(|id| inventory.devices.get(id)?.socket.clone());
        Self {
            live,
            old,
            goal,
            plan,
            spare: spare.map(|socket| (socket.identity(), socket)).collect(),
            leaving,
            sockets: BTreeMap::new(),
            fresh: BTreeMap::new(),
            retired: BTreeMap::new(),
            switched: false,
            warnings: Problems::default(),
        }
    }

    /// Makes the change, with `commit` as its last step. Returns its warnings.
    pub(super) fn run(
        mut self,
        commit: impl FnOnce() -> Result<(), Problem>,
    ) -> Result<Problems, Problems> {
        match self.advance().and_then(|()| commit()) {
            Ok(()) => Ok(self.warnings),
            Err(problem) => {
                let mut problems = Problems::from(problem);
                problems.extend(self.roll_back());
                Err(problems)
            }
        }
    }

    fn advance(&mut self) -> Result<(), Problem> {
        let (in_the_way, waiting) = self.contested_files();
        self.open_bdevs(|id| !waiting.contains(id))?;
        self.bind_sockets()?;
        self.update(&self.goal.declared.topology)?;

        self.warnings.extend(self.live.stop(&in_the_way));
        drop(self.take_bdevs(&in_the_way));
        self.open_bdevs(|id| waiting.contains(id))?;

        self.warnings.extend(self.live.stop(&self.leaving));
        self.retired = self.take_bdevs(&self.leaving);
        self.live.lock().bdevs.append(&mut self.fresh);
        self.switched = true;
        for (id, resource) in self.starting() {
            if let Resource::Blk(spec) = resource {
                let socket = self.sockets.remove(id);
                self.live.serve(id, spec, socket).map_err(|problem| problem.of(id))?;
            }
        }
        Ok(())
    }

    fn starting(&self) -> impl Iterator<Item = (&'a Id, &'a Resource)> + use<'a> {
        let resources = &self.goal.declared.topology.resources;
        self.plan.ids(Action::starts).map(move |id| (id, &resources[id]))
    }

    /// The old stacks that hold a file which a new bdev needs, and the new stacks that wait for it.
    fn contested_files(&self) -> (BTreeSet<Id>, BTreeSet<Id>) {
        let held: Vec<_> = (self.leaving.iter())
            .filter_map(|id| Some((id, self.live.lock().bdevs.get(id)?.file.clone()?)))
            .collect();
        let (mut holders, mut seekers) = (BTreeSet::new(), BTreeSet::new());
        for (id, resource) in self.starting() {
            let wanted = resource.claim().map(|claim| Identity::of(claim.path));
            for &(holder, _) in held.iter().filter(|(_, file)| Some(file) == wanted.as_ref()) {
                holders.insert(holder.clone());
                seekers.insert(id.clone());
            }
        }
        (self.old.with_users(&holders), self.goal.declared.topology.with_users(&seekers))
    }

    fn open_bdevs(&mut self, now: impl Fn(&Id) -> bool) -> Result<(), Problem> {
        for (id, resource) in self.starting().filter(|(id, _)| now(id)) {
            if let Resource::Bdev(spec) = resource {
                let open = self.live.open(spec, &self.fresh, self.goal.may_create(id));
                self.fresh.insert(id.clone(), open.map_err(|problem| problem.of(id))?);
            }
        }
        Ok(())
    }

    fn bind_sockets(&mut self) -> Result<(), Problem> {
        for (id, resource) in self.starting() {
            if let Resource::Blk(spec) = resource {
                let socket = socket_for(spec, &self.spare).map_err(|problem| problem.of(id))?;
                self.sockets.extend(socket.map(|socket| (id, socket)));
            }
        }
        Ok(())
    }

    /// Makes the changes that need nothing stopped.
    fn update(&self, topology: &Topology) -> Result<(), Problem> {
        if !self.plan.settings.is_empty() {
            self.live.tune(&topology.settings)?;
        }
        self.plan
            .ids(|action| action == Action::Update)
            .try_for_each(|id| self.set_access(topology, id))
    }

    fn set_access(&self, topology: &Topology, id: &Id) -> Result<(), Problem> {
        let socket = self.live.lock().devices.get(id).and_then(|device| device.socket.clone());
        let (Some(socket), Some(Resource::Blk(spec))) = (socket, topology.resources.get(id)) else {
            return Ok(());
        };
        spec.access().and_then(|access| socket.set_access(access)).map_err(|problem| problem.of(id))
    }

    fn take_bdevs<'i>(&self, ids: impl IntoIterator<Item = &'i Id>) -> BTreeMap<Id, OpenBdev> {
        ids.into_iter().filter_map(|id| self.live.lock().bdevs.remove_entry(id)).collect()
    }

    /// Returns what was running and could not be brought back.
    fn roll_back(mut self) -> Problems {
        if self.switched {
            self.warnings.extend(self.live.stop(self.plan.ids(Action::starts)));
            self.fresh = self.take_bdevs(self.plan.ids(Action::starts));
            self.live.lock().bdevs.append(&mut self.retired);
        }
        self.sockets.clear();
        for (id, mut open) in mem::take(&mut self.fresh) {
            if let Some(Err(error)) = open.opened.undo.take().map(|undo| undo()) {
                self.warnings.push(Problem::from_error(error).of(&id));
            }
        }
        if !self.plan.settings.is_empty() {
            self.warnings.note(self.live.tune(&self.old.settings));
        }
        self.live.revive(&self.leaving, &self.spare);
        for id in self.plan.ids(|action| action != Action::Create) {
            let restored = self.set_access(self.old, id);
            self.warnings.note(restored);
        }
        for warning in self.warnings {
            tracing::warn!("while rolling back: {warning}");
        }
        let inventory = self.live.lock();
        let lost = self.leaving.iter().filter(|id| !inventory.is_running(id)).filter_map(|id| {
            let reason = inventory.failures.get(id)?;
            let message = format!("it was stopped for this change and is now failed: {reason}");
            Some(Problem::from_error(message).of(id))
        });
        lost.collect()
    }
}
