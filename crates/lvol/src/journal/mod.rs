//! The changes of maps since the last commit, in a mapped file that outlives the process.
//!
//! A guest does not notice that its daemon was killed, so it counts on unflushed writes as well.
//! Their data is in the base's cache, and the journal says where. The journal is never synced, and
//! is replayed only within one boot. A running pool only writes it, and each entry counts from its
//! last store.

mod file;

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

pub(crate) use file::Found;

use crate::format::{Geometry, random_id};
use crate::map::Sectors;
use file::{Mapped, Place};

const MAGIC: u64 = u64::from_le_bytes(*b"VHTJRNL\x01");

/// How many words the header has. The first is the magic number.
const HEADER: usize = 8;
const BOOT: Range<usize> = 1..3;
const GENERATION: usize = 3;
const BASE_EPOCH: usize = 4;
const HAS_BASE_EPOCH: usize = 5;
const UNLISTED: usize = 6;

/// How many words an entry has before its bitmap.
const ENTRY: usize = 8;
const SEQUENCE: usize = 0;
const VOLUME: usize = 1;
const START: usize = 2;
const END: usize = 3;
const CLUSTER: usize = 4;
const CONTENT: usize = 5;

/// The sequence number of a COW cluster that is not complete.
pub(crate) const OPEN: u64 = u64::MAX;
/// The sequence number of an entry which says that its volume has lost writes.
pub(crate) const LOST: u64 = 1 << 63;

/// The index of an entry that is in use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot(usize);

#[derive(Debug, Default)]
pub(crate) struct Entry {
    pub(crate) sequence: u64,
    pub(crate) volume: u64,
    /// The volume's clusters that the entry covers: one, unless they are unmapped.
    pub(crate) range: Range<u32>,
    /// The pool's cluster that the range now maps to, or 0.
    pub(crate) cluster: u32,
    /// The volume's new content id, if the range is empty.
    pub(crate) content: u64,
}

pub(crate) struct Journal {
    /// The mapped file. Without one, the journal only counts uncommitted changes.
    file: OnceLock<Mapped>,
    /// Where the file belongs, or `None` if no file is wanted.
    place: Option<Place>,
    /// How many volumes have lost writes, and have no entry that says so.
    unlisted: Mutex<i64>,
    pub(crate) session: u64,
    stride: usize,
    slots: usize,
    free: Mutex<Vec<Slot>>,
    /// Whether a caller has found no free slot. It is set under the lock of `free`.
    was_short: AtomicBool,
}

impl Journal {
    pub(crate) fn detached(geometry: Geometry) -> Self {
        let stride = ENTRY + Sectors::words_for(geometry);
        let slots = ((1 << 18) / stride).min(2048);
        let free = Mutex::new((0..slots).rev().map(Slot).collect());
        Self {
            file: OnceLock::new(),
            place: None,
            unlisted: Mutex::new(0),
            session: random_id(),
            stride,
            slots,
            free,
            was_short: false.into(),
        }
    }

    /// Whether a file is wanted, and its filesystem had no space for it. A write then completes
    /// only once its cluster is in a commit.
    #[inline]
    pub(crate) fn is_missing(&self) -> bool {
        self.place.is_some() && !self.is_working()
    }

    /// Whether what is recorded outlives the process.
    #[inline]
    pub(crate) fn is_working(&self) -> bool {
        self.file.get().is_some_and(|file| !file.mapping.is_faulted())
    }

    /// Whether the journal has a file that it can no longer write, as on a full copy-on-write
    /// filesystem.
    pub(crate) fn is_faulted(&self) -> bool {
        self.file.get().is_some() && !self.is_working()
    }

    fn load(&self, index: usize) -> u64 {
        self.file.get().map_or(0, |file| file.words[index].load(Ordering::Acquire))
    }

    /// The entries that the last user left, oldest first. Their slots are then in use.
    pub(crate) fn recover(&self) -> Vec<(Slot, Entry)> {
        let mut entries = Vec::new();
        self.free.lock().retain(|&slot| {
            let word = |index: usize| self.load(self.start_of(slot) + index);
            let number = |index| u32::try_from(word(index)).unwrap_or(u32::MAX);
            let (sequence, volume, cluster) = (word(SEQUENCE), word(VOLUME), number(CLUSTER));
            let (range, content) = (number(START)..number(END), word(CONTENT));
            let entry = Entry { sequence, volume, range, cluster, content };
            entries.extend((sequence != 0).then_some((slot, entry)));
            sequence == 0
        });
        entries.sort_by_key(|(_, entry)| entry.sequence);
        entries
    }

    /// The words of the bitmap of a recovered entry.
    pub(crate) fn written(&self, slot: Slot) -> impl Iterator<Item = u64> {
        let bitmap = self.start_of(slot) + ENTRY..self.start_of(slot) + self.stride;
        bitmap.map(|index| self.load(index))
    }

    pub(crate) fn take(&self) -> Option<Slot> {
        let mut free = self.free.lock();
        if free.is_empty() {
            self.was_short.store(true, Ordering::Relaxed);
        }
        free.pop()
    }

    /// Whether anyone has found no slot since the last call.
    pub(crate) fn take_shortage(&self) -> bool {
        self.was_short.swap(false, Ordering::Relaxed)
    }

    /// Whether it is time for a commit, so that no one has to wait for a slot.
    pub(crate) fn is_crowded(&self) -> bool {
        self.free.lock().len() < self.slots / 2
    }

    pub(crate) fn record(&self, slot: Slot, entry: &Entry) {
        let start = self.start_of(slot);
        (ENTRY..self.stride).for_each(|index| self.store(start + index, 0));
        self.store(start + VOLUME, entry.volume);
        self.store(start + START, entry.range.start.into());
        self.store(start + END, entry.range.end.into());
        self.store(start + CLUSTER, entry.cluster.into());
        self.store(start + CONTENT, entry.content);
        self.set_sequence(slot, entry.sequence);
    }

    #[inline]
    pub(crate) fn set_written(&self, slot: Slot, index: usize, word: u64) {
        self.store(self.start_of(slot) + ENTRY + index, word);
    }

    pub(crate) fn set_sequence(&self, slot: Slot, sequence: u64) {
        self.store(self.start_of(slot) + SEQUENCE, sequence);
    }

    pub(crate) fn release(&self, slot: Slot) {
        self.set_sequence(slot, 0);
        self.free.lock().push(slot);
    }

    pub(crate) fn note_commit(&self, generation: u64) {
        self.store(GENERATION, generation);
    }

    /// Marks the journal as one that must not be replayed, or clears that mark.
    pub(crate) fn set_void(&self, is_void: bool) {
        self.store(0, if is_void { 0 } else { MAGIC });
    }

    /// Notes that a volume has lost writes, in an entry if one can be spared.
    pub(crate) fn record_loss(&self, volume: u64) -> Option<Slot> {
        let can_spare = self.is_working() && self.free.lock().len() > self.slots / 4 * 3;
        let slot = can_spare.then(|| self.take()).flatten();
        match slot {
            Some(slot) => self.record(slot, &Entry { sequence: LOST, volume, ..Entry::default() }),
            None => self.count_unlisted(1),
        }
        slot
    }

    /// Takes back a [`record_loss`](Self::record_loss).
    pub(crate) fn forget_loss(&self, slot: Option<Slot>) {
        slot.map_or_else(|| self.count_unlisted(-1), |slot| self.release(slot));
    }

    fn count_unlisted(&self, change: i64) {
        let mut unlisted = self.unlisted.lock();
        *unlisted += change;
        self.store(UNLISTED, (*unlisted > 0).into());
    }

    /// Whether any volume may have lost writes, though it has no entry that says so.
    pub(crate) fn has_unlisted_losses(&self) -> bool {
        self.load(UNLISTED) != 0
    }

    /// Stores the count of unlisted losses, once each volume has recorded its loss again after
    /// opening.
    pub(crate) fn recount_losses(&self) {
        self.count_unlisted(0);
    }

    /// Whether the journal holds nothing that the pool does not.
    pub(crate) fn is_empty(&self) -> bool {
        let is_unused = self.free.lock().len() == self.slots;
        is_unused && *self.unlisted.lock() == 0
    }

    #[inline]
    fn start_of(&self, slot: Slot) -> usize {
        HEADER + slot.0 * self.stride
    }

    #[inline]
    fn store(&self, index: usize, value: u64) {
        if let Some(file) = self.file.get() {
            file.words[index].store(value, Ordering::Release);
        }
    }
}
