//! Tracks a volume's new clusters until they are flushed, and undoes them after a failed flush.
//!
//! A dropped write would show what its cluster held before. So a cluster that may have held other
//! data is *unverified*, and is not read, until its newly written sectors are flushed. After a
//! failed flush even the base's cache proves nothing, so all that no commit has flushed is undone.

use std::collections::BTreeMap;
use std::mem;
use std::sync::atomic::Ordering;

use super::{Condition, Map};
use crate::format::{Kind, random_id};
use crate::journal::Slot;

/// A cluster that has been mapped, and that no commit has flushed.
struct Installed {
    time: u64,
    index: u32,
    old: u32,
    new: u32,
    slot: Slot,
}

#[derive(Default)]
pub(super) struct Unflushed {
    /// A logical clock, which rises with each entry of `installed` and `unverified`.
    time: u64,
    installed: Vec<Installed>,
    /// When each unverified cluster of the volume was last written.
    unverified: BTreeMap<u32, u64>,
    /// The journal's entry for a loss that has not been reported.
    loss: Option<Slot>,
}

/// The moment before a flush of the base.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mark {
    time: u64,
    changes: u64,
}

impl Unflushed {
    #[inline]
    pub(super) fn is_unverified(&self, index: u32) -> bool {
        self.unverified.contains_key(&index)
    }

    pub(super) fn unverified(&self) -> impl Iterator<Item = u32> {
        self.unverified.keys().copied()
    }

    pub(super) fn note_unverified(&mut self, index: u32) {
        self.time += 1;
        self.unverified.insert(index, self.time);
    }

    /// Notes that the volume no longer has the cluster.
    pub(super) fn forget(&mut self, index: u32) {
        self.unverified.remove(&index);
    }
}

impl Map {
    /// Maps a cluster that was counted for it and has been written in full.
    pub(super) fn set_new(&mut self, index: u32, new: u32, slot: Slot) {
        self.unflushed.time += 1;
        let (time, old) = (self.unflushed.time, self.get(index));
        self.unflushed.installed.push(Installed { time, index, old, new, slot });
        self.set(index, new);
    }

    /// Whether the volume has this cluster of the pool at `index`, and no commit has flushed it.
    pub(super) fn is_new(&self, index: u32, cluster: u32) -> bool {
        self.cows.find(index).is_some_and(|cow| cow.cluster == cluster)
            || self.unflushed.installed.iter().rev().any(|installed| installed.new == cluster)
    }

    pub(crate) fn mark(&self) -> Mark {
        Mark { time: self.unflushed.time, changes: self.activity.begin_flush() }
    }

    /// Notes that a flush which began after `mark` has succeeded.
    pub(crate) fn flushed(&mut self, mark: Mark) {
        self.activity.end_flush(mark.changes);
        let verified = self.unflushed.unverified.extract_if(.., |_, time| *time <= mark.time);
        for (index, _) in Vec::from_iter(verified) {
            if self.cows.find(index).is_none() {
                self.publish(index, false);
            }
        }
    }

    /// Notes that the first flush of a commit has succeeded. Its clusters are then never rolled
    /// back.
    pub(crate) fn flushed_for_commit(&mut self, mark: Mark) {
        self.flushed(mark);
        self.unflushed.installed.retain(|installed| installed.time > mark.time);
        self.is_tentative = false;
    }

    /// Gives up the new clusters that no commit has flushed, and has the next flush fail if the
    /// volume may have lost writes. No change is in flight. Returns whether the loss is new.
    pub(crate) fn roll_back(&mut self, has_inherited_writes: bool) -> bool {
        let had_loss = self.activity.has_loss.load(Ordering::Acquire);
        let has_new_data = self.cows.has_writes() || !self.unflushed.installed.is_empty();
        for index in Vec::from_iter(self.cows.indexes()) {
            self.drop_cow(index);
        }
        self.unflushed.unverified.clear();
        let installed = mem::take(&mut self.unflushed.installed);
        for &Installed { index, old, new, slot, .. } in installed.iter().rev() {
            self.shared.journal.set_sequence(slot, 0);
            if self.get(index) == new {
                // The old cluster is retired, and stays counted until a commit has dropped it.
                if old != 0 {
                    self.shared.space().share(old);
                }
                self.set(index, old);
                self.publish(index, false);
            }
        }
        let had_unflushed = self.activity.end_flush(self.activity.begin_flush());
        if had_unflushed || has_inherited_writes || has_new_data {
            self.note_loss();
        }
        if self.record.kind == Kind::Thick {
            self.update_reservation();
        }
        !had_loss && self.activity.has_loss.load(Ordering::Acquire)
    }

    /// Notes that the volume may have lost writes, so that its next flush fails.
    pub(crate) fn note_loss(&mut self) {
        let is_usable = matches!(self.condition, Condition::Sound | Condition::Frozen);
        if is_usable && self.record.kind != Kind::Snapshot {
            self.activity.losses.fetch_add(1, Ordering::AcqRel);
            if !self.activity.has_loss.swap(true, Ordering::AcqRel) {
                self.unflushed.loss = self.shared.journal.record_loss(self.record.id);
            }
            self.set_content(if self.record.content == 0 { 0 } else { random_id() });
        }
    }

    /// Restores a loss that the journal has an entry for. Returns false if the entry is a
    /// duplicate.
    pub(super) fn replay_loss(&mut self, slot: Slot) -> bool {
        let is_first = !self.activity.has_loss.swap(true, Ordering::AcqRel);
        self.unflushed.loss = self.unflushed.loss.or(Some(slot));
        is_first
    }

    /// Clears the loss, so that later flushes succeed.
    pub(crate) fn forget_loss(&mut self) {
        if self.activity.has_loss.swap(false, Ordering::AcqRel) {
            self.shared.journal.forget_loss(self.unflushed.loss.take());
        }
    }
}
