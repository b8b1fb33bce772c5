//! The stored format of the file in which a host records an array's commits.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::checksum;
use crate::geometry::MAX_MEMBERS;

const MAGIC: [u8; 8] = *b"VHTRSEEN";
const VERSION: u32 = 1;

/// One copy of the history. Every figure is a lower bound, so a copy that lags refuses nothing.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes, KnownLayout, PartialEq)]
#[repr(C)]
pub(crate) struct Seen {
    magic: [u8; 8],
    checksum: U32,
    version: U32,
    /// Of the two copies, the one with the higher number counts.
    pub(crate) sequence: U64,
    /// Members whose best superblock has an earlier commit may lack acknowledged writes.
    pub(crate) commit: U64,
    pub(crate) cache_epoch: U64,
    pub(crate) slots: [SeenSlot; MAX_MEMBERS],
}

#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes, KnownLayout, PartialEq)]
#[repr(C)]
pub(crate) struct SeenSlot {
    pub(crate) id: U64,
    /// A commit that the device with that id has.
    pub(crate) commit: U64,
    pub(crate) cache_epoch: U64,
}

impl Seen {
    pub(crate) fn new() -> Self {
        Self { magic: MAGIC, version: VERSION.into(), ..Self::new_zeroed() }
    }

    pub(crate) fn sealed(self) -> Self {
        Self { checksum: checksum(self.as_bytes()).into(), ..self }
    }

    pub(crate) fn decode(copy: &[u8]) -> Option<Self> {
        let (seen, _) = Self::read_from_prefix(copy).ok()?;
        let is_sane = seen.sequence.get().max(seen.commit.get()) < 1 << 62;
        (seen.magic == MAGIC && seen.version == VERSION && seen.sealed() == seen && is_sane)
            .then_some(seen)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_never_changes() {
        let words = [7_u64, 9, 3, 0xabc, 8, 5].map(u64::to_le_bytes).concat();
        let mut bytes = [&b"VHTRSEEN\0\0\0\0\x01\0\0\0"[..], &words, &[0; 31 * 24]].concat();
        let sum = crc32fast::hash(&bytes[12..]);
        bytes[8..12].copy_from_slice(&sum.to_le_bytes());
        let Seen { sequence, commit, cache_epoch, slots: [slot, ..], .. } =
            Seen::decode(&bytes).unwrap();
        let found = [sequence, commit, cache_epoch, slot.id, slot.commit, slot.cache_epoch];
        assert_eq!(found.as_bytes(), words);
        bytes[30] ^= 1;
        assert_eq!(Seen::decode(&bytes), None);
    }
}
