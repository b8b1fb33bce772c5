//! A set of the sectors of one cluster.

use std::ops::Range;

use crate::format::Geometry;

const SECTOR: u32 = 512;
/// The bytes that one word covers.
const WORD: u32 = SECTOR * u64::BITS;

/// A bitmap of sectors. Its ranges are in bytes, of whole sectors, and not empty.
pub(crate) struct Sectors(Box<[u64]>);

impl Sectors {
    pub(crate) fn words_for(geometry: Geometry) -> usize {
        geometry.cluster_size().div_ceil(WORD) as usize
    }

    pub(crate) fn new(geometry: Geometry) -> Self {
        Self(vec![0; Self::words_for(geometry)].into())
    }

    pub(crate) fn load(&mut self, words: impl Iterator<Item = u64>) {
        self.0.iter_mut().zip(words).for_each(|(to, from)| *to = from);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.iter().all(|&word| word == 0)
    }

    /// Adds or removes a range, and shows `changed` each word that it touched.
    #[inline]
    pub(crate) fn set(&mut self, range: Range<u32>, to: bool, mut changed: impl FnMut(usize, u64)) {
        for (index, mask) in masks(range) {
            let word = &mut self.0[index];
            *word = if to { *word | mask } else { *word & !mask };
            changed(index, *word);
        }
    }

    /// Whether the range starts within the set, and the end of the run that has the same answer.
    #[inline]
    pub(crate) fn run(&self, range: Range<u32>) -> (bool, u32) {
        let word = self.0[(range.start / WORD) as usize];
        let is_in = word >> (range.start / SECTOR % u64::BITS) & 1 == 1;
        let other = (range.start / WORD..).zip(masks(range.clone())).find_map(|(n, (i, mask))| {
            let others = if is_in { !self.0[i] } else { self.0[i] } & mask;
            (others != 0).then(|| n * WORD + others.trailing_zeros() * SECTOR)
        });
        (is_in, other.unwrap_or(range.end))
    }

    /// How many of the first `len` bytes are not in the set. A journal may have set bits beyond.
    pub(crate) fn lacking(&self, len: u32) -> u32 {
        masks(0..len).map(|(index, mask)| (!self.0[index] & mask).count_ones() * SECTOR).sum()
    }
}

#[inline]
fn masks(range: Range<u32>) -> impl Iterator<Item = (usize, u64)> {
    (range.start / WORD..range.end.div_ceil(WORD)).map(move |index| {
        let from_start = u64::MAX << (range.start.saturating_sub(index * WORD) / SECTOR);
        let before_end = u64::MAX >> (((index + 1) * WORD).saturating_sub(range.end) / SECTOR);
        (index as usize, from_start & before_end)
    })
}
