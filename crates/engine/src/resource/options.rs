//! What a resource may do to its storage as it starts.

use crate::topology::{Id, Resource, Topology, Users};

/// What a request lets a resource do to the host as it starts. The default allows nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct StartOptions {
    /// The resource may create its storage, if that is missing.
    pub may_create: bool,
    /// The resource was declared before, on storage that outlives the daemon, so that storage
    /// should be there already.
    pub is_known: bool,
    /// The resource keeps state on bases that do not outlive the daemon.
    pub is_volatile: bool,
    /// `create` or `set` named the resource and gave `--force`, which no attached VM called for.
    pub force: bool,
    /// `--erase` named the resource: it may be made afresh over whatever its storage holds instead.
    pub erase: bool,
    /// The resource stands on something that may be made afresh, and so may be too where it finds nothing.
    pub is_on_erased: bool,
    /// `--adopt` named the resource: it may serve what its storage holds, though that is not what it had.
    pub adopt: bool,
    /// The resource was declared before with a base that it no longer has.
    pub has_dropped_base: bool,
    /// The resource's last start has failed, and no request is waiting for this one.
    pub is_retry: bool,
    /// The resource is remote, and what stands on it can do without it.
    pub is_optional: bool,
    /// A saved bdev has had the resource's file, under this or another name or path.
    pub has_saved_file: bool,
    /// The resource is a file whose users all [rebuild](super::ResourceSpec::rebuilds_bases) it.
    pub is_rebuilt_above: bool,
    /// The resource is a file whose users all [verify](super::ResourceSpec::verifies_bases) it.
    pub is_checked_above: bool,
}

impl StartOptions {
    /// The options for a resource that was declared before, and is started again with no request.
    pub(crate) fn to_restart(topology: &Topology, users: &Users, id: &Id) -> Self {
        Self { is_known: true, ..Self::default() }.in_place(topology, users, id)
    }

    /// Adds what follows from the place of `id` in its stack. A resource that keeps its state on
    /// bases which start blank is made afresh each time.
    pub(crate) fn in_place(self, topology: &Topology, users: &Users, id: &Id) -> Self {
        let Some(resource) = topology.resources.get(id) else { return self };
        if resource.keeps_state_on_bases() && topology.is_volatile(id) {
            return Self { may_create: true, is_known: false, is_volatile: true, ..self };
        }
        let is_file = id.section.stores_data() && resource.claim().is_some();
        let is_only_under = |test| is_file && has_only_above(topology, users, id, test);
        Self {
            is_optional: resource.can_start_unreachable() && is_dispensable(topology, users, id),
            is_rebuilt_above: is_only_under(|user| user.rebuilds_bases()),
            is_checked_above: is_only_under(|user| user.verifies_bases()),
            ..self
        }
    }
}

/// Whether the tops of all stacks on `id` can run without it.
fn is_dispensable(topology: &Topology, users: &Users, id: &Id) -> bool {
    let mut tops = users.above(&[id.clone()].into());
    tops.retain(|id| users.of(id).is_empty());
    !topology.with_needs(&tops).contains(id)
}

/// Whether `id` has users, and all of them pass `test`, directly or through filters.
fn has_only_above(
    topology: &Topology,
    users: &Users,
    id: &Id,
    test: fn(&Resource) -> bool,
) -> bool {
    !users.of(id).is_empty()
        && users.of(id).iter().all(|id| {
            let user = &topology.resources[id];
            test(user) || user.is_filter() && has_only_above(topology, users, id, test)
        })
}
