//! The one path by which anything changes: request, goal, plan, checks, transaction, saved state.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::live::{Live, Spare, check_cores};
use super::report::{Change, Outcome};
use super::request::{ChangeError, Declared, Goal, Request};
use super::state::StateDir;
use super::transaction::Transaction;
use super::{guard, observe};
use crate::topology::host::{self, Standing};
use crate::topology::plan::{Action, Observed, Plan, plan};
use crate::topology::{Id, Problem, Problems, Topology};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Options {
    /// Check and plan, and change nothing.
    pub(super) dry_run: bool,
    /// Go ahead even if a VM is disconnected or data is dropped as a side effect.
    pub(super) force: bool,
}

pub(super) struct Engine {
    pub(super) live: Arc<Live>,
    state: StateDir,
    stopped: bool,
}

impl Engine {
    /// Knows `saved`, and runs none of it until [`Self::restore`].
    pub(super) fn new(state: StateDir, saved: Topology) -> Result<Self, Problem> {
        let live = Live::new(Declared { topology: saved, demo: BTreeSet::new() })?;
        Ok(Self { live: Arc::new(live), state, stopped: false })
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
        self.live.revive(&untried, &Spare::new());
    }

    pub(super) fn change(
        &mut self,
        request: Request,
        options: Options,
    ) -> Result<Outcome, ChangeError> {
        if self.stopped {
            return Err(Problem::new("the daemon is stopping", "start it again first").into());
        }
        let current = self.live.lock().declared.clone();
        let goal = request.goal(&current)?;
        let (stale, unreachable) = observe::to_rebind(&self.live, &goal.named, options.force);
        let plan = self.plan(&current.topology, &goal, stale);
        self.survey(&goal, &plan)?;
        let costs = guard::assess(&self.live, &current.topology, &goal, &plan);
        let harms = if options.force { Vec::new() } else { costs.harms };
        let mut outcome = Outcome { changes: Change::of(&plan), warnings: costs.warnings };
        outcome.warnings.extend(unreachable);
        if options.dry_run {
            outcome.warnings.extend(harms);
            return Ok(outcome);
        }
        Problems::from_iter(harms).or(())?;

        outcome.warnings.extend(self.carry_out(&current, &goal, &plan)?);
        let users = goal.declared.topology.with_users(&plan.ids(Action::starts).cloned().collect());
        let revived = self.live.revive(&users, &Spare::new());
        outcome.changes.extend(revived.iter().map(|id| Change::new(Action::Create, id, &[])));
        outcome.changes.iter().for_each(|change| tracing::info!("{change}"));
        outcome.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(outcome)
    }

    /// Plans from what really runs. What has failed is created again if the request needs it, and
    /// is otherwise left alone.
    fn plan(&self, current: &Topology, goal: &Goal, stale: BTreeSet<Id>) -> Plan {
        let desired = &goal.declared.topology;
        let respelled = observe::respelled(&self.live, current, desired);
        let needed = desired.with_bases(&goal.named);
        let inventory = self.live.lock();
        let mut from =
            current.filtered(|id| inventory.is_running(id) || !desired.resources.contains_key(id));
        if goal.names_cores && inventory.cores_failure.is_some() {
            from.settings.cores = None;
        }
        let to = desired.filtered(|id| inventory.is_running(id) || needed.contains(id));
        plan(&from, &to, &Observed { stale, respelled })
    }

    fn survey(&self, goal: &Goal, plan: &Plan) -> Result<(), Problems> {
        let desired = &goal.declared.topology;
        let pending: BTreeSet<_> = plan.ids(|action| action != Action::Delete).collect();
        let mut problems = Problems::default();
        if goal.names_cores {
            problems.note(check_cores(&desired.settings));
        }
        problems.note(host::survey(desired, |id| {
            if pending.contains(id) {
                return Standing::Pending { may_create: goal.may_create(id) };
            }
            Standing::Settled(self.live.lock().bdevs.get(id).map(|open| open.opened.bdev.info()))
        }));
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
            staged.map_or(Ok(()), |staged| staged.commit(&before)).map_err(Problem::from_error)?;
            let mut inventory = self.live.lock();
            inventory.declared = goal.declared.clone();
            for step in &plan.steps {
                inventory.failures.remove(&step.id);
            }
            Ok(())
        })
    }

    /// Stops every device, and refuses changes from now on. Fails if a flush did.
    pub(super) fn stop(&mut self) -> Result<(), Problems> {
        self.stopped = true;
        let devices: Vec<_> = self.live.lock().devices.keys().cloned().collect();
        self.live.stop(&devices).or(())
    }
}
