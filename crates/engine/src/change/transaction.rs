//! Carries out a plan entirely, or leaves things as they were.
//!
//! All that can be made beside the old is made first, so nearly every failure comes before any VM
//! is disturbed. Old sockets and bases are kept until the change is saved, and with them a RAM
//! disk's contents. The exception is storage that the new topology opens again: it admits one
//! holder, so the old one is closed first and a rollback reopens it. Likewise, bytes that change
//! hands are let go of by their old writer before the new one has them.
//!
//! Growth cannot be undone. It comes last, unless something new stands on what grows.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;

use control_api::Action;

use super::admission::Admitted;
use super::request::Goal;
use crate::lifecycle::{Start, bases_first, socket_for};
use crate::topology::host::Identity;
use crate::topology::plan::Plan;
use crate::topology::{Id, Problem, Problems, Resource, Topology};
use crate::workers::{Next, Steps};
use crate::{Engine, Instances, KeptSockets, Running, Socket};

pub(super) struct Transaction<'a> {
    engine: &'a Engine,
    old: &'a Topology,
    new: &'a Topology,
    goal: &'a Goal,
    plan: &'a Plan,
    exclusive: &'a BTreeSet<Id>,
    /// The running resources that have to stop.
    leaving: BTreeSet<Id>,
    /// The resources that keep running, and are updated or stand on one that is.
    touched: BTreeSet<Id>,
    kept: KeptSockets,
    /// The sockets of the devices that are starting.
    sockets: BTreeMap<&'a Id, Arc<Socket>>,
    /// Bases that are open and not yet in the inventory.
    fresh: Instances,
    /// Bases that are no longer in the inventory and not yet closed.
    retired: Instances,
    /// Whether `fresh` has taken the place of `retired`.
    switched: bool,
    warnings: Problems,
}

fn is_device(id: &Id) -> bool {
    id.section.is_device()
}

/// Whether `resource` writes to some bytes of its bases by itself, with no guest asking.
fn occupies_bases(resource: &Resource) -> bool {
    resource.keeps_state_on_bases() && resource.bases().iter().any(|used| !used.bytes.is_empty())
}

impl<'a> Transaction<'a> {
    pub(super) fn new(engine: &'a Engine, change: &'a Admitted, plan: &'a Plan) -> Self {
        let Admitted { current: old, goal, exclusive, .. } = change;
        let (inventory, new) = (engine.inventory(), &goal.declared.topology);
        let leaving: BTreeSet<_> =
            plan.ids(Action::stops).filter(|id| inventory.is_running(id)).cloned().collect();
        let kept = leaving.iter().filter_map(|id| inventory.running.get(id)?.socket.clone());
        let mut touched = new.with_users(&plan.ids(|a| a == Action::Update).cloned().collect());
        touched.retain(|id| inventory.is_running(id) && !leaving.contains(id));
        Self {
            engine,
            old,
            new,
            goal,
            plan,
            exclusive,
            kept: kept.map(|socket| (socket.identity(), socket)).collect(),
            leaving,
            touched,
            sockets: BTreeMap::new(),
            fresh: Instances::new(),
            retired: Instances::new(),
            switched: false,
            warnings: Problems::default(),
        }
    }

    /// Makes the change, with `commit` as its last step. Returns its warnings.
    pub(super) fn run(
        mut self,
        commit: impl FnOnce() -> Result<(), Problem>,
    ) -> Result<Problems, Problems> {
        let (engine, supervisor) = (self.engine, &self.engine.supervisor);
        let is_scheduled = |id: &&Id| supervisor.is_starting(id) || supervisor.will_retry(id);
        let scheduled: Vec<_> = self.plan.ids(Action::starts).filter(is_scheduled).collect();
        let pins = self.engine.pins.hold(self.exclusive);
        match self.advance().map(|()| self.engine.pins.accept(&pins)).and_then(|()| commit()) {
            Ok(()) => {
                self.warnings.extend(self.engine.end_or_detach(
                    self.retired,
                    self.old,
                    Running::stop,
                ));
                Ok(self.warnings)
            }
            Err(problem) => {
                self.engine.pins.restore(pins);
                let mut problems = Problems::from(problem);
                let has_switched = self.switched;
                problems.extend(self.roll_back());
                if has_switched {
                    // The supervisor forgets a resource that it sees running, however briefly.
                    engine.restore(scheduled.into_iter().cloned());
                }
                Err(problems)
            }
        }
    }

    fn advance(&mut self) -> Result<(), Problem> {
        self.bind_sockets()?;
        let new_bases = self.plan.ids(Action::starts).filter(|id| !is_device(id)).cloned();
        self.grow(&(&self.new.with_bases(&new_bases.collect()) & &self.touched))?;
        let (in_the_way, waiting) = self.contested();
        self.start_bases(|id| !waiting.contains(id))?;
        self.tune(self.new)?;

        self.release(self.new);
        self.stop(&in_the_way);
        self.start_bases(|id| waiting.contains(id))?;

        self.stop(&self.leaving.iter().filter(|id| is_device(id)).cloned().collect());
        self.stop(&self.evicted());
        self.retired = self.engine.take(&self.leaving);
        self.engine.inventory().running.extend(mem::take(&mut self.fresh));
        self.switched = true;
        self.update(self.new)?;
        let devices = self.start(is_device);
        self.engine.inventory().running.extend(mem::take(&mut self.fresh));
        devices?;
        // A named resource may have had its file grown from outside.
        self.grow(&(&self.goal.users.above(&self.goal.named) | &self.touched))
    }

    fn starting(&self) -> impl Iterator<Item = (&'a Id, &'a Resource)> + use<'a> {
        let resources = &self.new.resources;
        self.plan.ids(Action::starts).map(move |id| (id, &resources[id]))
    }

    /// The old stacks that hold storage which a new base needs, and the new stacks that wait for it.
    fn contested(&self) -> (BTreeSet<Id>, BTreeSet<Id>) {
        let held: Vec<_> = (self.leaving.iter())
            .filter_map(|id| Some((id, self.engine.instance(id)?.file.clone()?)))
            .collect();
        let (mut holders, mut seekers) = (BTreeSet::new(), BTreeSet::new());
        let released = self.released();
        let is_any_freed = !self.leaving.is_empty() || !released.is_empty();
        for (id, resource) in self.starting().filter(|_| is_any_freed) {
            let wanted = resource.claim().map(|claim| Identity::of(claim.path));
            let same_file = held.iter().filter(|(_, file)| Some(file) == wanted.as_ref());
            let mut rivals: BTreeSet<_> = same_file.map(|&(holder, _)| holder.clone()).collect();
            if self.leaving.contains(id) && self.follows_itself(id, resource) {
                rivals.insert(id.clone());
            }
            if resource.keeps_state_on_bases() || self.goal.options(id).erase {
                let staying = &self.new.with_bases(&[id.clone()].into()) - &self.leaving;
                rivals.extend(&self.old.with_users(&staying) & &self.leaving);
                if occupies_bases(resource) && !staying.is_disjoint(&released) {
                    seekers.insert(id.clone());
                }
            }
            if !rivals.is_empty() {
                holders.append(&mut rivals);
                seekers.insert(id.clone());
            }
        }
        (&self.old.with_users(&holders) & &self.leaving, self.goal.users.above(&seekers))
    }

    /// Whether a resource that is replaced must stop before it starts anew, although no file or
    /// base says so. Two paths to one server's disk cannot be told from two disks, and an adopted
    /// copy of a pool or an array needs the lease record that the original has open.
    fn follows_itself(&self, id: &Id, resource: &Resource) -> bool {
        let is_on_server = || self.new.stack(id).resources.values().any(|it| it.is_remote());
        resource.is_remote()
            || resource.keeps_state_on_bases() && (self.goal.options(id).adopt || is_on_server())
    }

    /// The bases that something which keeps running stops using, and all that is under them.
    fn released(&self) -> BTreeSet<Id> {
        let bases = |topology: &Topology, id| -> BTreeSet<_> {
            let uses = topology.resources.get(id).map(|resource| resource.uses());
            uses.into_iter().flatten().map(|used| used.base).collect()
        };
        let dropped =
            self.touched.iter().flat_map(|id| &bases(self.old, id) - &bases(self.new, id));
        self.old.with_bases(&dropped.collect())
    }

    /// The old stacks that would write, as they stop, to storage that is by then put to a new use.
    fn evicted(&self) -> BTreeSet<Id> {
        let changed = self.plan.ids(|action| action != Action::Delete).cloned().collect();
        let wanted = &self.new.with_bases(&changed) - &self.leaving;
        let mut occupiers = &self.old.with_users(&wanted) & &self.leaving;
        occupiers.retain(|id| self.old.resources.get(id).is_some_and(occupies_bases));
        &self.old.with_users(&occupiers) & &self.leaving
    }

    /// Has all that keeps running let go of what it does not use in `topology`.
    fn release(&mut self, topology: &Topology) {
        for (id, resource) in
            self.touched.iter().filter_map(|id| topology.resources.get_key_value(id))
        {
            let released = resource.release(&self.engine.context(id, resource));
            self.warnings.note(released.map_err(|problem| problem.of(id)));
        }
    }

    fn update(&self, topology: &Topology) -> Result<(), Problem> {
        self.engine.adjust(topology, &self.touched, |resource, cx| resource.update(cx))
    }

    fn start_bases(&mut self, now: impl Fn(&Id) -> bool) -> Result<(), Problem> {
        // Erasing cannot be undone, so whatever can fail without it goes first.
        let erasing = self.goal.users.above(&self.goal.erased);
        self.start(|id| !is_device(id) && now(id) && !erasing.contains(id))?;
        self.start(|id| !is_device(id) && now(id) && erasing.contains(id))
    }

    /// Starts the chosen resources side by side, into `fresh`. Those on one base go in the plan's
    /// order, so that it is always the same one that finds the base full.
    fn start(&mut self, is_chosen: impl Fn(&Id) -> bool) -> Result<(), Problem> {
        let ids: Vec<_> = self.plan.ids(Action::starts).filter(|id| is_chosen(id)).collect();
        let (mut order, mut last_user) = (bases_first(&ids, self.new), BTreeMap::new());
        for (step, id) in ids.iter().enumerate() {
            let bases = self.new.resources[id].bases().iter();
            let earlier = bases.filter_map(|used| last_user.insert(&used.base, step));
            order.extend(earlier.filter(|&earlier| earlier != step).map(|earlier| (earlier, step)));
        }
        let mut steps = Steps::new(&self.engine.workers, ids.len(), order);
        let mut failures = BTreeMap::new();
        while let Some(next) = steps.next() {
            match next {
                Next::Ready(step) if !failures.is_empty() => steps.skip(step),
                Next::Ready(step) => {
                    let (engine, start) = (self.engine.share(), self.prepare(ids[step]));
                    steps.run(step, move || engine.start(start));
                }
                Next::Done(step, Ok(instance)) => {
                    _ = self.fresh.insert(ids[step].clone(), instance)
                }
                Next::Done(step, Err(problem)) => _ = failures.insert(step, problem.of(ids[step])),
            }
        }
        failures.into_values().next().map_or(Ok(()), Err)
    }

    fn prepare(&mut self, id: &Id) -> Start {
        let bases = self.new.resources[id].bases().iter().map(|used| &used.base);
        Start {
            id: id.clone(),
            stack: self.new.stack(id),
            fresh: bases.filter_map(|id| Some((id.clone(), self.fresh.get(id)?.clone()))).collect(),
            options: self.goal.options(id),
            socket: self.sockets.remove(id),
        }
    }

    fn bind_sockets(&mut self) -> Result<(), Problem> {
        for (id, resource) in self.starting() {
            let socket = socket_for(resource, &self.kept).map_err(|problem| problem.of(id))?;
            self.sockets.extend(socket.map(|socket| (id, socket)));
        }
        Ok(())
    }

    fn grow(&self, ids: &BTreeSet<Id>) -> Result<(), Problem> {
        self.engine.adjust(self.new, ids, |resource, cx| resource.grow(cx))
    }

    fn stop(&mut self, ids: &BTreeSet<Id>) {
        self.warnings.extend(self.engine.end_or_detach(
            self.engine.take(ids),
            self.old,
            Running::stop,
        ));
    }

    /// Changes the cores, and who may use the sockets that stay.
    fn tune(&self, topology: &Topology) -> Result<(), Problem> {
        if !self.plan.settings.is_empty() {
            self.engine.tune(&topology.settings)?;
        }
        let changes_access = |key: &String| key.starts_with("socket_");
        let mut steps = self.plan.steps.iter().filter(|step| step.action == Action::Update);
        steps.try_for_each(|step| match step.keys.iter().any(changes_access) {
            true => self.set_access(topology, &step.id),
            false => Ok(()),
        })
    }

    fn set_access(&self, topology: &Topology, id: &Id) -> Result<(), Problem> {
        let socket = self.engine.instance(id).and_then(|device| device.socket.clone());
        let keys = topology.resources.get(id).and_then(|resource| resource.socket());
        let Some((socket, keys)) = socket.zip(keys) else { return Ok(()) };
        keys.access().and_then(|access| socket.set_access(access)).map_err(|problem| problem.of(id))
    }

    /// Returns what was running and could not be brought back.
    fn roll_back(mut self) -> Problems {
        if self.switched {
            self.release(self.old);
            self.fresh = self.engine.take(self.plan.ids(Action::starts));
            let devices = self.fresh.extract_if(.., |id, _| is_device(id)).collect();
            self.warnings.extend(self.engine.end_or_detach(devices, self.new, Running::undo));
            self.engine.inventory().running.extend(mem::take(&mut self.retired));
            // To let go of the fresh bases. What fails for want of an old one is tried again below.
            let _ = self.update(self.old);
        }
        self.sockets.clear();
        self.warnings.extend(self.engine.end_or_detach(
            mem::take(&mut self.fresh),
            self.new,
            Running::undo,
        ));
        if !self.plan.settings.is_empty() {
            self.warnings.note(self.engine.tune(&self.old.settings));
        }
        self.engine.restart(&self.leaving, &self.kept);
        self.warnings.note(self.update(self.old));
        for id in self.plan.ids(|action| action != Action::Create) {
            let restored = self.set_access(self.old, id);
            self.warnings.note(restored);
        }
        for warning in self.warnings {
            tracing::warn!("while rolling back: {warning}");
        }
        self.engine.pins.save_or_warn();
        let inventory = self.engine.inventory();
        let lost = self.leaving.iter().filter(|id| !inventory.is_running(id)).filter_map(|id| {
            let reason = inventory.failures.get(id)?;
            let message = format!("it was stopped for this change and is now failed: {reason}");
            Some(Problem::from_error(message).of(id))
        });
        lost.collect()
    }
}
