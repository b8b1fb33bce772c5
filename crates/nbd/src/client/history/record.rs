//! The words that hold the [samples](super::samples), in a mapped file so that they outlive a
//! process that is killed. They are never synced, so after a power cut they may be out of date.

use std::io;
use std::path::Path;
use std::sync::atomic::AtomicU64;

use guest_mem::Shared;

use crate::words::{self, load, store};

const MAGIC: u64 = u64::from_le_bytes(*b"VTNBDSM1");

pub(super) const SLOTS: usize = 128;
pub(super) const SLOT_WORDS: usize = 6;
const HEADER_WORDS: usize = 8;
pub(super) const WORDS: usize = HEADER_WORDS + SLOTS * SLOT_WORDS;

/// The words of the header, in their order.
#[derive(Clone, Copy)]
pub(super) enum Field {
    Magic,
    /// The checksum of the host's `boot_id`.
    Boot,
    Flags,
    /// How many flushes were sent, and the number of the last that succeeded.
    Flushes,
    Flushed,
    /// The number of the present stretch of time in which the device always has a user.
    Period,
    /// How often writes were lost under a user with a lease.
    Epoch,
}

#[derive(Clone, Copy)]
pub(super) enum Flag {
    /// The next flush must fail.
    WritesLost = 1,
    /// Another disk was found, so only the right one will do, whoever has come or gone since.
    Refused = 2,
    /// The user has a lease, and tells by itself which disk is there.
    Leased = 4,
    /// The device was closed with changes that the server had not answered.
    AbandonedWrites = 8,
}

pub(super) struct Record(Shared<AtomicU64>);

impl Record {
    pub(super) fn in_memory() -> io::Result<Self> {
        words::map(None, WORDS).map(Self)
    }

    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let record = Self(words::map(Some(path), WORDS)?);
        if record.get(Field::Magic) != MAGIC {
            record.clear();
            record.put(Field::Magic, MAGIC);
        }
        Ok(record)
    }

    /// The words that say something of the disk.
    fn body(&self) -> &[AtomicU64] {
        &self.0[Field::Flags as usize..]
    }

    pub(super) fn clear(&self) {
        self.body().iter().for_each(|word| store(word, 0));
    }

    /// The words for a later [`fill`](Self::fill).
    pub(super) fn words(&self) -> Vec<u64> {
        self.body().iter().map(load).collect()
    }

    pub(super) fn fill(&self, words: &[u64]) {
        self.body().iter().zip(words).for_each(|(word, &value)| store(word, value));
    }

    #[inline]
    pub(super) fn get(&self, field: Field) -> u64 {
        load(&self.0[field as usize])
    }

    #[inline]
    pub(super) fn put(&self, field: Field, value: u64) {
        store(&self.0[field as usize], value);
    }

    #[inline]
    pub(super) fn has(&self, flag: Flag) -> bool {
        self.get(Field::Flags) & flag as u64 != 0
    }

    /// Returns whether the flag was set before.
    pub(super) fn set(&self, flag: Flag, is_set: bool) -> bool {
        let (was_set, others) = (self.has(flag), self.get(Field::Flags) & !(flag as u64));
        self.put(Field::Flags, if is_set { others | flag as u64 } else { others });
        was_set
    }

    #[inline]
    pub(super) fn word(&self, slot: usize, index: usize) -> u64 {
        load(&self.0[HEADER_WORDS + slot * SLOT_WORDS + index])
    }

    #[inline]
    pub(super) fn set_word(&self, slot: usize, index: usize, value: u64) {
        store(&self.0[HEADER_WORDS + slot * SLOT_WORDS + index], value);
    }
}
