//! Refuses to give one bdev another's file.

use std::collections::BTreeSet;

use bdev::Fingerprint;

use super::pin::{Pin, adoptable};
use crate::StartOptions;
use engine::Engine;
use engine::topology::{Id, Problems, Topology};

/// Refuses those of `ids` whose new path leads to the file of another bdev that stays declared.
/// A bdev that is renamed does not stay, and readers that share a file both keep it.
pub fn check_new_paths(
    desired: &Topology,
    ids: &BTreeSet<Id>,
    options: &dyn Fn(&Id) -> StartOptions,
    engine: &Engine,
) -> Problems {
    let pins = &engine.pins;
    let path_of = |id: &Id| Some(desired.resources.get(id)?.claim()?.path);
    let refusal = |id: &Id| {
        let (own, path) = (pins.get::<Pin>(id)?, path_of(id)?);
        if own.path == path || options(id).adopt || options(id).is_checked_above {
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
