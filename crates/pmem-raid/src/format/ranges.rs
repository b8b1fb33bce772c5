//! A short list of the rows in which members disagree.

use std::ops::Range;

pub(crate) const MAX_RANGES: usize = 32;

/// Runs of rows, each with its group. When the list is full, a run grows to take in the rows
/// between, so the list may name rows that are right but never leaves one out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ranges(Vec<(usize, Range<u64>)>);

impl Ranges {
    pub(crate) fn iter(&self) -> impl Iterator<Item = (usize, Range<u64>)> {
        self.0.iter().cloned()
    }

    pub(crate) fn has(&self, group: usize, row: u64) -> bool {
        self.0.iter().any(|(own, rows)| *own == group && rows.contains(&row))
    }

    pub(crate) fn add(&mut self, group: usize, rows: Range<u64>) {
        self.0.push((group, rows));
        self.0.sort_unstable_by_key(|(group, rows)| (*group, rows.start));
        // There are fewer groups than entries, so a full list has two runs of one group.
        while let Some((gap, index)) = self.narrowest_gap()
            && (gap == 0 || self.0.len() > MAX_RANGES)
        {
            let end = self.0.remove(index + 1).1.end;
            self.0[index].1.end = self.0[index].1.end.max(end);
        }
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        other.iter().for_each(|(group, rows)| self.add(group, rows));
    }

    /// The fewest rows between two runs of one group, and the index of the first of those.
    fn narrowest_gap(&self) -> Option<(u64, usize)> {
        let pairs = self.0.windows(2).zip(0..).filter(|(pair, _)| pair[0].0 == pair[1].0);
        pairs.map(|(pair, index)| (pair[1].1.start.saturating_sub(pair[0].1.end), index)).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_list_stays_short_and_leaves_out_no_row() {
        let (mut rng, mut ranges) = (fastrand::Rng::with_seed(1), Ranges::default());
        let added: Vec<_> = (0..500).map(|_| (rng.usize(..16), rng.u64(..10_000))).collect();
        added.iter().for_each(|&(group, row)| ranges.add(group, row..row + 1));
        assert_eq!(ranges.iter().count(), MAX_RANGES);
        assert!(added.iter().all(|&(group, row)| ranges.has(group, row)));
    }
}
