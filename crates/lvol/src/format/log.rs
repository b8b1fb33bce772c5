//! A record of the log: the changes that one flush has made durable.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::{Entry, PAGE, Page, page_of};

const MAGIC: [u8; 8] = *b"VHT-PLOG";

/// The most entries in a record.
pub(crate) const LOG_ENTRIES: usize = 100;
/// The bytes that a record takes in the log, with its copy.
pub(crate) const LOG_SLOT: u64 = 2 * PAGE as u64;
/// The most bytes of a log.
pub(crate) const MAX_LOG: u64 = 1 << 20;
/// The most bytes of data that one entry of the log can map.
pub(crate) const MAX_CHECKSUMMED: u32 = 128 << 10;

#[derive(Clone, Debug)]
pub(crate) struct LogEntry {
    pub(crate) entry: Entry,
    /// The CRC-32 of the data that the entry maps, if it maps any.
    pub(crate) checksum: u32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct StoredEntry {
    words: [U64; Entry::WORDS],
    checksum: U32,
    reserved: U32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct StoredRecord {
    magic: [u8; 8],
    log_id: U64,
    number: U32,
    count: U32,
    /// The CRC-32 of this structure, with this field as zeros.
    crc: U32,
    reserved: U32,
    entries: [StoredEntry; LOG_ENTRIES],
}

impl StoredRecord {
    fn checksum(mut self) -> u32 {
        self.crc = 0.into();
        crc32fast::hash(self.as_bytes())
    }
}

impl LogEntry {
    /// The page of record `number` of a log.
    pub(crate) fn encode_record(entries: &[Self], log_id: u64, number: u32) -> Page {
        let (log_id, number) = (log_id.into(), number.into());
        let mut record =
            StoredRecord { magic: MAGIC, log_id, number, ..StoredRecord::new_zeroed() };
        for (stored, Self { entry, checksum }) in record.entries.iter_mut().zip(entries) {
            (stored.words, stored.checksum) = (entry.to_words().map(U64::new), (*checksum).into());
            record.count += 1;
        }
        record.crc = record.checksum().into();
        page_of(record.as_bytes())
    }

    /// The entries in `page`, if it is record `number` of that log, and is whole.
    pub(crate) fn decode_record(page: &Page, log_id: u64, number: u32) -> Option<Vec<Self>> {
        let (record, _) = StoredRecord::ref_from_prefix(page).ok()?;
        let is_sound = record.magic == MAGIC
            && record.log_id == log_id
            && record.number == number
            && (cfg!(fuzzing) || record.crc == record.checksum());
        let stored = record.entries.get(..record.count.get() as usize).filter(|_| is_sound)?;
        Some(Vec::from_iter(stored.iter().map(|it| Self {
            entry: Entry::from_words(it.words.map(U64::get)),
            checksum: it.checksum.get(),
        })))
    }
}
