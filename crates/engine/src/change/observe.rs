//! What planning must know of the running resources, and cannot read from their specs.

use std::collections::{BTreeMap, BTreeSet};

use super::request::Goal;
use crate::Context;
use crate::Engine;
use crate::resource::PreflightInput;
use crate::topology::{Id, Problem, Resource, Topology};

/// The `named` devices that must restart to get their socket back, and warnings for those that may
/// not: an attached VM still works, and is worth more than its way to reconnect.
pub(super) fn to_rebind(
    engine: &Engine,
    named: &BTreeSet<Id>,
    force: bool,
) -> (BTreeSet<Id>, Vec<Problem>) {
    let (rebound, spared): (Vec<_>, Vec<_>) = (named.iter())
        .filter_map(|id| Some((id.clone(), engine.instance(id)?.socket.clone()?.loss()?)))
        .partition(|(id, _)| force || !engine.is_connected(id));
    let warnings = spared.into_iter().map(|(id, loss)| {
        let cause = format!("{loss}, and binding it again would disconnect the attached VM");
        Problem::new(cause, "stop the VM first, or use --force").of(&id)
    });
    (rebound.into_iter().map(|(id, _)| id).collect(), warnings.collect())
}

/// The running resources that can become what `desired` has in their place.
pub(super) fn adaptable(engine: &Engine, current: &Topology, desired: &Topology) -> BTreeSet<Id> {
    let can_adapt = |(id, next): &(&Id, &Resource)| {
        let now = current.resources.get(id).filter(|now| now.kind() == next.kind() && now != next);
        now.is_some_and(|now| {
            let cx = engine.context(id, now);
            now.can_update_in_place(next, &cx) || has_same_shape(now, next, &cx)
        })
    };
    desired.resources.iter().filter(can_adapt).map(|(id, _)| id.clone()).collect()
}

/// The keys that give a bdev its shape.
const SHAPE_KEYS: &[&str] = &["size", "block_size"];

/// Whether `next` only spells out, or leaves out, the shape that the running bdev has.
fn has_same_shape(now: &Resource, next: &Resource, cx: &Context) -> bool {
    let mut preflight = cx.preflight(&next.uses());
    let Some(running) = preflight.running.take().filter(|_| now.differs_only_in(next, SHAPE_KEYS))
    else {
        return false;
    };
    next.preflight(&preflight).ok().flatten().is_some_and(|foreseen| {
        (foreseen.size(), foreseen.block_size()) == (running.size(), running.block_size())
    })
}

/// The named resources that the host no longer has as they are specified.
pub(super) fn drifted(goal: &Goal) -> BTreeSet<Id> {
    let resources = &goal.declared.topology.resources;
    let has_drifted = |id: &&Id| resources.get(id).is_some_and(|it| it.has_drifted());
    goal.named.iter().filter(has_drifted).cloned().collect()
}

/// Lets a request go ahead without the bases that cannot start, where it also names what stands on
/// them and that can do without: an array's missing member must not keep the host's VMs down.
/// Bases that can start and have not been tried are started with it.
///
/// Returns those bases, each with its reason unless that is only another of them.
pub(super) fn set_aside_absent(
    engine: &Engine,
    goal: &mut Goal,
    exclusive: &BTreeSet<Id>,
) -> BTreeMap<Id, Option<Problem>> {
    let topology = &goal.declared.topology;
    let (order, users) = (topology.bottom_up(), topology.users());
    let mut dispensable = BTreeSet::new();
    let can_start = |id: &Id| {
        let needs = || topology.with_needs(&[id.clone()].into());
        !engine.is_running(id)
            && needs().iter().all(|it| exclusive.contains(it) || engine.is_running(it))
    };
    for (id, _) in order.iter().rev().filter(|(id, _)| can_start(id)) {
        let can_spare = |user: &&Id| {
            let is_needed =
                topology.resources[user].bases().iter().any(|u| u.base == **id && !u.optional);
            dispensable.contains(user) || !is_needed && goal.named.contains(user)
        };
        if users.get(id).is_some_and(|users| users.iter().all(can_spare)) {
            dispensable.insert(*id);
        }
    }
    let mut absent = BTreeMap::new();
    for (id, resource) in order.iter().filter(|(id, _)| dispensable.contains(id)) {
        let uses = resource.uses();
        let preflight = PreflightInput {
            bases: vec![None; uses.len()],
            options: goal.options(id),
            running: None,
        };
        if uses.iter().any(|used| !used.optional && absent.contains_key(&used.base)) {
            absent.insert((*id).clone(), None);
        } else if let Err(problem) = resource.preflight(&preflight) {
            absent.insert((*id).clone(), Some(problem.of(id)));
        }
    }
    let is_untried =
        |id: &&Id| !absent.contains_key(*id) && !engine.inventory().failures.contains_key(*id);
    goal.wanted = dispensable.into_iter().filter(is_untried).cloned().collect();
    goal.named.retain(|id| !absent.contains_key(id));
    absent
}
