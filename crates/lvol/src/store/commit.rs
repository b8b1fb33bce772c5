//! Makes the maps durable: new pages, a flush, a superblock, a flush.
//!
//! The first flush also covers the data of every cluster that the new pages map.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;

use bdev::IoError;

use super::pages::Pages;
use super::tree::Tree;
use super::{Disk, Transfer};
use crate::format::{PAGE, Pointer, SLOTS, Superblock};
use crate::journal::Slot;
use crate::map::{Changes, Map, Retired};
use crate::pool::Catalog;
use crate::shared::Shared;
use crate::space::Booking;
use crate::volume::VolumeState;

/// The metadata as it is stored.
pub(crate) struct Store {
    pub(crate) superblock: Superblock,
    /// The offset of the superblock that the next commit replaces.
    pub(super) spare: u64,
    pub(super) pages: Pages,
    pub(super) directory: Tree,
    pub(super) bitmap: Tree,
    /// By page of the directory.
    pub(super) maps: HashMap<u32, Tree>,
}

/// A commit that has been staged.
#[derive(Default)]
pub(crate) struct Commit {
    has_superblock: bool,
    has_damage: bool,
    /// Each with the flush that this satisfies, and whether it has dropped a leaf.
    volumes: Vec<(Arc<VolumeState>, Option<u64>, bool)>,
    bookings: Vec<Booking>,
    slots: Vec<Slot>,
    retired: Retired,
}

impl Commit {
    fn absorb(&mut self, mut changes: Changes) {
        self.slots.append(&mut changes.slots);
        self.retired.append(&mut changes.retired);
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
        let (mut commit, mut records) = (Commit::default(), Vec::new());
        for deleted in mem::take(&mut catalog.deleted) {
            self.maps.remove(&deleted.index).unwrap_or_default().clear(&mut self.pages);
            records.push((deleted.index, None));
            commit.bookings.push(deleted.booking);
            commit.absorb(deleted.changes);
        }
        for (index, volume) in catalog.dirty(shared) {
            let mut map = volume.lock();
            let before = map.leaves.len();
            let changes = map.take_changes();
            if changes.any {
                records.push((index, Some(self.stage_volume(index, &map, &changes, shared)?)));
            }
            let has_shrunk = map.leaves.len() < before;
            commit.volumes.push((volume.clone(), flushes.get(&index).copied(), has_shrunk));
            commit.absorb(changes);
        }

        commit.has_damage = catalog.has_damage;
        commit.has_superblock = is_forced || !records.is_empty();
        if commit.has_superblock {
            self.directory.update(records, &mut self.pages, shared)?;
            // After the maps, so that it has all of their clusters, and those of their pages.
            self.stage_bitmap(shared)?;
            let superblock = &mut self.superblock;
            superblock.generation += 1;
            superblock.session = shared.journal.session.into();
            superblock.clusters = shared.space().total().into();
            superblock.next_id = catalog.next_id.into();
            (superblock.directory, superblock.bitmap) = (self.directory.root(), self.bitmap.root());
        }
        Ok(commit)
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
            if let Some(leaf) = leaf.filter(|leaf| leaf.stored.get().is_none()) {
                let pointer = self.pages.stage(&leaf.encode(), shared)?;
                leaf.stored.get_or_init(|| pointer);
            }
            leaves.push((number, leaf.and_then(|leaf| leaf.stored.get().copied())));
        }
        let tree = self.maps.entry(index).or_default();
        tree.update(leaves, &mut self.pages, shared)?;
        let pointer = self.pages.stage(&map.record.encode(tree.root()), shared)?;
        Ok(Pointer { family: map.record.family.into(), ..pointer })
    }

    fn stage_bitmap(&mut self, shared: &Shared) -> Result<(), IoError> {
        let (stale, mut changes) = (shared.space().take_stale(), Vec::new());
        for index in stale {
            let page = shared.space().bitmap_page(index);
            let pointer = (page != [0; PAGE]).then(|| self.pages.stage(&page, shared));
            changes.push((index, pointer.transpose()?));
        }
        self.bitmap.update(changes, &mut self.pages, shared)
    }

    /// Stores a staged commit, tells its volumes, and returns the references that it has ended.
    pub(crate) fn write(
        &mut self,
        commit: Commit,
        disk: &mut Disk,
        shared: &Shared,
    ) -> Result<Retired, IoError> {
        let flush = |disk: &mut Disk| {
            disk.run_all([Transfer::Flush]).inspect_err(|&error| shared.flush_failed(error))
        };
        let page = &self.superblock.encode();
        disk.run_all(self.pages.writes())?;
        flush(disk)?;
        // A channel's flush may have been the one to hear of a loss.
        shared.health()?;
        if commit.has_superblock {
            disk.run_all([Transfer::Write { at: self.spare, page }])?;
            flush(disk)?;
            shared.journal.note_commit(self.superblock.generation.get());
            self.pages.committed(shared, commit.has_damage);
        }

        commit.slots.into_iter().for_each(|slot| shared.journal.release(slot));
        for mut booking in commit.bookings {
            shared.space().rebook(&mut booking, Booking::default());
        }
        for (volume, ticket, has_shrunk) in commit.volumes {
            let mut map = volume.lock();
            if has_shrunk {
                map.rebook();
            }
            map.committed(ticket);
        }

        if commit.has_superblock {
            // The older superblock describes clusters that are about to be reused, so it must not
            // be what is left if the newer one decays. The next commit shows if this slot is bad.
            self.spare = SLOTS[usize::from(self.spare == SLOTS[0])];
            let _ = disk.run_all([Transfer::Write { at: self.spare, page }]);
        }
        Ok(commit.retired)
    }
}
