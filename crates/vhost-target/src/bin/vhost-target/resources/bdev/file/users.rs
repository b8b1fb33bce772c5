//! What a topology makes of its file bdevs: what stands on each, and whose file each is given.

use std::collections::BTreeSet;

use bdev::Fingerprint;

use super::pin::{Pin, adoptable};
use crate::daemon::pins::Pins;
use crate::resources::Section;
use crate::topology::{Id, Problems, Resource, Topology};

/// The file bdevs under `ids`. Whoever adopts a pool or an array means its files too.
pub(crate) fn files_under(topology: &Topology, ids: &BTreeSet<Id>) -> BTreeSet<Id> {
    let declared = ids.iter().filter(|id| topology.resources.contains_key(id)).cloned().collect();
    topology.with_bases(&declared).into_iter().filter(|id| is_file(topology, id)).collect()
}

/// Whether `id` is a file bdev that only arrays use, directly or through splits and ciphers.
pub(crate) fn is_array_member(topology: &Topology, id: &Id) -> bool {
    is_file(topology, id) && has_only_above(topology, id, |_, user| user.kind() == Some("raid"))
}

/// Whether `id` is a file bdev whose users all know their own data, and refuse any other.
pub(crate) fn is_checked_above(topology: &Topology, id: &Id) -> bool {
    is_file(topology, id)
        && has_only_above(topology, id, |id, user| {
            id.section == Section::Pool || matches!(user.kind(), Some("raid" | "crypt"))
        })
}

fn is_file(topology: &Topology, id: &Id) -> bool {
    topology.resources.get(id).is_some_and(|it| matches!(it.kind(), Some("file" | "pmem")))
}

fn has_only_above(topology: &Topology, id: &Id, is_wanted: fn(&Id, &Resource) -> bool) -> bool {
    let mut users = (topology.resources.iter())
        .filter(|(_, user)| user.uses().iter().any(|used| used.base == *id))
        .peekable();
    users.peek().is_some()
        && users.all(|(id, user)| {
            is_wanted(id, user)
                || matches!(user.kind(), Some("split" | "crypt"))
                    && has_only_above(topology, id, is_wanted)
        })
}

/// Refuses those of `ids` whose new path leads to the file of another bdev that stays declared.
/// A bdev that is renamed does not stay, and readers that share a file both keep it.
pub(crate) fn check_new_paths(desired: &Topology, ids: &BTreeSet<Id>, pins: &Pins) -> Problems {
    let path_of = |id: &Id| Some(desired.resources.get(id)?.claim()?.path);
    let refusal = |id: &Id| {
        let (own, path) = (pins.get::<Pin>(id)?, path_of(id)?);
        if own.path == path || !is_file(desired, id) || is_checked_above(desired, id) {
            return None;
        }
        let found = Some(Fingerprint::at(path)).filter(|found| !own.file.matches(found))?;
        let owner = desired.resources.keys().find(|other| {
            pins.get::<Pin>(other).is_some_and(|pin| pin.file.matches(&found))
                && !path_of(other).is_some_and(|path| Fingerprint::at(path).matches(&found))
        })?;
        let cause = format!("is the file of {owner}, and this bdev had {:?}", own.path);
        Some(adoptable(path, &cause, "correct the paths", id).of(id))
    };
    ids.iter().filter_map(refusal).collect()
}
