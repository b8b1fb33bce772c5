//! A volume's changes that are not durable yet, on their way to the journal and the log.
//!
//! A flush after a few small first writes is one record of the log, which has the checksums of their
//! data, and one flush of the base. Any other takes a checkpoint.
//!
//! The last record may outlive its data in a power failure, so it counts only where the checksums
//! hold. Its data must therefore stay as it is until a later record or a checkpoint *confirms* it.

use std::mem;
use std::ops::Range;
use std::sync::atomic::Ordering;

use super::{Map, Route};
use crate::format::{Entry, LOG_ENTRIES, LogEntry, MAX_CHECKSUMMED};
use crate::journal::Slot;

/// The most bytes that a volume checksums for one flush. Beyond that, a second flush costs less.
const MAX_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub(super) struct Pending {
    /// Whether any change is not durable.
    pub(super) any: bool,
    /// Whether any such change is of the mappings.
    pub(super) has_mappings: bool,
    /// Whether only a checkpoint can store the changes. Otherwise `entries` has them all.
    needs_checkpoint: bool,
    entries: Vec<LogEntry>,
    bytes: u64,
    /// The journal's last entry, while a write that follows it can extend it.
    last: Option<(Slot, Entry)>,
    /// The places that records which are not confirmed map, each with its record's serial number.
    unconfirmed: Vec<(u64, Range<u64>)>,
}

#[inline]
fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

impl Pending {
    pub(super) fn require_checkpoint(&mut self) {
        (self.any, self.needs_checkpoint) = (true, true);
        self.entries.clear();
    }

    /// Starts afresh, since a commit has taken the changes.
    pub(super) fn reset(&mut self) {
        self.entries.clear();
        let (entries, unconfirmed) =
            (mem::take(&mut self.entries), mem::take(&mut self.unconfirmed));
        *self = Self { entries, unconfirmed, ..Self::default() };
    }

    /// Stops the journal's last entry from being extended.
    pub(super) fn end_run(&mut self) {
        self.last = None;
    }

    /// Whether the checksum of any of these places is in a record, or on its way to one.
    pub(super) fn is_checksummed(&self, places: &Range<u64>) -> bool {
        self.is_unconfirmed(places) || self.is_waiting(places)
    }

    #[inline]
    fn is_unconfirmed(&self, places: &Range<u64>) -> bool {
        self.unconfirmed.iter().any(|(_, other)| overlap(other, places))
    }

    #[inline]
    fn is_waiting(&self, places: &Range<u64>) -> bool {
        self.entries.iter().filter_map(|it| it.entry.places()).any(|other| overlap(&other, places))
    }
}

impl Map {
    #[inline]
    pub(super) fn take_slot(&self) -> Result<Slot, Route> {
        let (slot, is_crowded) = self.shared.journal.take();
        if is_crowded {
            self.shared.commit_thread.notify();
        }
        slot.ok_or(Route::Blocked)
    }

    #[inline]
    pub(crate) fn is_loggable(&self) -> bool {
        !self.pending.needs_checkpoint && self.shared.has_log.load(Ordering::Relaxed)
    }

    /// Whether a first write of `len` bytes should have its checksum taken.
    #[inline]
    pub(super) fn wants_checksum(&self, len: u32) -> bool {
        self.is_loggable()
            && len <= MAX_CHECKSUMMED
            && self.pending.bytes + u64::from(len) <= MAX_BYTES
    }

    /// Records a change, as an [`Entry`] describes it. Returns the slot that has it, which is an
    /// earlier one if that entry could be extended.
    #[inline]
    pub(super) fn record(
        &mut self,
        slot: Slot,
        range: Range<u64>,
        value: u64,
        checksum: Option<u32>,
    ) -> Slot {
        let (volume, sequence) = (self.record.id, self.record.sequence + 1);
        let (entry, geometry) = (Entry { sequence, volume, range, value }, self.shared.geometry);
        let pending = &mut self.pending;
        pending.has_mappings |= !entry.range.is_empty();
        let places = entry.places();
        let has_room = pending.entries.len() < LOG_ENTRIES && !pending.needs_checkpoint;
        if has_room && (checksum.is_some() || places.is_none()) {
            pending.bytes += places.as_ref().map_or(0, |it| geometry.offset_of(it.end - it.start));
            pending
                .entries
                .push(LogEntry { entry: entry.clone(), checksum: checksum.unwrap_or(0) });
        } else {
            pending.require_checkpoint();
            if let Some((earlier, last)) = &mut pending.last
                && places.is_some()
                && last.range.end == entry.range.start
                && last.places().is_some_and(|places| places.end == value)
                && [last.range.end, value].iter().all(|&it| geometry.split(it).1 != 0)
            {
                last.range.end = entry.range.end;
                self.shared.journal.extend(*earlier, last);
                self.shared.journal.release(slot);
                return *earlier;
            }
        }
        self.shared.journal.record(slot, &entry);
        self.record.sequence = sequence;
        pending.last = Some((slot, entry));
        self.changes.slots.push(slot);
        self.mark_changed();
        slot
    }

    /// Says why a write cannot change these places now, if it cannot.
    #[inline]
    pub(super) fn admit_overwrite(&mut self, places: &Range<u64>) -> Result<(), Route> {
        if self.pending.is_unconfirmed(places) {
            if self.pending_ticket().is_none() {
                self.ask_flush();
            }
            return Err(Route::Blocked);
        }
        if self.pending.is_waiting(places) {
            self.pending.require_checkpoint();
        }
        Ok(())
    }

    /// How many entries the volume's changes take in the log, unless they need a checkpoint.
    pub(crate) fn log_entries(&self) -> Option<usize> {
        self.is_loggable().then_some(self.pending.entries.len())
    }

    /// Moves the changes to the record with this serial number. Returns false if they do not fit,
    /// or need a checkpoint.
    pub(crate) fn take_for_log(&mut self, serial: u64, record: &mut Vec<LogEntry>) -> bool {
        if self.log_entries().is_none_or(|count| record.len() + count > LOG_ENTRIES) {
            return false;
        }
        let Pending { entries, unconfirmed, .. } = &mut self.pending;
        unconfirmed.extend(entries.iter().filter_map(|it| Some((serial, it.entry.places()?))));
        record.append(entries);
        self.pending.reset();
        true
    }

    /// Takes back the changes of a commit that has failed.
    pub(crate) fn commit_failed(&mut self, has_mappings: bool) {
        self.pending.has_mappings |= has_mappings;
        self.touch();
    }

    /// Notes that the last record of a log that was replayed maps these places.
    pub(super) fn note_unconfirmed(&mut self, places: Range<u64>) {
        self.pending.unconfirmed.push((0, places));
    }

    /// Notes that the records before the one with this serial number are confirmed.
    pub(crate) fn confirm(&mut self, serial: u64) {
        let before = self.pending.unconfirmed.len();
        self.pending.unconfirmed.retain(|(other, _)| *other >= serial);
        if self.pending.unconfirmed.len() < before {
            self.notify();
        }
    }

    /// Marks the volume as having a change for the next flush, and for the next checkpoint.
    #[inline]
    pub(super) fn mark_changed(&mut self) {
        self.pending.any = true;
        if !mem::replace(&mut self.changes.any, true) {
            self.shared.changed.lock().insert(self.record.id);
            self.shared.commit_thread.notify();
        }
        self.mark_dirty();
    }

    #[inline]
    pub(super) fn mark_dirty(&self) {
        if !self.activity.is_dirty.load(Ordering::Relaxed) {
            self.activity.is_dirty.store(true, Ordering::Release);
            self.shared.dirty.lock().insert(self.record.id);
        }
    }

    /// Marks the record as changed, for a checkpoint to store.
    pub(crate) fn touch(&mut self) {
        self.pending.require_checkpoint();
        self.pending.end_run();
        self.mark_changed();
    }
}
