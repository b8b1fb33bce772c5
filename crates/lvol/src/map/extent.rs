//! Which of a volume's clusters are mapped, and which differ from another's.

use std::ops::Range;

use bdev::Extent;

use super::{Condition, Leaf, Map};
use crate::format::LEAF;

impl Map {
    /// The number of clusters that are mapped or in COW.
    pub(crate) fn allocated(&self) -> u64 {
        let new = self.cows.indexes().filter(|&index| self.get(index) == 0).count() as u64;
        self.leaves.values().map(|leaf| u64::from(leaf.mapped())).sum::<u64>() + new
    }

    /// Applies `is_so` to the first cluster of `range`, and returns the answer with the end of the
    /// run that has the same answer.
    pub(super) fn run_of(range: Range<u32>, is_so: impl Fn(u32) -> bool) -> (bool, u32) {
        let first = is_so(range.start);
        (first, range.clone().find(|&index| is_so(index) != first).unwrap_or(range.end))
    }

    /// The first cluster from `index` on that lies in a leaf.
    pub(crate) fn next_in_leaf(&self, index: u32) -> u32 {
        let next = self.leaves.range(index / LEAF..).next();
        next.map_or(self.clusters(), |(number, _)| index.max(number * LEAF))
    }

    /// The entries of one leaf, for comparing. The copy counts as no reference to their clusters.
    pub(crate) fn copy_leaf(&self, number: u32) -> Leaf {
        self.leaves.get(&number).map_or_else(Leaf::empty, |leaf| leaf.copy())
    }

    /// Whether cluster `index` maps elsewhere than in `old`, and the end of the run in that leaf
    /// that has the same answer.
    pub(crate) fn compare(&self, old: &Leaf, index: u32) -> (bool, u32) {
        let own = self.leaves.get(&(index / LEAF));
        Self::run_of(index..(index + 1).next_multiple_of(LEAF), |index| {
            own.map_or(0, |leaf| leaf.get(index)) != old.get(index)
                || self.cows.find(index).is_some()
        })
    }

    pub(crate) fn extent(&self, offset: u64) -> Extent {
        let (geometry, size) = (self.shared.geometry, self.record.size);
        if offset >= size || !matches!(self.condition, Condition::Sound | Condition::Frozen) {
            return Extent::allocated(size.saturating_sub(offset));
        }
        let index = geometry.locate(offset).0;
        let (is_allocated, end) = match self.next_in_leaf(index) {
            next if next > index => (false, next),
            _ => Self::run_of(index..(index + 1).next_multiple_of(LEAF), |index| {
                self.get(index) != 0 || self.cows.find(index).is_some()
            }),
        };
        let len = geometry.bytes(end).min(size) - offset;
        if is_allocated { Extent::allocated(len) } else { Extent::hole(len) }
    }
}
