//! A checkpoint, which makes all maps durable: new pages, a flush, a superblock, a flush.
//!
//! The first flush also covers the data of every place that the new pages map. A commit that
//! fails before that has ended is taken back. From then on its superblock may be on the disk, so it
//! can only be finished.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::mem;
use std::sync::Arc;

use bdev::IoError;

use super::log::Log;
use super::pages::Pages;
use super::tree::Tree;
use super::{Disk, Transfer};
use crate::format::{PAGE, Page, Pointer, SLOTS, Superblock, random_id};
use crate::map::{Changes, Condition, Map, Mark, Retired, Stored};
use crate::pool::{Catalog, Deleted};
use crate::shared::Shared;
use crate::space::Reservation;
use crate::volume::VolumeState;

/// The metadata as it is stored.
pub(crate) struct Store {
    /// The last commit's superblock, with the flags and the cache epoch that the next is to have.
    pub(crate) superblock: Superblock,
    /// The offset of the superblock that the next commit replaces.
    pub(super) spare: u64,
    pub(super) pages: Pages,
    pub(super) directory: Tree,
    pub(super) bitmap: Tree,
    /// The trees of each volume's leaves and of its pieces, by its page in the directory.
    pub(super) maps: HashMap<u32, [Tree; 2]>,
    pub(super) log: Log,
    /// The families that have lost a volume in this checkpoint or the one before, until the commit
    /// thread takes them. What a relative retired during the former is released only by the latter.
    pub(crate) thinned_families: HashSet<u32>,
    /// The families that have lost a volume in the last checkpoint.
    pub(super) last_thinned: HashSet<u32>,
}

/// A volume's part of a commit.
struct Staged {
    index: u32,
    volume: Arc<VolumeState>,
    changes: Changes,
    /// The flush that the commit satisfies.
    ticket: Option<u64>,
    mark: Mark,
    has_dropped_leaf: bool,
    /// The pages that the commit has for the volume's pieces.
    piece_pages: u64,
    is_reverted: bool,
}

/// A commit that has been staged.
#[derive(Default)]
pub(crate) struct Commit {
    superblock: Option<Superblock>,
    /// Whether the commit leaves out all changes, and only replaces the superblock.
    is_bare: bool,
    has_damage: bool,
    volumes: Vec<Staged>,
    deleted: Vec<Deleted>,
    bitmap_pages: BTreeSet<u32>,
}

impl Commit {
    fn indexes(&self) -> impl Iterator<Item = u32> {
        self.volumes.iter().map(|it| it.index).chain(self.deleted.iter().map(|it| it.index))
    }
}

impl Store {
    /// Takes the changes and the flushes of all volumes. Without changes, and unless `is_forced`,
    /// the commit is one flush.
    pub(crate) fn stage(
        &mut self,
        catalog: &mut Catalog,
        is_forced: bool,
        shared: &Shared,
    ) -> Result<Commit, IoError> {
        let mut commit = Commit { has_damage: catalog.has_damage, ..Commit::default() };
        self.pages.begin();
        match self.stage_into(&mut commit, catalog, is_forced, shared) {
            Ok(()) => Ok(commit),
            Err(error) => {
                self.unstage(commit, catalog, shared);
                Err(error)
            }
        }
    }

    /// A commit that needs no page, and so no space in the base.
    pub(crate) fn stage_bare(&mut self, shared: &Shared) -> Commit {
        let superblock = Some(self.next_superblock(shared));
        Commit { superblock, is_bare: true, ..Commit::default() }
    }

    fn next_superblock(&self, shared: &Shared) -> Superblock {
        let (mut superblock, space) = (self.superblock, shared.space());
        superblock.generation += 1;
        superblock.session = shared.journal.session.into();
        superblock.clusters = space.total().into();
        superblock.high_water = space.high_water().into();
        superblock.set_backed(space.backed());
        drop(space);
        superblock.write_through = shared.journal.write_through().into();
        superblock
    }

    fn stage_into(
        &mut self,
        commit: &mut Commit,
        catalog: &mut Catalog,
        is_forced: bool,
        shared: &Shared,
    ) -> Result<(), IoError> {
        let mut records = Vec::new();
        commit.deleted = mem::take(&mut catalog.deleted);
        for deleted in &commit.deleted {
            let trees = self.maps.entry(deleted.index).or_default();
            trees.iter_mut().for_each(|tree| tree.truncate(0, &mut self.pages));
            records.push((deleted.index, None));
        }
        let lists = [&shared.dirty, &shared.changed].map(|list| catalog.listed(list));
        for (index, volume) in BTreeMap::from_iter(lists.into_iter().flatten()) {
            let mut map = volume.lock();
            let before = map.leaves.len();
            let changes = map.take_changes();
            let record = changes.any.then(|| self.stage_volume(index, &map, &changes, shared));
            commit.volumes.push(Staged {
                index,
                volume: volume.clone(),
                changes,
                ticket: map.pending_ticket(),
                mark: map.mark(),
                has_dropped_leaf: map.leaves.len() < before,
                piece_pages: map.pieces.pages_with(0),
                is_reverted: map.awaits_commit,
            });
            records.extend(record.transpose()?.map(|pointer| (index, Some(pointer))));
        }

        if is_forced || !records.is_empty() || self.needs_new_log(shared) {
            self.directory.update(records, &mut self.pages, shared)?;
            // The bitmap comes after the maps, so that it has all their clusters, and those of
            // their pages.
            commit.bitmap_pages = shared.space().take_stale();
            self.stage_bitmap(&commit.bitmap_pages, shared)?;
            let mut superblock = self.next_superblock(shared);
            let doubts = Superblock::HAS_STALE_IDS | Superblock::KEEPS_LOG;
            superblock.flags = (superblock.flags.get() & !doubts | Superblock::HAS_IDS).into();
            match self.log.is_kept && catalog.has_damage {
                true => superblock.flags |= Superblock::KEEPS_LOG,
                false => superblock.log_id = random_id().into(),
            }
            superblock.next_id = catalog.next_id.into();
            (superblock.directory, superblock.bitmap) = (self.directory.root(), self.bitmap.root());
            commit.superblock = Some(superblock);
        }
        Ok(())
    }

    fn stage_volume(
        &mut self,
        index: u32,
        map: &Map,
        changes: &Changes,
        shared: &Shared,
    ) -> Result<Pointer, IoError> {
        let ([leaves, pieces], pages) = (self.maps.entry(index).or_default(), &mut self.pages);
        let mut changed = Vec::new();
        for &number in &changes.leaves {
            let leaf = map.leaves.get(&number).filter(|leaf| leaf.mapped() > 0);
            let pointer = leaf.map(|leaf| store(&leaf.stored, || leaf.encode(), pages, shared));
            changed.push((number, pointer.transpose()?));
        }
        leaves.update(changed, pages, shared)?;
        if changes.has_pieces {
            let all = map
                .pieces
                .leaves()
                .map(|leaf| store(&leaf.stored, || leaf.encode(), pages, shared));
            let all = all.collect::<Result<Vec<_>, _>>()?;
            pieces.update(pieces.differences(&all), pages, shared)?;
        }
        let pointer = pages.stage(&map.record.encode([leaves.root(), pieces.root()]), shared)?;
        Ok(Pointer { family: map.record.family.into(), ..pointer })
    }

    fn stage_bitmap(&mut self, stale: &BTreeSet<u32>, shared: &Shared) -> Result<(), IoError> {
        let mut changes = Vec::new();
        for &index in stale {
            let page = shared.space().bitmap_page(index);
            let pointer = (page != [0; PAGE]).then(|| self.pages.stage(&page, shared));
            changes.push((index, pointer.transpose()?));
        }
        self.bitmap.update(changes, &mut self.pages, shared)
    }

    /// Takes back a commit whose pages could not be stored, and returns its changes to the volumes.
    pub(crate) fn unstage(&mut self, commit: Commit, catalog: &mut Catalog, shared: &Shared) {
        self.end_trees(&commit, Tree::undo);
        let places = self.pages.undo(shared);
        for (_, volume) in catalog.all() {
            let is_undone = |it: Pointer| places.contains(&it.offset.get());
            let map = volume.lock();
            let all = map.leaves.values().map(|leaf| &leaf.stored);
            let all = all.chain(map.pieces.leaves().map(|leaf| &leaf.stored));
            all.filter(|it| it.get().is_some_and(is_undone)).for_each(|it| it.set(None));
        }
        commit.bitmap_pages.into_iter().for_each(|index| shared.space().mark_stale(index));
        catalog.deleted.extend(commit.deleted);
        for Staged { index, volume, changes, .. } in commit.volumes {
            let mut map = volume.lock();
            match map.condition {
                Condition::Deleted => {
                    catalog.deleted.push(Deleted {
                        index,
                        family: map.record.family,
                        changes,
                        reservation: Reservation::default(),
                    });
                }
                _ => map.restore_changes(changes),
            }
        }
    }

    fn end_trees(&mut self, commit: &Commit, end: fn(&mut Tree)) {
        [&mut self.directory, &mut self.bitmap].into_iter().for_each(end);
        for index in commit.indexes() {
            if self.maps.get_mut(&index).is_some_and(|trees| {
                trees.iter_mut().for_each(end);
                trees.iter().all(Tree::is_empty)
            }) {
                self.maps.remove(&index);
            }
        }
    }

    /// Makes a commit's pages durable, and the data that they map.
    pub(crate) fn write_pages(
        &mut self,
        commit: &Commit,
        disk: &mut Disk,
        shared: &Shared,
    ) -> Result<(), IoError> {
        disk.run_all(self.pages.writes())?;
        flush(disk, shared)?;
        self.end_trees(commit, Tree::keep);
        commit.volumes.iter().for_each(|it| it.volume.lock().flushed_for_commit(it.mark));
        Ok(())
    }

    /// Writes and flushes the superblock, which makes the commit take effect. This can be repeated.
    pub(crate) fn write_superblock(
        &self,
        commit: &Commit,
        disk: &mut Disk,
        shared: &Shared,
    ) -> Result<(), IoError> {
        commit.superblock.map_or(Ok(()), |superblock| {
            disk.run_all([Transfer::Write { at: self.spare, page: &superblock.encode() }])?;
            flush(disk, shared)
        })
    }

    /// Tells the volumes of a commit that is durable, and returns the references that it has ended.
    pub(crate) fn finish(&mut self, commit: Commit, disk: &mut Disk, shared: &Shared) -> Retired {
        if let Some(superblock) = commit.superblock {
            let has_new_log =
                mem::replace(&mut self.superblock, superblock).log_id != superblock.log_id;
            self.end_log(has_new_log, shared);
            shared.journal.note_commit(superblock.generation.get());
            if shared.health.mark_open() {
                shared.journal.remove_previous();
            }
            if !commit.is_bare {
                self.pages.committed(shared, commit.has_damage);
            }
        }

        let thinned = HashSet::from_iter(commit.deleted.iter().map(|deleted| deleted.family));
        let before = mem::replace(&mut self.last_thinned, thinned);
        self.thinned_families.extend(before.union(&self.last_thinned));

        let mut retired = Retired::default();
        let mut release = |mut changes: Changes| {
            shared.journal.release_all(&changes.slots);
            retired.append(&mut changes.retired);
        };
        for Deleted { changes, mut reservation, .. } in commit.deleted {
            release(changes);
            shared.space().update_reservation(&mut reservation, Reservation::default());
        }
        for staged in commit.volumes {
            release(staged.changes);
            let mut map = staged.volume.lock();
            map.confirm(u64::MAX);
            map.trim_piece_pages(staged.piece_pages);
            if staged.has_dropped_leaf {
                map.update_reservation();
            }
            if staged.is_reverted {
                map.awaits_commit = false;
                map.thaw();
            }
            map.committed(staged.ticket);
        }

        if let Some(superblock) = commit.superblock {
            // The older superblock describes clusters that are about to be reused, so it must not
            // be what is left if the newer one decays. The next commit shows if this slot is bad.
            self.spare = SLOTS[usize::from(self.spare == SLOTS[0])];
            let _ = disk.run_all([Transfer::Write { at: self.spare, page: &superblock.encode() }]);
        }
        retired
    }
}

/// Where a leaf is stored. It is staged if it has changed.
fn store(
    stored: &Stored,
    encode: impl FnOnce() -> Page,
    pages: &mut Pages,
    shared: &Shared,
) -> Result<Pointer, IoError> {
    let staged = || pages.stage(&encode(), shared).inspect(|&pointer| stored.set(Some(pointer)));
    stored.get().map_or_else(staged, Ok)
}

pub(crate) fn flush(disk: &mut Disk, shared: &Shared) -> Result<(), IoError> {
    disk.run_all([Transfer::Flush]).inspect_err(|&error| shared.flush_failed(error))?;
    // A channel's flush may have been the one to hear of a loss.
    if shared.health.is_suspended() { Err(IoError::WritesLost) } else { Ok(()) }
}
