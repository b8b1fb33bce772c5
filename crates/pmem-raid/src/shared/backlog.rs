//! The rows that one replica has missed, in a fixed amount of memory.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::geometry::{ROW_BYTES, bytes};

/// The size limit of the bitmap: 128 KiB, which gives a bit to each row of a member of up to 4 GiB.
const MAX_BITS: u64 = 1 << 20;
const WORD: u64 = u64::BITS as u64;

/// A bitmap of missed rows. A row is added after it was written, and taken before it is read. So a
/// copy that races with a write is always made again.
#[derive(Debug)]
pub(crate) struct Backlog {
    words: Box<[AtomicU64]>,
    /// A bit stands for `1 << shift` rows.
    shift: u32,
    rows: u64,
}

impl Backlog {
    pub(super) fn new(rows: u64) -> Self {
        let shift = rows.div_ceil(MAX_BITS).next_power_of_two().ilog2();
        Self { words: (0..rows.div_ceil(WORD << shift)).map(|_| 0.into()).collect(), shift, rows }
    }

    pub(crate) fn add(&self, rows: Range<u64>) {
        for bit in rows.start >> self.shift..rows.end.div_ceil(1 << self.shift) {
            self.words[bytes(bit / WORD)].fetch_or(1 << (bit % WORD), SeqCst);
        }
    }

    /// Takes out the first rows at or after `row`, which is 0 or the end of what was last taken.
    pub(crate) fn take(&self, row: u64) -> Option<Range<u64>> {
        let first = row.div_ceil(1 << self.shift);
        let bit = (first / WORD..self.words.len() as u64).find_map(|index| {
            let from_first = u64::MAX << first.saturating_sub(index * WORD);
            let word = self.words[bytes(index)].load(SeqCst) & from_first;
            (word != 0).then(|| index * WORD + u64::from(word.trailing_zeros()))
        })?;
        self.words[bytes(bit / WORD)].fetch_and(!(1 << (bit % WORD)), SeqCst);
        Some(bit << self.shift..self.rows.min((bit + 1) << self.shift))
    }

    /// The size of the backlog in bytes.
    pub(crate) fn size(&self) -> u64 {
        let bits = self.words.iter().map(|word| u64::from(word.load(SeqCst).count_ones()));
        self.rows.min(bits.sum::<u64>() << self.shift) * ROW_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_added_is_taken_once_and_in_order_whatever_the_capacity() {
        for (rows, unit) in [(1, 1), (1000, 1), (MAX_BITS + 1, 2), ((1 << 40) - 3, 1 << 20)] {
            let backlog = Backlog::new(rows);
            assert!(backlog.words.len() as u64 <= MAX_BITS / WORD);
            let added = [0, rows / 2, rows - 1];
            added.into_iter().for_each(|row| backlog.add(row..row + 1));
            let (size, first) = (backlog.size(), backlog.take(0));
            let taken: Vec<_> = std::iter::successors(first, |r| backlog.take(r.end)).collect();
            assert!(added.iter().all(|row| taken.iter().any(|rows| rows.contains(row))));
            assert!(taken.iter().all(|run| run.end <= rows && run.end - run.start <= unit));
            assert_eq!((size / ROW_BYTES, backlog.size()), (taken.len() as u64 * unit, 0));
        }
    }
}
