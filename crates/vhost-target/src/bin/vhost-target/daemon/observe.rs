//! What planning must know of the running resources, and cannot read from their specs.

use std::collections::{BTreeMap, BTreeSet};

use super::live::Live;
use super::request::Goal;
use crate::resources::Survey;
use crate::resources::bdev::is_respelled;
use crate::topology::{Id, Problem, Resource, Topology};

/// The devices that no VM can connect to, as their socket's file is no longer there.
pub(super) fn lost_sockets(live: &Live) -> Vec<(Id, String)> {
    let sockets: Vec<_> = (live.lock().running.iter())
        .filter_map(|(id, device)| Some((id.clone(), device.socket.clone()?)))
        .collect();
    sockets.into_iter().filter_map(|(id, socket)| Some((id, socket.loss()?))).collect()
}

/// Those of `named` that must restart to get their socket back, and warnings for those that may
/// not: an attached VM still works, and is worth more than its way to reconnect.
pub(super) fn to_rebind(
    live: &Live,
    named: &BTreeSet<Id>,
    force: bool,
) -> (BTreeSet<Id>, Vec<Problem>) {
    let (rebound, spared): (Vec<_>, Vec<_>) = (lost_sockets(live).into_iter())
        .filter(|(id, _)| named.contains(id))
        .partition(|(id, _)| force || !live.is_connected(id));
    let warnings = spared.into_iter().map(|(id, loss)| {
        let cause = format!("{loss}, and binding it again would disconnect the attached VM");
        Problem::new(cause, "stop the VM first, or use --force").of(&id)
    });
    (rebound.into_iter().map(|(id, _)| id).collect(), warnings.collect())
}

/// The running resources that can become what `desired` has in their place.
pub(super) fn adaptable(live: &Live, current: &Topology, desired: &Topology) -> BTreeSet<Id> {
    let can_adapt = |(id, next): &(&Id, &Resource)| {
        let now = current.resources.get(id).filter(|now| now.kind() == next.kind() && now != next);
        now.is_some_and(|now| {
            let cx = live.context(id, now);
            now.can_become(next, &cx) || is_respelled(now, next, &cx)
        })
    };
    desired.resources.iter().filter(can_adapt).map(|(id, _)| id.clone()).collect()
}

/// What the request names, and the host no longer has as it is specified.
pub(super) fn drifted(goal: &Goal) -> BTreeSet<Id> {
    let resources = &goal.declared.topology.resources;
    let has_drifted = |id: &&Id| resources.get(id).is_some_and(|it| it.has_drifted());
    goal.named.iter().filter(has_drifted).cloned().collect()
}

/// Lets a request go ahead without the bases that cannot start, where it also names what stands on
/// them and that can do without: an array's missing member must not keep the host's VMs down.
/// Those that can start and have not been tried are started with it.
///
/// Returns those bases, each with its reason unless that is only another of them.
pub(super) fn set_aside_absent(live: &Live, goal: &mut Goal) -> BTreeMap<Id, Option<Problem>> {
    let topology = &goal.declared.topology;
    let (order, users) = (topology.bottom_up(), topology.users());
    let mut dispensable = BTreeSet::new();
    for (id, _) in order.iter().rev().filter(|(id, _)| !live.lock().is_running(id)) {
        let can_spare = |user: &&Id| {
            let is_needed =
                topology.resources[user].uses().iter().any(|u| u.base == **id && !u.optional);
            dispensable.contains(user) || !is_needed && goal.named.contains(user)
        };
        if users.get(id).is_some_and(|users| users.iter().all(can_spare)) {
            dispensable.insert(*id);
        }
    }
    let mut absent = BTreeMap::new();
    for (id, resource) in order.iter().filter(|(id, _)| dispensable.contains(id)) {
        let uses = resource.uses();
        let survey =
            Survey { bases: vec![None; uses.len()], intent: goal.intent(id), running: None };
        if uses.iter().any(|used| !used.optional && absent.contains_key(&used.base)) {
            absent.insert((*id).clone(), None);
        } else if let Err(problem) = resource.survey(&survey) {
            absent.insert((*id).clone(), Some(problem.of(id)));
        }
    }
    let is_untried =
        |id: &&Id| !absent.contains_key(*id) && !live.lock().failures.contains_key(*id);
    goal.wanted = dispensable.into_iter().filter(is_untried).cloned().collect();
    goal.named.retain(|id| !absent.contains_key(id));
    absent
}
