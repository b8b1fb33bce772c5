//! What planning must know of the running resources, and cannot read from their specs.

use std::collections::BTreeSet;

use super::live::Live;
use crate::topology::{Id, Problem, Topology};

/// The devices that no VM can connect to, as their socket's file is no longer there.
pub(super) fn lost_sockets(live: &Live) -> Vec<(Id, String)> {
    let sockets: Vec<_> = (live.lock().devices.iter())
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

/// The running bdevs whose new spec only spells out, or leaves out, the shape that they have.
pub(super) fn respelled(live: &Live, current: &Topology, desired: &Topology) -> BTreeSet<Id> {
    let shape = |id: &Id| live.lock().bdevs.get(id).map(|open| open.opened.bdev.info());
    let is_respelled = |id: &Id| {
        let (now, next, running) = (current.bdev(id)?, desired.bdev(id)?, shape(id)?);
        if now == next || !now.differs_only_in(next, &["size", "block_size"]) {
            return None;
        }
        let bases: Vec<_> = next.backend().uses().iter().map(|used| shape(&used.bdev)).collect();
        let foreseen = next.backend().survey(&bases, false).ok()??;
        Some(foreseen.size() == running.size() && foreseen.block_size() == running.block_size())
    };
    desired.resources.keys().filter(|id| is_respelled(id) == Some(true)).cloned().collect()
}
