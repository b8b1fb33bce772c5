//! Which resources of a desired topology have had storage before, and so must not be made blank.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use crate::topology::{Id, Resource, Topology};

fn bases(resource: &Resource) -> BTreeSet<Id> {
    resource.uses().into_iter().map(|used| used.base).collect()
}

/// What was declared before with a base that it is no longer to have.
pub(super) fn with_dropped_base(current: &Topology, desired: &Topology) -> BTreeSet<Id> {
    let has_dropped = |(id, before): &(&Id, &Resource)| {
        desired.resources.get(*id).is_some_and(|next| !bases(before).is_subset(&bases(next)))
    };
    current.resources.iter().filter(has_dropped).map(|(id, _)| id.clone()).collect()
}

/// What was declared before, with the kind that it is to have, and its file or some of its bases
/// unless it is remote.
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
        is_replaced && specs.is_some_and(|(old, new)| old.kind() == Some("lvol") && old == new)
    };
    bases.filter(|(old, new)| is_renamed(&old.base, &new.base)).map(|(_, new)| new.base).collect()
}

/// The bdevs that have had a file, or name one that another has had. A new path counts as a
/// mistyped one, unless `create` or `set` has given it with a size.
pub(super) fn files(current: &Topology, desired: &Topology, is_single: bool) -> BTreeSet<Id> {
    let files = |topology: &'_ Topology| -> BTreeMap<Id, PathBuf> {
        let stored = topology.resources.iter().filter(|(id, _)| id.section.stores_data());
        stored.filter_map(|(id, it)| Some((id.clone(), it.claim()?.path.to_owned()))).collect()
    };
    let before = files(current);
    let paths: BTreeSet<_> = before.values().collect();
    let is_known =
        |(id, path): &(Id, PathBuf)| !is_single && before.contains_key(id) || paths.contains(path);
    files(desired).into_iter().filter(is_known).map(|(id, _)| id).collect()
}
