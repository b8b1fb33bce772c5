//! Makes a running pool of what was loaded.

use std::collections::{BTreeSet, HashMap};
use std::mem;
use std::sync::Arc;

use bdev::Bdev;

use super::log::{Log, place_log};
use super::pages::Pages;
use super::replay::{Maps, replay_journal, replay_log};
use super::tree::Tree;
use super::{Disk, Loaded, Store, version_1};
use crate::format::{BITMAP_PAGE, LEAF, PAGE, Part, Superblock, random_id};
use crate::journal::{self, Found, Journal, Previous};
use crate::map::{Condition, Map, Retired};
use crate::pool::Catalog;
use crate::shared::Shared;
use crate::space::{Runs, Space};
use crate::volume::VolumeState;
use crate::{Error, Options};

pub(crate) struct Assembled {
    pub(crate) shared: Arc<Shared>,
    pub(crate) catalog: Catalog,
    pub(crate) store: Store,
    /// Free clusters that the last user may not have got round to discarding.
    pub(crate) pending_discards: Runs,
    /// Whether the same goes for vacant subclusters.
    pub(crate) has_undiscarded_parts: bool,
    /// Whether the base may have writes of the last user that are not flushed.
    pub(crate) has_inherited_writes: bool,
}

pub(crate) fn assemble(
    mut loaded: Loaded,
    base: &dyn Bdev,
    options: &Options,
    disk: &mut Disk,
) -> Result<Assembled, Error> {
    let (mut superblock, geometry) = (loaded.superblocks.newest, loaded.superblocks.geometry);
    let has_damage = loaded.volumes.iter().any(|volume| !volume.map.lost.is_empty());
    if has_damage && !loaded.bitmap.lost.is_empty() {
        return Err(Error::PoolDamaged("bitmap of clusters"));
    }
    let mut catalog = Catalog::new(superblock.next_id.get());
    catalog.has_damage = has_damage;
    catalog.quarantine = maybe_shared_with_damage(&loaded);
    let mut space = mem::replace(&mut loaded.space, Space::new(geometry, 0));
    space.widen(geometry.clusters_in(base.info()));
    catalog.quarantine.clusters.iter().for_each(|&cluster| space.share(cluster));
    catalog.quarantine.parts.iter().for_each(|&part| space.share_part(part));

    let is_discarded = options.discards_journal;
    let (journal, mut previous) = match &options.journal_dir {
        Some(dir) => Journal::open(dir, &superblock, geometry, base.cache_epoch(), options)?,
        None => (Journal::detached(), Previous::default()),
    };
    previous.found = match (is_discarded, options.is_restored) {
        (true, true) => {
            superblock.cache_epoch = random_id().into();
            Found::Nothing
        }
        (true, false) => Found::Void,
        (false, _) => previous.found,
    };
    let shared = Arc::new(Shared::new(geometry, options, space, journal, disk.new_notifier()));

    let (mut trees, mut maps) = (HashMap::new(), HashMap::new());
    for volume in mem::take(&mut loaded.volumes) {
        let (damage, id) = (volume.damage(geometry), volume.record.id);
        let mut map = Map::new(&shared, volume.record, volume.mappings);
        if let Some(damage) = damage {
            map.condition = Condition::Damaged(damage.clone());
            let name = map.record.name.clone();
            tracing::error!("{}: {}", shared.label, Error::Damaged { name, damage });
        }
        trees.insert(volume.index, [volume.map.tree, volume.piece_tree]);
        maps.insert(id, (volume.index, map));
    }
    // The journal has the changes of a record whose flush has not ended, as unflushed ones.
    let flushed = previous.log_len.and_then(|len| usize::try_from(len).ok());
    loaded.log.records.truncate(flushed.unwrap_or(usize::MAX));
    let replayed = replay_log(&loaded.log, &mut maps, disk, &shared)?;
    previous.has_unlisted_losses |= replayed.has_losses;
    replay_journal(&mut maps, &shared);
    version_1::replay(&previous.version_1, &mut maps, disk, &shared)?;
    if is_discarded && options.is_restored {
        // A guest that is still running has had a later state, so this is another disk to it.
        for (_, map) in maps.values_mut().filter(|(_, map)| map.condition == Condition::Sound) {
            map.record.incarnation = random_id();
            map.touch();
        }
    }
    let high_water = take_up_last_use(&mut superblock, &previous, &shared, &mut maps);

    let holes = base.unallocated();
    let mut space = shared.space();
    if has_damage {
        // What a lost map has may lie among the subclusters of any other volume.
        let orphans = replayed.orphans.iter().filter(|part| space.can_hold_data(part.cluster));
        let orphans = Vec::from_iter(orphans.copied());
        orphans.iter().for_each(|&part| space.share_part(part));
        let vacant =
            space.with_vacancies(0).map(|cluster| Part { cluster, mask: space.vacant(cluster) });
        let vacant = Vec::from_iter(vacant);
        vacant.iter().for_each(|&part| space.share_part(part));
        catalog.quarantine.parts.extend(orphans.into_iter().chain(vacant));
    }
    let pages = loaded.bitmap_pages.keys();
    let unmapped = pages.flat_map(|page| page * BITMAP_PAGE..(page + 1) * BITMAP_PAGE);
    let mut unmapped = Vec::from_iter(unmapped.filter(|&cluster| {
        loaded.is_marked(cluster) && space.count(cluster) == 0 && space.can_hold_data(cluster)
    }));
    if has_damage {
        unmapped.iter().for_each(|&cluster| space.share(cluster));
        catalog.quarantine.clusters.append(&mut unmapped);
    }
    space.seal(high_water);
    for run in superblock.backed() {
        space.lend(run).into_iter().for_each(|part| space.give_back(part, true));
    }
    let mut pending_discards = Runs::from_iter(unmapped);
    // Discarding costs little where most of the base is holes, and a preallocated base is left
    // alone.
    let is_sparse = holes.is_some_and(|holes| holes > space.free_unbacked() / 2);
    if is_sparse {
        pending_discards.insert(0..space.high_water());
    }
    // There may be very many vacant runs, so they are discarded only if the base has kept some.
    // The slack is for a file's own metadata.
    let slack = (1 << 20) + space.data_bytes() / 256;
    let has_undiscarded_parts =
        is_sparse && holes.is_some_and(|holes| holes.saturating_add(slack) < space.free_unbacked());

    let all = trees.values().flatten().chain([&loaded.directory, &loaded.bitmap.tree]);
    let mut pages = Pages::new(geometry, all.flat_map(Tree::pointers), has_damage);
    if !loaded.bitmap.lost.is_empty() {
        loaded.bitmap.tree.truncate(0, &mut pages);
        loaded.bitmap.tree.keep();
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
        map.update_reservation();
        catalog.insert(index, VolumeState::new(map, geometry)?);
    }
    if superblock.log().is_empty() {
        place_log(&mut superblock, &shared);
    }
    let needs_commit =
        loaded.superblocks.newest.has(Superblock::IS_OPEN) || !shared.changed.lock().is_empty();
    if superblock.version() == 1 && (options.is_resumed || !needs_commit) {
        shared.health.defer_conversion(options.is_resumed);
    }
    let (spare, directory, bitmap) =
        (loaded.superblocks.spare, loaded.directory, loaded.bitmap.tree);
    let log = Log::new(&loaded.log, has_damage && replayed.has_orphans);
    let (thinned_families, last_thinned) = Default::default();
    let store = Store {
        superblock,
        spare,
        pages,
        directory,
        bitmap,
        maps: trees,
        log,
        thinned_families,
        last_thinned,
    };
    let was_open = loaded.superblocks.newest.flags != Superblock::HAS_IDS;
    let has_inherited_writes = was_open
        && (previous.found == Found::Sound || wrote_through(&loaded.superblocks.newest, &shared));
    Ok(Assembled {
        shared,
        catalog,
        store,
        pending_discards,
        has_undiscarded_parts,
        has_inherited_writes,
    })
}

/// Whether the last user, in this boot, had no journal and acknowledged only what it had committed.
fn wrote_through(superblock: &Superblock, shared: &Shared) -> bool {
    shared.journal.boot() == Some(superblock.write_through.get())
}

/// Accounts for what the last user may have written without a trace, and marks the pool as open.
/// Returns the first cluster above all that have held data.
fn take_up_last_use(
    superblock: &mut Superblock,
    &Previous { found, high_water, has_unlisted_losses, .. }: &Previous,
    shared: &Shared,
    maps: &mut Maps,
) -> u32 {
    let is_untraced = superblock.has(Superblock::IS_OPEN) && found != Found::Sound;
    let has_stale_ids = is_untraced || superblock.has(Superblock::HAS_STALE_IDS);
    let has_ids = superblock.has(Superblock::HAS_IDS);
    let has_losses = found == Found::Void || has_unlisted_losses;
    for (_, map) in maps.values_mut().filter(|(_, map)| map.condition == Condition::Sound) {
        if has_stale_ids || !has_ids {
            map.invalidate_content(!has_ids);
        }
        if has_losses {
            map.note_loss();
        }
    }
    shared.journal.recount_losses();

    // Volumes that report a loss with their next flush need not report it in this way too.
    if is_untraced && found == Found::Nothing && !wrote_through(superblock, shared) {
        superblock.cache_epoch = random_id().into();
    }
    superblock.flags |=
        Superblock::IS_OPEN | if has_stale_ids { Superblock::HAS_STALE_IDS } else { 0 };
    match superblock.high_water.get() {
        0 => superblock.clusters.get(),
        known if is_untraced => {
            let backed = superblock.backed().map(|run| run.end);
            // Each cluster that is written without a checkpoint takes an entry of the journal.
            backed.fold(known, u32::max).saturating_add(journal::SLOTS)
        }
        known => known.max(high_water),
    }
}

/// What a lost leaf may refer to as well: all that a relative has in the same part of its map. That
/// gets one more reference, so that it is neither overwritten nor freed.
fn maybe_shared_with_damage(loaded: &Loaded) -> Retired {
    let mut lost: HashMap<_, Vec<_>> = HashMap::new();
    for volume in &loaded.volumes {
        lost.entry(volume.record.family).or_default().extend(volume.map.lost.iter().cloned());
    }
    let (mut seen, mut parts, mut found) = (BTreeSet::new(), HashMap::new(), Retired::default());
    for volume in &loaded.volumes {
        for range in lost.get(&volume.record.family).into_iter().flatten() {
            for (_, leaf) in volume.mappings.leaves.range(range.clone()) {
                if seen.insert(Arc::as_ptr(leaf)) {
                    found.clusters.extend(leaf.clusters());
                }
            }
            let indexes = range.start.saturating_mul(LEAF)..range.end.saturating_mul(LEAF);
            for (piece, _) in volume.mappings.pieces.range(indexes) {
                let mask = parts.entry(piece.cluster).or_default();
                *mask = piece.in_pool() | *mask;
            }
        }
    }
    found.parts.extend(parts.into_iter().map(|(cluster, mask)| Part { cluster, mask }));
    found
}
