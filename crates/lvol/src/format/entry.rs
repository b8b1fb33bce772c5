//! One change of a volume's map, as the journal and the log hold it.

use std::ops::Range;

/// The bits of an entry's third word that hold the length of its range.
const LENGTH_BITS: u32 = 24;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Entry {
    /// Rises with each change of the volume.
    pub(crate) sequence: u64,
    pub(crate) volume: u64,
    /// The volume's subclusters. If they are mapped, they lie in one cluster.
    pub(crate) range: Range<u64>,
    /// The pool's subcluster where the range now starts, or 0 if it is unmapped. If the range is
    /// empty, this is the volume's new content id.
    pub(crate) value: u64,
}

impl Entry {
    pub(crate) const WORDS: usize = 4;

    #[inline]
    pub(crate) fn to_words(&self) -> [u64; Self::WORDS] {
        let range = self.range.start << LENGTH_BITS | (self.range.end - self.range.start);
        [self.sequence, self.volume, range, self.value]
    }

    pub(crate) fn from_words([sequence, volume, range, value]: [u64; Self::WORDS]) -> Self {
        let start = range >> LENGTH_BITS;
        Self { sequence, volume, range: start..start + range % (1 << LENGTH_BITS), value }
    }

    /// The pool's subclusters that the entry maps, if it maps any.
    #[inline]
    pub(crate) fn places(&self) -> Option<Range<u64>> {
        let len = self.range.end - self.range.start;
        (len > 0 && self.value != 0).then(|| self.value..self.value.saturating_add(len))
    }
}
