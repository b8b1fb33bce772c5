//! The one path by which anything changes.
//!
//! | Step | Module |
//! |---|---|
//! | The topology that would satisfy the request | `request` |
//! | The locks, and the part of the topology that is concerned | `admission` |
//! | What must start, stop and be updated | `observe`, and `topology::plan` |
//! | Whether the host allows that | `preflight` |
//! | What it would destroy or disconnect | `impact` |
//! | Doing it, or taking it back | `transaction` |

mod admission;
mod consent;
mod demo;
mod impact;
mod known;
mod observe;
mod preflight;
mod reopen;
mod request;
mod transaction;

use std::collections::{BTreeMap, BTreeSet};

use control_api::{Action, Change, DAEMON, Outcome};

use self::admission::{Admitted, Pass};
pub use self::consent::Consent;
use self::request::Goal;
pub use self::request::Request;
use self::transaction::Transaction;
use crate::topology::plan::{Observed, Plan, plan};
use crate::topology::{Id, Problem, Problems, Topology, host};
use crate::{ChangeError, KeptSockets, Session};

/// How a [`Request`] is to be carried out.
#[derive(Clone, Debug, Default)]
pub struct ChangeOptions {
    /// Check and plan, and change nothing.
    pub dry_run: bool,
    /// Go ahead even if a VM is disconnected.
    pub force: bool,
    /// The resources whose stored data may be destroyed or replaced.
    pub consent: Consent,
}

impl ChangeOptions {
    /// The options that only check and plan.
    pub fn dry_run() -> Self {
        Self { dry_run: true, ..Self::default() }
    }
}

impl Session {
    /// Carries out a request entirely and saves the result, or leaves everything as it was. The
    /// session keeps the locks that this takes.
    pub fn change(
        &mut self,
        request: Request,
        options: ChangeOptions,
    ) -> Result<Outcome, ChangeError> {
        let (mut outcome, has_rest) = self.run_pass(&request, &options, Pass::First)?;
        if has_rest && matches!(request, Request::Apply { .. }) {
            let options = ChangeOptions { force: options.force, ..ChangeOptions::default() };
            match self.run_pass(&request, &options, Pass::Rest) {
                Ok((Outcome { mut changes, mut warnings, .. }, _)) => {
                    warnings.retain(|it| !outcome.warnings.contains(it));
                    outcome.changes.append(&mut changes);
                    outcome.warnings.append(&mut warnings);
                }
                Err(ChangeError::Invalid(problems) | ChangeError::Refused(problems)) => {
                    outcome.warnings.extend(problems);
                }
            }
        }
        Ok(outcome)
    }

    fn run_pass(
        &self,
        request: &Request,
        options: &ChangeOptions,
        pass: Pass,
    ) -> Result<(Outcome, bool), ChangeError> {
        let admitted = self.admit(request, options, pass)?;
        let has_rest = admitted.has_rest;
        let outcome = self.execute(admitted, options);
        self.locks.clear_pending(self.owner);
        Ok((outcome?, has_rest))
    }

    fn execute(&self, mut change: Admitted, options: &ChangeOptions) -> Result<Outcome, Problems> {
        let absent = observe::set_aside_absent(self, &mut change.goal, &change.exclusive);
        let Admitted { current, goal, .. } = &mut change;
        goal.find_pinned_files(&self.pins);
        let (mut stale, unreachable) = observe::to_rebind(self, &goal.named, options.force);
        let is_placeholder =
            |id: &&Id| self.instance(id).is_some_and(|it| it.running.is_placeholder());
        let is_forced = options.force && goal.is_single;
        let may_restart =
            |id: &&Id| is_forced || goal.erased.contains(id) || goal.adopted.contains(id);
        stale.extend(goal.named.iter().filter(may_restart).filter(is_placeholder).cloned());
        let plan = self.plan(current, goal, stale);
        // A `--force` that a VM calls for is no consent to format anything.
        let disconnects = plan.ids(Action::stops).any(|id| self.is_connected(id));
        // With `set`, it only restarts an array.
        let sets_array = goal.declared.topology.resources.iter().any(|(id, it)| {
            goal.named.contains(id) && current.resources.contains_key(id) && it.rebuilds_bases()
        });
        goal.force = is_forced && !disconnects && !sets_array;
        self.preflight(&change, &plan)?;

        let (harms, mut warnings) = impact::judge(self, &change, &plan, options.force);
        let starts = plan.ids(Action::starts);
        warnings.extend(unreachable);
        warnings.extend(host::warnings(&change.goal.declared.topology, starts));
        warnings.extend(absent.values().flatten().cloned());
        warnings.append(&mut change.warnings);
        let mut outcome = Outcome { changes: changes(&plan), warnings, job: None };
        if options.dry_run {
            outcome.warnings.extend(harms);
            return Ok(outcome);
        }
        Problems::from_iter(harms).or(())?;

        let sizes = self.sizes(&change.goal.named);
        let unstarted: Vec<_> = (change.current.resources.keys())
            .filter(|id| !change.exclusive.contains(id) && !self.is_running(id))
            .collect();
        let carried_out = self.carry_out(&change, &plan).map_err(|mut problems| {
            problems.extend(absent.values().flatten().cloned());
            problems
        });
        outcome.warnings.extend(carried_out?);
        // The supervisor may have started a base meanwhile, and did not know of its new users.
        self.supervisor.tell_users(unstarted.into_iter().filter(|id| self.is_running(id)).cloned());
        for id in plan.ids(|action| action == Action::Delete) {
            let removed = change.current.resources.get(id).map_or(Ok(()), |it| it.remove());
            outcome.warnings.extend(removed.err().map(|problem| problem.of(id)));
        }
        let planned: BTreeSet<_> = plan.ids(|_| true).collect();
        let mut grown = self.sizes(&change.goal.named);
        grown.retain(|id, size| !planned.contains(id) && sizes.get(id) != Some(size));
        let size = ["size".to_owned()];
        outcome.changes.extend(grown.keys().map(|id| Change::new(Action::Update, id, &size)));
        self.retry_failed(&change, &plan, absent.into_keys(), &mut outcome);
        outcome.changes.iter().for_each(|change| tracing::info!("{change}"));
        outcome.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(outcome)
    }

    /// Starts what had failed for want of something that the change has started, and what it named
    /// but could go ahead without.
    fn retry_failed(
        &self,
        change: &Admitted,
        plan: &Plan,
        absent: impl Iterator<Item = Id>,
        outcome: &mut Outcome,
    ) {
        let Goal { declared, users, .. } = &change.goal;
        let mut retried = users.above(&plan.ids(Action::starts).cloned().collect());
        retried.extend(absent.chain(users.above(&change.unchanged_failures)));
        // What still waits for a base is left to the supervisor, or it would fail for want of that.
        let is_waiting =
            |id: &Id| !change.exclusive.contains(id) && self.supervisor.is_starting(id);
        let waiting = declared.topology.resources.keys().filter(|id| is_waiting(id)).cloned();
        let retried = &retried - &users.above(&waiting.collect());

        let started = self.restart(&retried, &KeptSockets::new());
        let above = users.above(&started.iter().cloned().collect());
        outcome
            .warnings
            .extend(self.adjust(&declared.topology, &above, |it, cx| it.update(cx)).err());
        outcome.changes.extend(started.iter().map(|id| Change::new(Action::Create, id, &[])));
        let still_failed = change.unchanged_failures.iter().filter(|id| !self.is_running(id));
        outcome.warnings.extend(still_failed.map(|id| self.why_not_running(id).of(id)));
    }

    fn sizes<'a>(&self, ids: &'a BTreeSet<Id>) -> BTreeMap<&'a Id, u64> {
        ids.iter().filter_map(|id| Some((id, self.shape(id)?.size()))).collect()
    }

    /// Plans from what really runs. What has failed is created again if the request needs it, and
    /// is otherwise left alone.
    fn plan(&self, current: &Topology, goal: &Goal, stale: BTreeSet<Id>) -> Plan {
        let desired = &goal.declared.topology;
        let adaptable = observe::adaptable(self, current, desired);
        let drifted = observe::drifted(goal);
        let needed = desired.with_needs(&(&goal.named | &goal.wanted));
        let inventory = self.inventory();
        let mut from =
            current.filtered(|id| inventory.is_running(id) || !desired.resources.contains_key(id));
        if goal.names_cores && inventory.cores_failure.is_some() {
            from.settings.cores = None;
        }
        let to = desired.filtered(|id| inventory.is_running(id) || needed.contains(id));
        drop(inventory);
        plan(&from, &to, &Observed { stale, adaptable, drifted })
    }

    fn carry_out(&self, change: &Admitted, plan: &Plan) -> Result<Problems, Problems> {
        self.saved.stage(self, self.owner, &change.delta).map_err(Problem::from_error)?;
        let carried_out = Transaction::new(self, change, plan).run(|| {
            let saved =
                self.pins.save().and_then(|()| self.saved.commit(self, self.owner, &change.delta));
            saved.map_err(Problem::from_error)?;
            let mut inventory = self.inventory();
            plan.ids(|_| true).for_each(|id| drop(inventory.failures.remove(id)));
            for id in plan.ids(|action| action == Action::Delete) {
                inventory.claims.remove(id);
                self.pins.forget(id);
            }
            drop(inventory);
            // A pin that stays belongs to nothing that is declared, and is replaced by the next.
            let _ = self.pins.save();
            Ok(())
        });
        carried_out.inspect_err(|_| self.saved.discard(self.owner))
    }
}

fn changes(plan: &Plan) -> Vec<Change> {
    let settings =
        (!plan.settings.is_empty()).then(|| Change::new(Action::Update, DAEMON, &plan.settings));
    let steps = plan.steps.iter().map(|step| Change::new(step.action, &step.id, &step.keys));
    settings.into_iter().chain(steps).collect()
}
