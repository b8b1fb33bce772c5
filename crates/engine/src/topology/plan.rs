//! What has to happen for one topology to become another.

use std::collections::BTreeSet;

use control_api::Action;

use super::spec::{Spec, Table};
use super::{Id, Resource, Topology};

/// What happens to one resource.
#[derive(Debug, PartialEq)]
pub struct Step {
    /// The action.
    pub action: Action,
    /// The resource.
    pub id: Id,
    /// The keys that an update or a replacement changes.
    pub keys: Vec<String>,
}

/// The steps from one topology to another.
#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    /// The top-level keys that change.
    pub settings: Vec<String>,
    /// Deletions from the top of each stack down, then the rest from the bottom up.
    pub steps: Vec<Step>,
}

impl Plan {
    /// The resources whose action passes `test`, in the plan's order.
    pub fn ids(&self, test: impl Fn(Action) -> bool) -> impl Iterator<Item = &Id> {
        self.steps.iter().filter(move |step| test(step.action)).map(|step| &step.id)
    }
}

/// What only the running resources can tell.
#[derive(Debug, Default)]
pub struct Observed {
    /// These must be replaced even if their specs stay.
    pub stale: BTreeSet<Id>,
    /// These can become what their new specs ask for, beyond their live keys.
    pub adaptable: BTreeSet<Id>,
    /// These must be updated even if their specs stay.
    pub drifted: BTreeSet<Id>,
}

/// Both topologies must have passed [`super::rules::check`].
pub fn plan(current: &Topology, desired: &Topology, observed: &Observed) -> Plan {
    let mut steps: Vec<_> = (current.bottom_up().into_iter().rev())
        .filter(|(id, _)| !desired.resources.contains_key(id))
        .map(|(id, _)| Step { action: Action::Delete, id: id.clone(), keys: Vec::new() })
        .collect();
    let (mut created, mut replaced) = (BTreeSet::new(), BTreeSet::new());
    for (id, next) in desired.bottom_up() {
        let now = current.resources.get(id);
        let is_on =
            |r: &Resource, ids: &BTreeSet<&Id>| r.bases().iter().any(|u| ids.contains(&u.base));
        let action = match now {
            None => Action::Create,
            Some(now) if is_on(now, &replaced) => Action::Replace,
            Some(_) if observed.stale.contains(id) => Action::Replace,
            // It was running without a base, which is back.
            Some(now) if now == next && is_on(next, &created) => Action::Update,
            Some(now) if now == next && !observed.drifted.contains(id) => continue,
            Some(now) if now.can_update_to(next) || observed.adaptable.contains(id) => {
                Action::Update
            }
            Some(_) => Action::Replace,
        };
        match action {
            Action::Create => _ = created.insert(id),
            Action::Replace => _ = replaced.insert(id),
            _ => {}
        }
        let keys = now.map(|now| differences(now.keys(), next.keys())).unwrap_or_default();
        steps.push(Step { action, id: id.clone(), keys });
    }
    Plan { settings: differences(&current.settings.write(), &desired.settings.write()), steps }
}

pub(super) fn differences(a: &Table, b: &Table) -> Vec<String> {
    let keys: BTreeSet<_> = a.keys().chain(b.keys()).collect();
    keys.into_iter().filter(|&key| a.get(key) != b.get(key)).cloned().collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::topology::examples::{any_topology, seeded, topology};

    const STACK: &str = "
        blk.a = { bdev = 'm', socket = 's' }
        bdev.m = { kind = 'split', base = 'z' }
        bdev.z = { kind = 'ram', size = '1M' }
        bdev.other = { kind = 'null', size = '4M' }";

    fn plan(current: &Topology, desired: &Topology) -> Plan {
        super::plan(current, desired, &Observed::default())
    }

    fn steps(current: &str, desired: &str) -> Vec<String> {
        let plan = plan(&topology(current), &topology(desired));
        plan.steps.iter().map(|s| format!("{:?} {} {:?}", s.action, s.id, s.keys)).collect()
    }

    #[test]
    fn replacing_a_base_replaces_what_stands_on_it_and_nothing_else() {
        assert_eq!(
            steps(STACK, &STACK.replace("1M", "2M")),
            ["Replace bdev.z [\"size\"]", "Replace bdev.m []", "Replace blk.a []"]
        );
    }

    #[test]
    fn socket_access_changes_while_the_device_runs() {
        let opened = STACK.replace("socket = 's'", "socket = 's', socket_mode = '0660'");
        assert_eq!(steps(STACK, &opened), ["Update blk.a [\"socket_mode\"]"]);
    }

    #[test]
    fn settings_change_without_touching_a_resource() {
        let plan = plan(&topology(STACK), &topology(&format!("poll = 'busy'\n{STACK}")));
        assert_eq!(plan, Plan { settings: vec!["poll".into()], steps: Vec::new() });
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_topology_needs_no_steps_to_become_itself(topology in any_topology()) {
            prop_assert_eq!(plan(&topology, &topology), Plan::default());
        }

        #[test]
        fn following_the_steps_reaches_the_goal_with_every_base_in_place(
            current in any_topology(),
            desired in any_topology(),
        ) {
            let plan = plan(&current, &desired);
            let mut model = current.clone();
            plan.ids(Action::stops).for_each(|id| drop(model.resources.remove(id)));
            for used in model.resources.values().flat_map(|survivor| survivor.uses()) {
                prop_assert!(model.resources.contains_key(&used.base));
            }
            for id in plan.ids(|action| action != Action::Delete) {
                let next = desired.resources[id].clone();
                prop_assert!(next.uses().iter().all(|u| model.resources.contains_key(&u.base)));
                model.resources.insert(id.clone(), next);
            }
            prop_assert_eq!(model.resources, desired.resources);
        }
    }
}
