//! Divides the running resources into those that overlap and the stacks that must be closed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use engine::topology::{Id, Topology};
use engine::{Engine, KeptSockets, Socket};

/// The sockets of the running resources.
pub(super) type Sockets = BTreeMap<Id, Arc<Socket>>;

/// The sockets that `ids` are to find again when they start.
pub(super) fn sockets_of<'a>(all: &Sockets, ids: impl IntoIterator<Item = &'a Id>) -> KeptSockets {
    let sockets = ids.into_iter().filter_map(|id| all.get(id));
    sockets.map(|socket| (socket.identity(), socket.clone())).collect()
}

/// How each running resource gets to the successor.
pub(super) struct Plan {
    /// The resources that start in the successor while they still run here.
    pub(super) overlapping: BTreeSet<Id>,
    /// The other resources, in groups of which none stands on another.
    pub(super) stacks: Vec<BTreeSet<Id>>,
    pub(super) sockets: Sockets,
}

impl Plan {
    pub(super) fn new(engine: &Engine) -> Self {
        let (declared, running) = (engine.declared(), engine.instances());
        let topology = declared.topology.filtered(|id| running.contains_key(id));
        let can_overlap =
            |id: &Id| topology.resources[id].can_overlap() && running[id].running.can_overlap();
        let exclusive = topology.resources.keys().filter(|id| !can_overlap(id));
        let closed = topology.with_users(&exclusive.cloned().collect());
        let sockets = running.iter().filter_map(|(id, it)| Some((id.clone(), it.socket.clone()?)));
        Self {
            overlapping: topology
                .resources
                .keys()
                .filter(|id| !closed.contains(id))
                .cloned()
                .collect(),
            sockets: sockets.collect(),
            stacks: connected_groups(&topology, closed),
        }
    }
}

fn connected_groups(topology: &Topology, mut ids: BTreeSet<Id>) -> Vec<BTreeSet<Id>> {
    let (users, mut groups) = (topology.users(), Vec::new());
    while let Some(first) = ids.pop_first() {
        let (mut group, mut to_visit) = (BTreeSet::new(), vec![first]);
        while let Some(id) = to_visit.pop() {
            let bases = topology.resources[&id].bases().iter().map(|used| &used.base);
            let neighbours = bases.chain(users.get(&id).into_iter().flatten().copied());
            to_visit.extend(neighbours.filter_map(|neighbour| ids.take(neighbour)));
            group.insert(id);
        }
        groups.push(group);
    }
    groups
}
