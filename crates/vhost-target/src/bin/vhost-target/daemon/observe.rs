//! What planning must know of the running resources, and cannot read from their specs.

use std::collections::BTreeSet;

use super::live::Live;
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
