//! What is known of a guest's disks, as the words of a ring's token, of the in-flight log's notes
//! and of a handover. The layout is specified in `docs/formats.md`.

use super::GuestDisk;
use super::fingerprint::{Contents, Fingerprint, MAX_SAMPLES, SAMPLE_BYTES, block_at};

const IDENTITY: u64 = 1;
const FINGERPRINT: u64 = 2;
const WRITTEN: u64 = 3;
const PAUSED: u64 = 4;

/// A fingerprint's flags, which share a word with the size.
const HAS_CONTENT_ID: u64 = 1 << 0;
const WAS_READ: u64 = 1 << 1;
const IS_UNFLUSHED: u64 = 1 << 2;
const HAS_LOST_WRITES: u64 = 1 << 3;
const WAS_REPLACED: u64 = 1 << 4;
const FLAGS: u64 = 0x1ff;

/// The words of a fingerprint that has no samples.
pub(crate) const FINGERPRINT_WORDS: usize = 3;

/// The words of a fingerprint with all its samples.
pub(crate) const MAX_WORDS: usize = FINGERPRINT_WORDS + MAX_SAMPLES;

/// Which disk a guest has, in a form that only means something on this host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Identity {
    /// A checksum of [`bdev::Bdev::disk_id`], or 0 if there is none.
    pub(super) disk: u32,
    /// A checksum of [`bdev::Bdev::cache_epoch`].
    pub(super) cache_epoch: u32,
    /// See [`GuestDisk::serial`].
    pub(crate) serial: u32,
}

impl Identity {
    pub(super) fn of(GuestDisk { bdev, serial, .. }: &GuestDisk) -> Self {
        let checksum = |id: u64| crc32fast::hash(&id.to_le_bytes());
        let disk = bdev.disk_id().map_or(0, |id| checksum(id).max(1));
        Self { disk, cache_epoch: checksum(bdev.cache_epoch()), serial: *serial }
    }
}

/// One fact about the disk with this [key](GuestDisk::key).
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    pub(crate) key: u32,
    pub(crate) fact: Fact,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Fact {
    Identity(Identity),
    /// The state that the guest expects to find.
    Fingerprint(Fingerprint),
    /// The [id](Fingerprint::id) of the fingerprint that the guest was paused with, and not migrated.
    Paused(u64),
    /// The blocks that the guest has written last, and whether it has changes that are not flushed.
    Written {
        blocks: Vec<u64>,
        is_unflushed: bool,
    },
}

impl Record {
    fn words(&self) -> Vec<u64> {
        let (kind, number, rest) = match &self.fact {
            Fact::Identity(it) => {
                (IDENTITY, it.disk, vec![u64::from(it.serial) << 32 | u64::from(it.cache_epoch)])
            }
            Fact::Paused(id) => (PAUSED, 0, vec![*id]),
            Fact::Written { blocks, is_unflushed } => {
                (WRITTEN, (*is_unflushed).into(), blocks.clone())
            }
            Fact::Fingerprint(it) => {
                let flags = [
                    (it.content_id.is_some(), HAS_CONTENT_ID),
                    (it.was_read, WAS_READ),
                    (it.is_unflushed, IS_UNFLUSHED),
                    (it.has_lost_writes, HAS_LOST_WRITES),
                    (it.was_replaced, WAS_REPLACED),
                ];
                let flags: u64 =
                    flags.iter().filter(|(is_set, _)| *is_set).map(|(_, bit)| bit).sum();
                let rest = [it.size | flags, it.id()].into_iter();
                (FINGERPRINT, it.contents.head, rest.chain(it.contents.samples.clone()).collect())
            }
        };
        let first = u64::from(self.key) | kind << 24 | (rest.len() as u64) << 28;
        [vec![first | u64::from(number) << 32], rest].concat()
    }
}

/// Takes from `records` those that fit in `room` words, and returns their words.
pub(crate) fn encode(records: &mut Vec<Record>, room: usize) -> Vec<u64> {
    let mut words = Vec::new();
    records.retain(|record| {
        let more = Some(record.words()).filter(|more| words.len() + more.len() <= room);
        more.map(|more| words.extend(more)).is_none()
    });
    words
}

/// Skips what it does not understand. The words come from a guest or its VMM, and can be any.
pub(crate) fn decode(mut words: &[u64]) -> Vec<Record> {
    let mut records = Vec::new();
    while let Some((&first, after)) = words.split_first()
        && let Some((rest, next)) = after.split_at_checked((first >> 28 & 0xf) as usize)
    {
        let key = (first & 0xff_ffff) as u32;
        records.extend(
            fact(first >> 24 & 0xf, (first >> 32) as u32, rest).map(|fact| Record { key, fact }),
        );
        words = next;
    }
    records
}

fn fact(kind: u64, number: u32, rest: &[u64]) -> Option<Fact> {
    match (kind, rest) {
        (PAUSED, &[id, ..]) => Some(Fact::Paused(id)),
        (IDENTITY, &[word, ..]) => {
            let (cache_epoch, serial) = ((word & 0xffff_ffff) as u32, (word >> 32) as u32);
            Some(Fact::Identity(Identity { disk: number, cache_epoch, serial }))
        }
        (WRITTEN, blocks) => {
            let is_valid =
                |block: &u64| block.checked_mul(SAMPLE_BYTES).and_then(block_at).is_some();
            let blocks = blocks.iter().copied().filter(is_valid).collect();
            Some(Fact::Written { blocks, is_unflushed: number != 0 })
        }
        (FINGERPRINT, &[size, id, ref samples @ ..]) => {
            let has = |flag| size & flag != 0;
            let samples = samples.iter().copied().take(MAX_SAMPLES).collect();
            Some(Fact::Fingerprint(Fingerprint {
                size: size & !FLAGS,
                content_id: has(HAS_CONTENT_ID).then_some(id),
                nonce: if has(HAS_CONTENT_ID) { 0 } else { id },
                was_read: has(WAS_READ),
                contents: Contents { head: number, samples },
                is_unflushed: has(IS_UNFLUSHED),
                has_lost_writes: has(HAS_LOST_WRITES),
                was_replaced: has(WAS_REPLACED),
            }))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layout_never_changes() {
        let fingerprint = Fingerprint {
            size: 0x10_0000,
            content_id: Some(0x77),
            nonce: 0,
            was_read: true,
            contents: Contents { head: 0xdead_beef, samples: vec![0x0512_3456] },
            is_unflushed: false,
            has_lost_writes: true,
            was_replaced: false,
        };
        let records = vec![
            Record {
                key: 0,
                fact: Fact::Identity(Identity { disk: 9, cache_epoch: 4, serial: 8 }),
            },
            Record { key: 0x01_0002, fact: Fact::Fingerprint(fingerprint) },
            Record { key: 3, fact: Fact::Written { blocks: vec![6, 7], is_unflushed: true } },
            Record { key: 3, fact: Fact::Paused(0x77) },
        ];
        let golden = [
            &[0x9_1100_0000, 0x8_0000_0004][..],
            &[0xdead_beef_3201_0002, 0x10_000b, 0x77, 0x0512_3456],
            &[0x1_2300_0003, 6, 7],
            &[0x1400_0003, 0x77],
        ];
        assert_eq!(encode(&mut records.clone(), usize::MAX), golden.concat());
        assert_eq!(decode(&golden.concat()), records);

        let mut left = records.clone();
        assert_eq!(encode(&mut left, 5), [golden[0], golden[2]].concat());
        assert_eq!(left, [records[1].clone(), records[3].clone()]);
    }

    #[test]
    fn a_written_block_that_no_sample_can_name_is_dropped() {
        let fact = Fact::Written { blocks: vec![6], is_unflushed: false };
        assert_eq!(
            decode(&[0x3300_0000, u64::MAX / SAMPLE_BYTES, 1 << 40, 6]),
            [Record { key: 0, fact }]
        );
    }

    #[test]
    fn unknown_and_truncated_records_are_skipped() {
        let known = Record {
            key: 0,
            fact: Fact::Identity(Identity { disk: 0, cache_epoch: 4, serial: 0 }),
        };
        assert_eq!(
            decode(&[0x1f00_0000, 1, 0x1200_0000, 1, 0x1100_0000, 4, 0x2100_0000, 5]),
            [known]
        );
    }
}
