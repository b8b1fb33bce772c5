//! Tracks a volume's new mappings until they are flushed, and undoes them after a failed flush.
//!
//! A dropped write would show what its place held before. So a subcluster in a place that may have
//! held other data is *unverified*, and is not read, until it is flushed. After a failed flush even
//! the base's cache proves nothing, so all that no commit has flushed is undone.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;
use std::sync::atomic::Ordering;

use super::{Condition, Map};
use crate::format::{Kind, Mask, random_id};
use crate::journal::Slot;

/// How many entries a volume keeps room for after a burst of first writes.
const KEPT_CAPACITY: usize = 1024;

/// Subclusters that have been mapped, and that no commit has flushed.
struct Installed {
    time: u64,
    index: u32,
    subs: Range<u32>,
    /// Where the first of them lay, or 0 if they were holes.
    old: u64,
    new: u64,
    slot: Slot,
    /// Whether the new place has only a copy of the old, so that no write is lost with it.
    is_copy: bool,
}

#[derive(Default)]
pub(super) struct Unflushed {
    /// A logical clock, which rises with each entry of `installed` and `unverified`.
    time: u64,
    installed: Vec<Installed>,
    /// The unverified subclusters of each of the volume's clusters, and when the last was written.
    unverified: BTreeMap<u32, (Mask, u64)>,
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

    #[inline]
    pub(super) fn has_unverified(&self, index: u32, mask: Mask) -> bool {
        self.unverified.get(&index).is_some_and(|(subs, _)| !(*subs & mask).is_empty())
    }

    pub(super) fn note_unverified(&mut self, index: u32, mask: Mask) {
        self.time += 1;
        let entry = self.unverified.entry(index).or_default();
        *entry = (entry.0 | mask, self.time);
    }

    /// Notes that these subclusters are holes.
    pub(super) fn forget(&mut self, index: u32, mask: Mask) {
        if self.unverified.get(&index).is_some_and(|(subs, _)| (*subs - mask).is_empty()) {
            self.unverified.remove(&index);
        }
    }
}

impl Map {
    /// Maps subclusters to a place that was counted for them and has been written. The journal has
    /// that in `slot`.
    #[inline]
    pub(super) fn install(
        &mut self,
        index: u32,
        subs: Range<u32>,
        place: u64,
        slot: Slot,
        is_copy: bool,
    ) {
        self.unflushed.time += 1;
        let (time, mut start) = (self.unflushed.time, subs.start);
        while start < subs.end {
            let run = self.lookup(index, start..subs.end);
            let (old, new, end) =
                (run.place, place + u64::from(start - subs.start), start + run.len);
            // One entry of the journal is for one cluster, and for subclusters in a row.
            let goes_on = |last: &&mut Installed| {
                let len = u64::from(last.subs.end - last.subs.start);
                (last.slot, last.is_copy) == (slot, is_copy)
                    && old == if last.old == 0 { 0 } else { last.old + len }
            };
            match self
                .unflushed
                .installed
                .last_mut()
                .filter(|last| last.subs.end == start)
                .filter(goes_on)
            {
                Some(last) => (last.time, last.subs.end) = (time, end),
                None => {
                    let installed =
                        Installed { time, index, subs: start..end, old, new, slot, is_copy };
                    self.unflushed.installed.push(installed);
                }
            }
            start = end;
        }
        self.assign(index, subs, place);
    }

    /// Maps the subclusters as they were before, where they have not changed again.
    fn uninstall(&mut self, &Installed { index, ref subs, old, new, .. }: &Installed) {
        let mut start = subs.start;
        while start < subs.end {
            let (run, skip) = (self.lookup(index, start..subs.end), u64::from(start - subs.start));
            if run.place == new + skip {
                // The old place is retired, and stays counted until a checkpoint has dropped it.
                let old = if old == 0 { 0 } else { old + skip };
                if old != 0 {
                    self.shared.space().share_part(self.shared.geometry.part_at(old, run.len));
                }
                self.assign(index, start..start + run.len, old);
            }
            start += run.len;
        }
    }

    pub(crate) fn mark(&self) -> Mark {
        Mark { time: self.unflushed.time, changes: self.activity.begin_flush() }
    }

    /// Notes that a flush which began after `mark` has succeeded.
    pub(crate) fn flushed(&mut self, mark: Mark) {
        self.activity.end_flush(mark.changes);
        self.verified(mark);
    }

    /// Notes that a flush which began after `mark` has succeeded, but has stored no mapping. Writes to
    /// a new place can then still be rolled back, and so do not count as flushed.
    pub(crate) fn verified(&mut self, mark: Mark) {
        let verified = self.unflushed.unverified.extract_if(.., |_, (_, time)| *time <= mark.time);
        Vec::from_iter(verified).into_iter().for_each(|(index, _)| self.publish(index));
    }

    /// Notes that the first flush of a commit has succeeded. Its mappings are then never rolled
    /// back.
    pub(crate) fn flushed_for_commit(&mut self, mark: Mark) {
        self.flushed(mark);
        self.unflushed.installed.retain(|installed| installed.time > mark.time);
        self.unflushed.installed.shrink_to(KEPT_CAPACITY);
        self.is_tentative = false;
    }

    /// Gives up the new mappings that no commit has flushed, and has the next flush fail if the
    /// volume may have lost writes. No change is in flight. Returns whether the loss is new.
    pub(crate) fn roll_back(&mut self, has_inherited_writes: bool) -> bool {
        let had_loss = self.activity.has_loss.load(Ordering::Acquire);
        self.cancel_copies();
        let installed = mem::take(&mut self.unflushed.installed);
        let has_new_data = installed.iter().any(|it| !it.is_copy);
        for installed in installed.iter().rev() {
            self.shared.journal.cancel(installed.slot);
            self.uninstall(installed);
        }
        mem::take(&mut self.unflushed.unverified).into_keys().for_each(|index| self.publish(index));
        if !installed.is_empty() {
            self.pending.has_mappings = true;
            // What was rolled back is missing from the homes, until a checkpoint frees it.
            self.give_up_homes();
            self.cover_pieces();
            self.touch();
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
