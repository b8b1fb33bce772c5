//! Which resources of a desired topology have had storage before, and so must not be made blank.

use std::collections::BTreeSet;

use crate::topology::{Id, Resource, Topology};

fn bases(resource: &Resource) -> BTreeSet<Id> {
    resource.uses().into_iter().map(|used| used.base).collect()
}

/// The resources that lose one of their bases.
pub(super) fn with_dropped_base(current: &Topology, desired: &Topology) -> BTreeSet<Id> {
    let has_dropped = |(id, before): &(&Id, &Resource)| {
        desired.resources.get(*id).is_some_and(|next| !bases(before).is_subset(&bases(next)))
    };
    current.resources.iter().filter(has_dropped).map(|(id, _)| id.clone()).collect()
}

/// The resources that keep their kind, and also their file or some of their bases unless they are
/// remote.
pub(super) fn resources(current: &Topology, desired: &Topology) -> BTreeSet<Id> {
    let is_known = |id: &&Id| {
        let both = current.resources.get(id).zip(desired.resources.get(id));
        both.filter(|(a, b)| a.kind() == b.kind()).is_some_and(|(a, b)| {
            a.claim().zip(b.claim()).is_some_and(|(a, b)| a.path == b.path)
                || a.is_remote()
                || !bases(a).is_disjoint(&bases(b))
        })
    };
    current.resources.keys().filter(is_known).cloned().collect()
}

/// New bdevs that a file puts under a device in the place of a volume which it no longer has, and
/// which differ from that in nothing but their name. A blank volume must not stand in for it.
pub(super) fn renamed_volumes(
    current: &Topology,
    desired: &Topology,
    named: &BTreeSet<Id>,
) -> Vec<Id> {
    let pairs =
        desired.resources.iter().filter_map(|(id, next)| Some((current.resources.get(id)?, next)));
    let bases = pairs.flat_map(|(before, next)| before.uses().into_iter().zip(next.uses()));
    let is_renamed = |old: &Id, new: &Id| {
        let is_replaced = !named.contains(old) && !current.resources.contains_key(new);
        let specs = current.resources.get(old).zip(desired.resources.get(new));
        is_replaced && specs.is_some_and(|(old, new)| old.is_found_by_name() && old == new)
    };
    bases.filter(|(old, new)| is_renamed(&old.base, &new.base)).map(|(_, new)| new.base).collect()
}

/// The `named` resources that store data in a file which a resource in `current` has.
pub(super) fn with_saved_path(
    current: &Topology,
    desired: &Topology,
    named: &BTreeSet<Id>,
) -> BTreeSet<Id> {
    let files = named.iter().filter(|id| id.section.stores_data());
    let files: Vec<_> =
        files.filter_map(|id| Some((id, desired.resources.get(id)?.path()?))).collect();
    if files.is_empty() {
        return BTreeSet::new();
    }
    let mut unused: BTreeSet<_> = files.iter().map(|(_, path)| path.as_os_str()).collect();
    let stored = current.resources.iter().filter(|(id, _)| id.section.stores_data());
    stored.filter_map(|(_, it)| it.path()).for_each(|path| _ = unused.remove(path.as_os_str()));
    let saved = files.into_iter().filter(|(_, path)| !unused.contains(path.as_os_str()));
    saved.map(|(id, _)| id.clone()).collect()
}
