//! Makes a running pool of what was loaded.

use std::collections::{BTreeSet, HashMap};
use std::mem;
use std::sync::Arc;

use super::pages::Pages;
use super::tree::Tree;
use super::{Alarm, Loaded, Store};
use crate::format::{BITMAP_PAGE, PAGE};
use crate::journal::Journal;
use crate::map::{Condition, Map};
use crate::pool::Catalog;
use crate::shared::Shared;
use crate::space::Space;
use crate::volume::VolumeState;
use crate::{Error, Options};

/// `clusters` is what the base now has room for.
pub(crate) fn assemble(
    mut loaded: Loaded,
    clusters: u32,
    options: &Options,
    keeper: Arc<Alarm>,
) -> Result<(Arc<Shared>, Catalog, Store), Error> {
    let (superblock, geometry) = (loaded.superblocks.newest, loaded.superblocks.geometry);
    let has_damage = loaded.volumes.iter().any(|volume| !volume.map.lost.is_empty());
    if has_damage && !loaded.bitmap.lost.is_empty() {
        return Err(Error::PoolDamaged("bitmap of clusters"));
    }
    let mut catalog = Catalog::new(superblock.next_id.get());
    catalog.has_damage = has_damage;
    catalog.quarantine = maybe_shared_with_damage(&loaded);
    let mut space = mem::replace(&mut loaded.space, Space::new(geometry, 0));
    space.widen(clusters);
    catalog.quarantine.iter().for_each(|&cluster| space.share(cluster));

    let journal = match &options.journal_dir {
        Some(dir) => Journal::open(dir, &superblock, geometry)?,
        None => Journal::detached(geometry),
    };
    let shared = Arc::new(Shared::new(geometry, options, space, journal, keeper));

    let (mut trees, mut maps) = (HashMap::new(), HashMap::new());
    for volume in mem::take(&mut loaded.volumes) {
        let (damage, id) = (volume.damage(geometry), volume.record.id);
        let mut map = Map::new(&shared, volume.record, volume.leaves);
        if let Some(damage) = damage {
            map.condition = Condition::Damaged(damage.clone());
            let name = map.record.name.clone();
            tracing::error!("{}: {}", shared.label, Error::Damaged { name, damage });
        }
        trees.insert(volume.index, volume.map.tree);
        maps.insert(id, (volume.index, map));
    }
    for (slot, entry) in shared.journal.recover() {
        let map = maps.get_mut(&entry.volume).filter(|(_, map)| map.condition == Condition::Sound);
        if !map.is_some_and(|(_, map)| map.replay(slot, &entry)) {
            shared.journal.release(slot);
        }
    }

    let mut space = shared.space();
    if has_damage {
        let pages = loaded.bitmap_pages.keys();
        for cluster in pages.flat_map(|page| page * BITMAP_PAGE..(page + 1) * BITMAP_PAGE) {
            if loaded.is_marked(cluster)
                && space.count(cluster) == 0
                && space.can_hold_data(cluster)
            {
                space.share(cluster);
                catalog.quarantine.push(cluster);
            }
        }
    }
    space.seal();

    let all = trees.values().chain([&loaded.directory, &loaded.bitmap.tree]);
    let mut pages = Pages::new(geometry, all.flat_map(Tree::pointers), has_damage);
    if !loaded.bitmap.lost.is_empty() {
        loaded.bitmap.tree.clear(&mut pages);
        loaded.bitmap_pages.clear();
    }
    let mut known: BTreeSet<_> = space.take_stale();
    known.extend(loaded.bitmap_pages.keys());
    for index in known {
        let stored = loaded.bitmap_pages.get(&index).map_or([0; PAGE], |page| **page);
        if stored != space.bitmap_page(index) {
            space.mark_stale(index);
        }
    }
    drop(space);

    for (index, mut map) in maps.into_values() {
        map.rebook();
        catalog.insert(index, VolumeState::new(map, geometry)?);
    }
    let (spare, directory, bitmap) =
        (loaded.superblocks.spare, loaded.directory, loaded.bitmap.tree);
    Ok((shared, catalog, Store { superblock, spare, pages, directory, bitmap, maps: trees }))
}

/// The clusters that a lost leaf may refer to as well: those in the same place of a relative. They
/// get one more reference, so that they are neither overwritten nor freed.
fn maybe_shared_with_damage(loaded: &Loaded) -> Vec<u32> {
    let mut lost: HashMap<_, Vec<_>> = HashMap::new();
    for volume in &loaded.volumes {
        lost.entry(volume.record.family).or_default().extend(volume.map.lost.iter().cloned());
    }
    let (mut seen, mut clusters) = (BTreeSet::new(), Vec::new());
    for volume in &loaded.volumes {
        let ranges = lost.get(&volume.record.family).into_iter().flatten();
        for (_, leaf) in ranges.flat_map(|range| volume.leaves.range(range.clone())) {
            if seen.insert(Arc::as_ptr(leaf)) {
                clusters.extend(leaf.clusters());
            }
        }
    }
    clusters
}
