//! Replays the log, and the journal of a process that was killed.

use super::Map;
use crate::format::{Entry, LEAF, Mask, Part};
use crate::journal::{LOST, Slot};

impl Map {
    /// Whether an entry makes sense, and is newer than the map.
    pub(crate) fn lacks(&self, entry: &Entry) -> bool {
        let (geometry, range) = (self.shared.geometry, &entry.range);
        let len = range.end - range.start;
        (self.record.sequence + 1..LOST).contains(&entry.sequence)
            && range.end <= geometry.join(self.clusters(), 0)
            && len <= geometry.join(LEAF, 0)
            && entry.places().is_none_or(|_| {
                let space = self.shared.space();
                geometry.part_of(range).is_some()
                    && self.part_of(entry).is_some_and(|Part { cluster, mask }| {
                        space.can_hold_data(cluster) && (space.used(cluster) & mask).is_empty()
                    })
            })
    }

    fn part_of(&self, entry: &Entry) -> Option<Part> {
        self.shared.geometry.part_of(&entry.places()?)
    }

    /// Applies an entry that the map [lacks](Self::lacks). One of the journal has a `slot`, and its
    /// data is not known to be durable.
    fn apply(&mut self, entry: &Entry, slot: Option<Slot>) {
        let (index, subs) = self.shared.geometry.first_part(entry.range.clone());
        match (self.part_of(entry), slot) {
            (Some(part), Some(slot)) => {
                self.shared.space().share_part(part);
                self.unflushed.note_unverified(index, Mask::of(subs.clone()));
                self.install(index, subs, entry.value, slot, false);
            }
            (Some(part), None) => {
                self.shared.space().share_part(part);
                self.assign(index, subs, entry.value);
            }
            (None, _) if entry.range.is_empty() => self.record.content = entry.value,
            (None, _) => self.clear(entry.range.clone()),
        }
        self.pending.has_mappings |= slot.is_some() && !entry.range.is_empty();
        self.record.sequence = entry.sequence;
        self.changes.slots.extend(slot);
        self.touch();
    }

    /// Applies an entry of the journal. Returns false if there is no need, or if the entry makes no
    /// sense; its slot is then the caller's.
    pub(crate) fn replay_journal(&mut self, slot: Slot, entry: &Entry) -> bool {
        if entry.sequence == LOST {
            return self.replay_loss(slot);
        }
        self.lacks(entry).then(|| self.apply(entry, Some(slot))).is_some()
    }

    /// Applies an entry of the log that the map lacks, and that is in its last record if `is_last`.
    pub(crate) fn replay_log(&mut self, entry: &Entry, is_last: bool) {
        self.apply(entry, None);
        entry.places().filter(|_| is_last).into_iter().for_each(|it| self.note_unconfirmed(it));
    }

    /// Passes over an entry of the log whose data is not there. No other data may come to lie in
    /// its place for as long as the log has the entry.
    pub(crate) fn skip_log(&mut self, entry: &Entry) {
        if let Some(part) = self.part_of(entry) {
            self.shared.space().share_part(part);
            self.changes.retired.add_part(part);
        }
        self.record.sequence = entry.sequence;
        self.touch();
    }
}
