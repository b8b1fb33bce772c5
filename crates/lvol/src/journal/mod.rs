//! The changes of maps since the last checkpoint, in a mapped file that outlives the process.
//!
//! A guest does not notice that its daemon was killed, so it counts on unflushed writes as well.
//! Their data is in the base's cache, and the journal says where. The journal is never synced, and
//! is replayed only within one boot. A running pool only writes it, and each entry counts from its
//! last store.

mod file;
pub(crate) mod version_1;

use std::array;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;

pub(crate) use file::{Found, Previous};

use crate::format::{Entry, random_id};
use file::{Mapped, Place};

const MAGIC: u64 = u64::from_le_bytes(*b"VHTJRNL\x02");

/// How many words the header has. The first is the magic number.
const HEADER: usize = 16;
const BOOT: Range<usize> = 1..3;
const GENERATION: usize = 3;
const BASE_EPOCH: usize = 4;
const HAS_BASE_EPOCH: usize = 5;
const UNLISTED: usize = 6;
const LOG_END: usize = 7;
const HIGH_WATER: usize = 8;

/// How many words the file has, which makes 2 MiB.
const WORDS: usize = 1 << 18;
/// How many entries the file has.
#[expect(clippy::cast_possible_truncation, reason = "a small constant")]
pub(crate) const SLOTS: u32 = ((WORDS - HEADER) / Entry::WORDS) as u32;

const CROWDED: usize = SLOTS as usize / 2;

/// The sequence number of an entry which says that its volume has lost writes.
pub(crate) const LOST: u64 = 1 << 63;

/// The index of an entry that is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slot(u32);

impl Slot {
    #[inline]
    fn start(self) -> usize {
        HEADER + self.0 as usize * Entry::WORDS
    }
}

#[derive(Default)]
struct Slots {
    /// No slot from this one on is in use.
    end: u32,
    /// The slots below `end` that are not in use.
    free: Vec<Slot>,
}

impl Slots {
    #[inline]
    fn in_use(&self) -> usize {
        self.end as usize - self.free.len()
    }
}

pub(crate) struct Journal {
    /// The mapped file. Without one, the journal only counts uncommitted changes.
    file: OnceLock<Mapped>,
    /// Where the file belongs, or `None` if no file is wanted.
    place: Option<Place>,
    /// How many volumes have lost writes, and have no entry that says so.
    unlisted: Mutex<i64>,
    pub(crate) session: u64,
    slots: Mutex<Slots>,
    /// The header's words `LOG_END` and `HIGH_WATER`, for a file that is made late.
    log_end: AtomicU64,
    high_water: AtomicU64,
    /// Whether a caller has found no free slot. It is set under the lock of `slots`.
    was_short: AtomicBool,
}

impl Journal {
    pub(crate) fn detached() -> Self {
        Self {
            file: OnceLock::new(),
            place: None,
            unlisted: Mutex::new(0),
            session: random_id(),
            slots: Mutex::default(),
            log_end: 0.into(),
            high_water: 0.into(),
            was_short: false.into(),
        }
    }

    /// Whether a file is wanted, and its filesystem had no space for it. A write then completes
    /// only once its mapping is in a commit.
    #[inline]
    pub(crate) fn is_missing(&self) -> bool {
        self.place.is_some() && !self.is_working()
    }

    /// Whether what is recorded outlives the process.
    #[inline]
    pub(crate) fn is_working(&self) -> bool {
        self.file.get().is_some_and(|file| !file.mapping.is_faulted())
    }

    /// Removes a file that can no longer be written, as on a full copy-on-write filesystem. It does
    /// not follow the commits, so the next user must not believe it.
    pub(crate) fn remove_if_faulted(&self) {
        if self.file.get().is_some() && !self.is_working() {
            self.remove();
        }
    }

    fn load(&self, index: usize) -> u64 {
        self.file.get().map_or(0, |file| file.words[index].load(Ordering::Acquire))
    }

    /// The entries that the last user left, oldest first. Their slots are then in use.
    pub(crate) fn recover(&self) -> Vec<(Slot, Entry)> {
        if !self.is_inherited() {
            return Vec::new();
        }
        let read =
            |slot: Slot| Entry::from_words(array::from_fn(|word| self.load(slot.start() + word)));
        let is_used = |slot: &Slot| self.load(slot.start()) != 0;
        let mut entries =
            Vec::from_iter((0..SLOTS).map(Slot).filter(is_used).map(|it| (it, read(it))));
        let end = entries.last().map_or(0, |(slot, _)| slot.0 + 1);
        *self.slots.lock() =
            Slots { end, free: (0..end).map(Slot).filter(|it| !is_used(it)).collect() };
        entries.sort_by_key(|(_, entry)| entry.sequence);
        entries
    }

    /// Takes a slot if there is one, and says whether the journal [is crowded](Self::is_crowded).
    #[inline]
    pub(crate) fn take(&self) -> (Option<Slot>, bool) {
        let mut slots = self.slots.lock();
        let slot = slots.free.pop().or_else(|| {
            let slot = (slots.end < SLOTS).then_some(Slot(slots.end))?;
            slots.end += 1;
            Some(slot)
        });
        if slot.is_none() {
            self.was_short.store(true, Ordering::Relaxed);
        }
        (slot, slots.in_use() > CROWDED)
    }

    /// Whether anyone has found no slot since the last call.
    pub(crate) fn take_shortage(&self) -> bool {
        self.was_short.swap(false, Ordering::Relaxed)
    }

    /// Whether it is time for a checkpoint, so that no one has to wait for a slot.
    pub(crate) fn is_crowded(&self) -> bool {
        self.slots.lock().in_use() > CROWDED
    }

    /// Writes an entry, which counts from its sequence number on. So that comes last.
    #[inline]
    pub(crate) fn record(&self, slot: Slot, entry: &Entry) {
        for (word, value) in entry.to_words().into_iter().enumerate().rev() {
            self.store(slot.start() + word, value);
        }
    }

    /// Replaces the range of an entry, which is one word.
    #[inline]
    pub(crate) fn extend(&self, slot: Slot, entry: &Entry) {
        const RANGE: usize = 2;
        self.store(slot.start() + RANGE, entry.to_words()[RANGE]);
    }

    /// Makes an entry count no more. Its slot stays in use.
    #[inline]
    pub(crate) fn cancel(&self, slot: Slot) {
        self.store(slot.start(), 0);
    }

    #[inline]
    pub(crate) fn release(&self, slot: Slot) {
        self.release_all(&[slot]);
    }

    #[inline]
    pub(crate) fn release_all(&self, released: &[Slot]) {
        released.iter().for_each(|&slot| self.cancel(slot));
        let mut slots = self.slots.lock();
        slots.free.extend(released.iter().rev());
        if slots.in_use() == 0 {
            slots.end = 0;
            slots.free.clear();
        }
    }

    /// Notes how many records of a log are known to be flushed.
    pub(crate) fn note_log(&self, id: u64, len: u32) {
        let end = id.wrapping_add(len.into());
        self.log_end.store(end, Ordering::Relaxed);
        self.store(LOG_END, end);
    }

    /// Notes that no cluster from this one on has been written. The caller holds the lock of the
    /// pool's space.
    #[inline]
    pub(crate) fn note_high_water(&self, cluster: u32) {
        if self.high_water.load(Ordering::Relaxed) < cluster.into() {
            self.high_water.store(cluster.into(), Ordering::Relaxed);
            self.store(HIGH_WATER, cluster.into());
        }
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
        let can_spare = self.is_working() && self.slots.lock().in_use() < CROWDED / 2;
        let slot = can_spare.then(|| self.take().0).flatten();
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

    /// Stores the count of unlisted losses, once each volume has recorded its loss again after
    /// opening.
    pub(crate) fn recount_losses(&self) {
        self.count_unlisted(0);
    }

    /// Whether the journal holds nothing that the pool does not.
    pub(crate) fn is_empty(&self) -> bool {
        let is_unused = self.slots.lock().in_use() == 0;
        is_unused && *self.unlisted.lock() == 0
    }

    #[inline]
    fn store(&self, index: usize, value: u64) {
        if let Some(file) = self.file.get() {
            file.words[index].store(value, Ordering::Release);
        }
    }
}
