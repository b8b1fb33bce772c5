//! Whether the host allows a plan. Only the storage of what the plan concerns is looked at.

use std::collections::{BTreeMap, BTreeSet};

use bdev::Info;
use control_api::Action;

use super::admission::Admitted;
use crate::cores::{check_cores, check_own_cores};
use crate::topology::host::{self, Identity, PlannedState};
use crate::topology::plan::Plan;
use crate::topology::{Id, Problems, Resource, Topology};
use crate::{Context, Declared, Engine};

impl Engine {
    /// What is declared once all the changes in progress have succeeded. A host check that shares
    /// something out goes by this, so that changes side by side cannot each take the rest.
    pub fn expected(&self) -> Topology {
        let table = self.locks.table();
        let mut expected = Declared::clone(&self.declared());
        // No session has this number.
        table.pending(0).for_each(|delta| delta.apply_to(&mut expected));
        expected.topology
    }

    pub(super) fn shape(&self, id: &Id) -> Option<Info> {
        Some(self.instance(id)?.running.bdev()?.info())
    }

    pub(super) fn preflight(&self, change: &Admitted, plan: &Plan) -> Result<(), Problems> {
        let (goal, whole) = (&change.goal, &change.delta.after.topology);
        let desired = &goal.declared.topology;
        let actions: BTreeMap<_, _> = plan.steps.iter().map(|it| (&it.id, it.action)).collect();
        let mut problems = Problems::default();
        for check in &self.registry().host_checks {
            problems.extend(check(whole, &goal.named, &|id| goal.options(id), self));
        }
        if goal.names_cores {
            problems.note(check_cores(&desired.settings));
        }
        for (id, resource) in desired.resources.iter().filter(|(id, _)| goal.named.contains(id)) {
            let checked = resource.cores().map(|cpus| check_own_cores(cpus, &desired.settings));
            problems.note(checked.unwrap_or(Ok(())).map_err(|problem| problem.of(id)));
        }
        problems.note(host::preflight(desired, |id| match actions.get(id) {
            None => PlannedState::Settled(self.shape(id)),
            Some(action) => PlannedState::Pending {
                options: goal.options(id),
                running: self.shape(id).filter(|_| !action.starts()),
            },
        }));
        let pending = desired.part(&plan.ids(|_| true).cloned().collect());
        let holders = whole.part(&self.possible_holders(whole, &pending));
        problems.extend(host::contested_paths(holders.resources.iter(), pending.resources.iter()));
        for id in plan.ids(Action::starts) {
            let resource = &desired.resources[id];
            let (options, stack) = (goal.options(id), desired.stack(id));
            let mut cx = Context { options, stack, ..self.context(id, resource) };
            cx.instances.retain(|it, _| it == id || !actions.get(it).is_some_and(|it| it.stops()));
            problems.note(resource.check_start(&cx).map_err(|problem| problem.of(id)));
        }
        let updated = plan.ids(|action| action == Action::Update).cloned().collect();
        problems.note(self.adjust(desired, &updated, |it, cx| it.check_update(cx)));
        problems.or(())
    }

    /// The other resources that may have a path of `pending`: those that spell it the same way, and
    /// those whose paths led to the same file when they started.
    fn possible_holders(&self, whole: &Topology, pending: &Topology) -> BTreeSet<Id> {
        let claims = pending.resources.values().filter_map(|it| it.claim());
        let paths: BTreeSet<_> = claims.map(|claim| claim.path.as_os_str()).collect();
        if paths.is_empty() {
            return BTreeSet::new();
        }
        let files: BTreeSet<_> = paths.iter().map(|path| Identity::of(path.as_ref())).collect();
        let has_path = |it: &Resource| it.path().is_some_and(|it| paths.contains(it.as_os_str()));
        let by_path = whole.resources.iter().filter(|(_, it)| has_path(it)).map(|(id, _)| id);
        let inventory = self.inventory();
        let by_file =
            inventory.claims.iter().filter(|(_, file)| files.contains(file)).map(|(id, _)| id);
        by_path.chain(by_file).filter(|id| !pending.resources.contains_key(id)).cloned().collect()
    }
}
