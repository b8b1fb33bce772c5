//! The one path by which anything changes: request, goal, plan, checks, transaction, saved state.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bdev::Info;

use super::consent::Consent;
use super::live::{Live, Spare, check_cores, check_own_cores, end};
use super::report::{Change, Outcome};
use super::reporter::Reporter;
use super::request::{ChangeError, Declared, Goal, Request};
use super::state::{Staged, StateDir};
use super::transaction::Transaction;
use super::upgrade::Office;
use super::upgrade::stand_by::Departure;
use super::{guard, observe, service};
use crate::resources::bdev::file;
use crate::resources::{Context, Running};
use crate::topology::host::{self, Standing};
use crate::topology::plan::{Action, Observed, Plan, plan};
use crate::topology::{Id, Problem, Problems, Topology};

#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    /// Check and plan, and change nothing.
    pub(crate) dry_run: bool,
    /// Go ahead even if a VM is disconnected.
    pub(crate) force: bool,
    pub(crate) consent: Consent,
    /// The daemon is starting. What is as it was saved is left to be restored, and fails alone.
    pub(crate) is_start: bool,
}

impl Options {
    pub(crate) fn dry_run() -> Self {
        Self { dry_run: true, ..Self::default() }
    }
}

pub(crate) struct Engine {
    pub(crate) live: Arc<Live>,
    /// Declared before `state`, so that the control socket is gone by the time the lock is.
    pub(super) office: Office,
    pub(super) state: StateDir,
    stopped: bool,
}

impl Engine {
    /// Runs none of what `live` declares until [`Self::restore`].
    pub(super) fn new(live: Live, state: StateDir, office: Office) -> Self {
        Self { live: Reporter::share(live), office, state, stopped: false }
    }

    /// Fails once this process is on its way out.
    pub(super) fn check_in_office(&self) -> Result<(), Problem> {
        match self.office.departure {
            Some(_) => Err(Problem::new("the daemon has just been upgraded", "try again")),
            None if self.stopped => {
                Err(Problem::new("the daemon is stopping", "start it again first"))
            }
            None => Ok(()),
        }
    }

    /// A successor has all that ran here.
    pub(super) fn vacate(&mut self, departure: Departure) {
        self.office.departure = Some(departure);
        self.office.vacated.take().map(|vacated| vacated.send(()));
    }

    /// Starts whatever is declared and has not been tried yet.
    pub(super) fn restore(&mut self) {
        let inventory = self.live.lock();
        let untried = (inventory.declared.topology.resources.keys())
            .filter(|id| !inventory.failures.contains_key(id))
            .cloned()
            .collect();
        let cores_failure = inventory.cores_failure.clone();
        drop(inventory);
        if let Some(failure) = cores_failure {
            tracing::error!("not all of the saved cores are in use: {failure}");
        }
        self.revive(&untried);
    }

    /// Tries again what failed for a cause that may pass, and what stands on it. Returns whether
    /// any still does.
    pub(super) fn retry(&mut self) -> bool {
        let mut inventory = self.live.lock();
        let mut failed = std::mem::take(&mut inventory.to_retry);
        failed.retain(|id| inventory.failures.contains_key(id));
        let wanted = inventory.declared.topology.with_users(&failed);
        drop(inventory);
        if self.check_in_office().is_ok() {
            self.revive(&wanted).iter().for_each(|id| tracing::info!("{id} has started"));
        }
        !self.live.lock().to_retry.is_empty()
    }

    fn revive(&self, ids: &BTreeSet<Id>) -> BTreeSet<Id> {
        let revived: BTreeSet<_> = self.live.revive(ids, &Spare::new()).into_iter().collect();
        // Some may have started without a base that is back now.
        let topology = self.live.lock().declared.topology.clone();
        let users = &topology.with_users(&revived) - &revived;
        if let Err(problem) = self.live.adjust(&topology, &users, |r, cx| r.update(cx)) {
            tracing::warn!("{problem}");
        }
        revived
    }

    pub(crate) fn change(
        &mut self,
        request: Request,
        options: Options,
    ) -> Result<Outcome, ChangeError> {
        self.check_in_office()?;
        let current = self.live.lock().declared.clone();
        let mut goal = request.goal(&current)?;
        goal.erased = Consent::resolve("erase", &options.consent.erase, &current.topology, &goal)?;
        goal.adopted = Consent::resolve("adopt", &options.consent.adopt, &current.topology, &goal)?;
        if options.is_start {
            goal.leave_unchanged(&current.topology);
        }
        let topologies = (&current.topology, &goal.declared.topology);
        goal.adopted.extend(file::files_under(topologies.1, &goal.adopted));
        goal.saved_files = file::with_saved_files(topologies, &goal.named, &self.live.pins);
        let absent = observe::set_aside_absent(&self.live, &mut goal);
        let (mut stale, unreachable) = observe::to_rebind(&self.live, &goal.named, options.force);
        let is_stand_in =
            |id: &&Id| self.live.instance(id).is_some_and(|it| it.running.is_stand_in());
        let is_forced = options.force && goal.is_single;
        let may_restart =
            |id: &&Id| is_forced || goal.erased.contains(id) || goal.adopted.contains(id);
        stale.extend(goal.named.iter().filter(may_restart).filter(is_stand_in).cloned());
        let plan = self.plan(&current.topology, &goal, stale);
        // A `--force` that a VM calls for is no consent to format anything.
        let disconnects = plan.ids(Action::stops).any(|id| self.live.is_connected(id));
        // With `set`, it only restarts an array.
        let sets_array = goal.declared.topology.resources.iter().any(|(id, it)| {
            let is_set = goal.named.contains(id) && current.topology.resources.contains_key(id);
            is_set && it.kind() == Some("raid")
        });
        goal.force = is_forced && !disconnects && !sets_array;
        self.survey(&goal, &plan)?;
        let costs = guard::assess(&self.live, &current.topology, &goal, &plan);
        let mut harms = if options.force { Vec::new() } else { costs.harms };
        let mut outcome = Outcome { changes: Change::of(&plan), warnings: Vec::new() };
        for loss in costs.losses {
            let needs_no_erase = goal.is_about(&loss.id) || current.demo.contains(&loss.id);
            match goal.erased.contains(&loss.id)
                || needs_no_erase && (options.force || loss.is_deletion)
            {
                true => outcome.warnings.push(loss.warning()),
                false => harms.push(loss.refusal()),
            }
        }
        outcome.warnings.extend(guard::erasures(&goal, &plan));
        outcome.warnings.extend(unreachable);
        outcome.warnings.extend(host::cautions(&goal.declared.topology, plan.ids(Action::starts)));
        outcome.warnings.extend(absent.values().flatten().cloned());
        if options.dry_run {
            outcome.warnings.extend(harms);
            return Ok(outcome);
        }
        Problems::from_iter(harms).or(())?;

        let sizes = self.sizes(&goal.named);
        let carried_out = self.carry_out(&current, &goal, &plan).map_err(|mut problems| {
            problems.extend(absent.values().flatten().cloned());
            problems
        });
        outcome.warnings.extend(carried_out?);
        for id in plan.ids(|action| action == Action::Delete) {
            let removed = current.topology.resources.get(id).map_or(Ok(()), |it| it.remove());
            outcome.warnings.extend(removed.err().map(|problem| problem.of(id)));
        }
        let planned: BTreeSet<_> = plan.ids(|_| true).collect();
        let mut grown = self.sizes(&goal.named);
        grown.retain(|id, size| !planned.contains(id) && sizes.get(id) != Some(size));
        outcome
            .changes
            .extend(grown.keys().map(|id| Change::new(Action::Update, id, &["size".into()])));
        let users = goal.declared.topology.with_users(&plan.ids(Action::starts).cloned().collect());
        let retried = users.into_iter().chain(absent.into_keys()).collect();
        let revived = self.live.revive(&retried, &Spare::new());
        let (topology, returned) = (&goal.declared.topology, revived.iter().cloned().collect());
        let told =
            self.live.adjust(topology, &topology.with_users(&returned), |r, cx| r.update(cx));
        outcome.warnings.extend(told.err());
        outcome.changes.extend(revived.iter().map(|id| Change::new(Action::Create, id, &[])));
        outcome.changes.iter().for_each(|change| tracing::info!("{change}"));
        outcome.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(outcome)
    }

    fn shape(&self, id: &Id) -> Option<Info> {
        Some(self.live.instance(id)?.running.bdev()?.info())
    }

    fn sizes<'a>(&self, ids: &'a BTreeSet<Id>) -> BTreeMap<&'a Id, u64> {
        ids.iter().filter_map(|id| Some((id, self.shape(id)?.size()))).collect()
    }

    /// Plans from what really runs. What has failed is created again if the request needs it, and
    /// is otherwise left alone.
    fn plan(&self, current: &Topology, goal: &Goal, stale: BTreeSet<Id>) -> Plan {
        let desired = &goal.declared.topology;
        let adaptable = observe::adaptable(&self.live, current, desired);
        let drifted = observe::drifted(goal);
        let needed = desired.with_needs(&(&goal.named | &goal.wanted));
        let inventory = self.live.lock();
        let mut from =
            current.filtered(|id| inventory.is_running(id) || !desired.resources.contains_key(id));
        if goal.names_cores && inventory.cores_failure.is_some() {
            from.settings.cores = None;
        }
        let to = desired.filtered(|id| inventory.is_running(id) || needed.contains(id));
        plan(&from, &to, &Observed { stale, adaptable, drifted })
    }

    fn survey(&self, goal: &Goal, plan: &Plan) -> Result<(), Problems> {
        let desired = &goal.declared.topology;
        let actions: BTreeMap<_, _> =
            plan.steps.iter().map(|step| (&step.id, step.action)).collect();
        let unadopted = &goal.named - &goal.adopted;
        let mut problems = file::check_new_paths(desired, &unadopted, &self.live.pins);
        if goal.names_cores {
            problems.note(check_cores(&desired.settings));
        }
        for (id, resource) in desired.resources.iter().filter(|(id, _)| goal.named.contains(id)) {
            let checked = resource.cores().map(|cpus| check_own_cores(cpus, &desired.settings));
            problems.note(checked.unwrap_or(Ok(())).map_err(|problem| problem.of(id)));
        }
        problems.note(host::survey(desired, |id| match actions.get(id) {
            None => Standing::Settled(self.shape(id)),
            Some(action) => Standing::Pending {
                intent: goal.intent(id),
                running: self.shape(id).filter(|_| !action.starts()),
            },
        }));
        for id in plan.ids(Action::starts) {
            let resource = &desired.resources[id];
            let (intent, stack) = (goal.intent(id), desired.stack(id));
            let mut cx = Context { intent, stack, ..self.live.context(id, resource) };
            cx.instances.retain(|it, _| it == id || !actions.get(it).is_some_and(|it| it.stops()));
            problems.note(resource.check_start(&cx).map_err(|problem| problem.of(id)));
        }
        let updated = plan.ids(|action| action == Action::Update).cloned().collect();
        problems.note(self.live.adjust(desired, &updated, |r, cx| r.check_update(cx)));
        problems.or(())
    }

    fn carry_out(
        &self,
        current: &Declared,
        goal: &Goal,
        plan: &Plan,
    ) -> Result<Problems, Problems> {
        let (before, after) = (current.saved(), goal.declared.saved());
        let staged = (before != after).then(|| self.state.stage(&after));
        let staged = staged.transpose().map_err(Problem::from_error)?;
        Transaction::new(&self.live, &current.topology, goal, plan).run(|| {
            let committed =
                self.live.pins.save().and_then(|()| staged.map_or(Ok(()), Staged::commit));
            committed.map_err(Problem::from_error)?;
            plan.ids(|action| action == Action::Delete).for_each(|id| self.live.pins.forget(id));
            // A pin that stays belongs to nothing that is declared, and is replaced by the next.
            let _ = self.live.pins.save();
            let mut inventory = self.live.lock();
            inventory.declared = goal.declared.clone();
            for step in &plan.steps {
                inventory.failures.remove(&step.id);
            }
            Ok(())
        })
    }

    /// Stops everything, and refuses changes from now on. Fails if a flush did.
    pub(super) fn stop(&mut self) -> Result<(), Problems> {
        if self.office.departure.is_some() {
            return Ok(());
        }
        self.stopped = true;
        service::stopping();
        let topology = self.live.lock().declared.topology.clone();
        let problems =
            end(self.live.take(topology.resources.keys()), &topology, Running::shut_down);
        super::lingering::finish();
        problems.or(())
    }
}
