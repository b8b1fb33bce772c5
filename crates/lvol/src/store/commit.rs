//! Makes the maps durable: new pages, a flush, a superblock, a flush.
//!
//! The first flush also covers the data of every cluster that the new pages map. A commit that
//! fails before that has ended is taken back. From then on its superblock may be on the disk, so it
//! can only be finished.

use std::collections::{BTreeSet, HashMap};
use std::mem;
use std::sync::Arc;

use bdev::IoError;

use super::pages::Pages;
use super::tree::Tree;
use super::{Disk, Transfer};
use crate::format::{PAGE, Pointer, SLOTS, Superblock};
use crate::map::{Changes, Condition, Map, Mark, Retired};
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
    /// The tree of each volume's map, by its page in the directory.
    pub(super) maps: HashMap<u32, Tree>,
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
    /// Takes the changes of all volumes, and the given flushes, by page of the directory. Without
    /// changes, and unless `is_forced`, the commit is one flush.
    pub(crate) fn stage(
        &mut self,
        catalog: &mut Catalog,
        flushes: &HashMap<u32, u64>,
        is_forced: bool,
        shared: &Shared,
    ) -> Result<Commit, IoError> {
        let mut commit = Commit { has_damage: catalog.has_damage, ..Commit::default() };
        self.pages.begin();
        match self.stage_into(&mut commit, catalog, flushes, is_forced, shared) {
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
        flushes: &HashMap<u32, u64>,
        is_forced: bool,
        shared: &Shared,
    ) -> Result<(), IoError> {
        let mut records = Vec::new();
        commit.deleted = mem::take(&mut catalog.deleted);
        for deleted in &commit.deleted {
            self.maps.entry(deleted.index).or_default().truncate(0, &mut self.pages);
            records.push((deleted.index, None));
        }
        for (index, volume) in catalog.dirty(shared) {
            let mut map = volume.lock();
            let before = map.leaves.len();
            let changes = map.take_changes();
            let record = changes.any.then(|| self.stage_volume(index, &map, &changes, shared));
            commit.volumes.push(Staged {
                index,
                volume: volume.clone(),
                changes,
                ticket: flushes.get(&index).copied(),
                mark: map.mark(),
                has_dropped_leaf: map.leaves.len() < before,
                is_reverted: map.awaits_commit,
            });
            records.extend(record.transpose()?.map(|pointer| (index, Some(pointer))));
        }

        if is_forced || !records.is_empty() {
            self.directory.update(records, &mut self.pages, shared)?;
            // The bitmap comes after the maps, so that it has all their clusters, and those of
            // their pages.
            commit.bitmap_pages = shared.space().take_stale();
            self.stage_bitmap(&commit.bitmap_pages, shared)?;
            let mut superblock = self.next_superblock(shared);
            let doubts = Superblock::HAS_STALE_IDS;
            superblock.flags = (superblock.flags.get() & !doubts | Superblock::HAS_IDS).into();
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
        let mut leaves = Vec::new();
        for &number in &changes.leaves {
            let leaf = map.leaves.get(&number).filter(|leaf| leaf.mapped() > 0);
            if let Some(leaf) = leaf.filter(|leaf| leaf.stored().is_none()) {
                leaf.set_stored(Some(self.pages.stage(&leaf.encode(), shared)?));
            }
            leaves.push((number, leaf.and_then(|leaf| leaf.stored())));
        }
        let tree = self.maps.entry(index).or_default();
        tree.update(leaves, &mut self.pages, shared)?;
        let pointer = self.pages.stage(&map.record.encode(tree.root()), shared)?;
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
            let undone = map.leaves.values().filter(|leaf| leaf.stored().is_some_and(is_undone));
            undone.for_each(|leaf| leaf.set_stored(None));
        }
        commit.bitmap_pages.into_iter().for_each(|index| shared.space().mark_stale(index));
        catalog.deleted.extend(commit.deleted);
        for Staged { index, volume, changes, .. } in commit.volumes {
            let mut map = volume.lock();
            match map.condition {
                Condition::Deleted => {
                    catalog.deleted.push(Deleted {
                        index,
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
            if self.maps.get_mut(&index).is_some_and(|tree| {
                end(tree);
                tree.is_empty()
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
            self.superblock = superblock;
            shared.journal.note_commit(superblock.generation.get());
            if shared.health.mark_open() {
                shared.journal.remove_void();
            }
            if !commit.is_bare {
                self.pages.committed(shared, commit.has_damage);
            }
        }

        let mut retired = Retired::default();
        let mut release = |mut changes: Changes| {
            changes.slots.into_iter().for_each(|slot| shared.journal.release(slot));
            retired.append(&mut changes.retired);
        };
        for Deleted { changes, mut reservation, .. } in commit.deleted {
            release(changes);
            shared.space().update_reservation(&mut reservation, Reservation::default());
        }
        for staged in commit.volumes {
            release(staged.changes);
            let mut map = staged.volume.lock();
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

fn flush(disk: &mut Disk, shared: &Shared) -> Result<(), IoError> {
    disk.run_all([Transfer::Flush]).inspect_err(|&error| shared.flush_failed(error))?;
    // A channel's flush may have been the one to hear of a loss.
    if shared.health.is_suspended() { Err(IoError::WritesLost) } else { Ok(()) }
}
