//! A file in which a host records the commits that it has seen, so that it never serves older data.
//!
//! The members alone cannot tell: a mirror that was failed knows nothing of that. The file is
//! overwritten in place, which takes no space. Between commits, [leases](super::leasing) tell age.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use zerocopy::IntoBytes;

use crate::format::history::{Seen, SeenSlot};
use crate::format::superblock::Label;
use crate::format::table::{Table, random_id};
use crate::geometry::{Mask, ROW, bit, each};
use crate::shared::{State, View};

pub(super) struct History {
    path: Option<PathBuf>,
    seen: Option<Seen>,
    is_synced: bool,
    /// Whether the file lags, since it could not be written.
    has_failed: bool,
}

pub(super) fn path(folder: &Path, array: u128) -> PathBuf {
    folder.join(format!("raid-{array:032x}.seen"))
}

impl History {
    /// Reads the history. A file that is absent or damaged counts as empty.
    pub(super) fn load(folder: Option<&Path>, array: u128) -> Self {
        let path = folder.map(|folder| path(folder, array));
        let copies = path.as_ref().and_then(|path| fs::read(path).ok()).unwrap_or_default();
        let seen = copies.chunks(ROW).filter_map(Seen::decode).max_by_key(|it| it.sequence.get());
        Self { path, seen, is_synced: true, has_failed: false }
    }

    /// The commit that the array is known to have reached.
    pub(super) fn commit(&self) -> Option<u64> {
        self.seen.map(|seen| seen.commit.get())
    }

    fn slot(&self, slot: usize, id: u64) -> Option<SeenSlot> {
        self.seen.map(|seen| seen.slots[slot]).filter(|seen| seen.id == id)
    }

    pub(super) fn has_seen_later(&self, label: &Label) -> bool {
        self.slot(label.slot, label.id()).is_some_and(|seen| seen.commit > label.table.commit)
    }

    /// Forgets the commits, since older members have been adopted.
    pub(super) fn forget_commits(&mut self) {
        if let Some(seen) = &mut self.seen {
            seen.commit = 0.into();
            seen.slots.iter_mut().for_each(|slot| slot.commit = 0.into());
        }
    }

    /// Finds out which members have kept their caches. If some data is on none of those members,
    /// the array gets a new cache epoch.
    pub(super) fn compare_caches(&self, state: &mut State, has_cache: bool) -> io::Result<()> {
        let (view, mut sum) = (state.view.clone(), 0_u64);
        for (slot, device) in view.serving().filter(|(slot, _)| view.readable & bit(*slot) != 0) {
            let (epoch, seen) =
                (device.bdev.cache_epoch(), self.slot(slot, state.table.slots[slot].id));
            let has_kept = seen.is_none_or(|seen| seen.cache_epoch == epoch)
                && !device.bdev.has_failed_flush()
                && !device.lease.get().is_some_and(|lease| lease.has_lost_writes());
            state.kept_cache |= Mask::from(has_kept) << slot;
            sum = sum.wrapping_add(epoch);
        }
        state.cache_epoch = match self.seen {
            _ if !has_cache => 0,
            None => sum,
            Some(seen) if state.table.geometry.survives_on(state.kept_cache) => {
                seen.cache_epoch.get()
            }
            Some(_) => random_id()?,
        };
        Ok(())
    }

    /// Records what `table` says that its members have. That is the commit before the table's own,
    /// so a member is still current after damage to its later superblock. A change of membership is
    /// in both.
    ///
    /// A failure is only logged, since a file that lags is better than an array that stops.
    pub(super) fn note(&mut self, table: &Table, view: &View, cache_epoch: u64, syncs: bool) {
        let Some(path) = &self.path else { return };
        let mut seen = self.seen.unwrap_or_else(Seen::new);
        let on_all = each(table.in_sync()).map(|slot| table.slots[slot].seen).min().unwrap_or(0);
        // Replicas acknowledge nothing under a commit that has not reached a quorum.
        let reached = table.quorum.map_or(on_all, |_| table.confirmed);
        (seen.commit, seen.cache_epoch) =
            (seen.commit.get().max(reached).into(), cache_epoch.into());
        for (slot, device) in
            view.serving().filter(|(slot, _)| table.in_service() & bit(*slot) != 0)
        {
            let (id, commit) = (table.slots[slot].id, table.slots[slot].seen);
            let commit = self.slot(slot, id).map_or(commit, |it| it.commit.get().max(commit));
            let cache_epoch = device.bdev.cache_epoch().into();
            seen.slots[slot] = SeenSlot { id: id.into(), commit: commit.into(), cache_epoch };
        }
        if self.seen == Some(seen) && !self.has_failed {
            return;
        }
        // Until a copy is durable, the other is left alone.
        let was_synced = self.is_synced && !self.has_failed;
        seen.sequence += u64::from(was_synced);
        let written = write(path, seen, syncs || self.has_failed);
        if let Some(error) = written.as_ref().err().filter(|_| !self.has_failed) {
            tracing::warn!("cannot write {path:?}, so an older member may go unnoticed: {error}");
        }
        (self.seen, self.is_synced, self.has_failed) = (Some(seen), syncs, written.is_err());
    }
}

fn write(path: &Path, seen: Seen, syncs: bool) -> io::Result<()> {
    let file = File::options().write(true).create(true).truncate(false).open(path)?;
    let is_new = file.metadata()?.len() < 2 * ROW as u64;
    let mut copy = [0; ROW];
    copy[..size_of::<Seen>()].copy_from_slice(seen.sealed().as_bytes());
    for nth in (0..2).filter(|&nth| is_new || nth == seen.sequence.get() % 2) {
        file.write_all_at(&copy, nth * ROW as u64)?;
    }
    if syncs || is_new {
        file.sync_data()?;
    }
    if is_new {
        durable_file::sync_parent(path)?;
    }
    Ok(())
}
