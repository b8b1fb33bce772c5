//! Which of a volume's subclusters are mapped, and which of them it owns.

use std::ops::Range;
use std::sync::Arc;

use bdev::Extent;

use super::{Condition, Map};
use crate::format::{LEAF, Mask, Piece};

impl Map {
    /// The number of subclusters that are mapped.
    pub(crate) fn allocated(&self) -> u64 {
        let whole: u64 = self.leaves.values().map(|leaf| u64::from(leaf.mapped())).sum();
        whole * u64::from(self.shared.geometry.subclusters()) + self.pieces.subclusters()
    }

    /// The first cluster from `index` on of which anything is mapped, or the number of clusters.
    pub(crate) fn next_mapped(&self, index: u32) -> u32 {
        let end = self.pieces.next(index).unwrap_or(self.clusters()).max(index);
        let mut leaves = self.leaves.range(index / LEAF..=end / LEAF);
        let whole = leaves.find_map(|(number, leaf)| {
            (index.max(number * LEAF)..end.min((number + 1) * LEAF)).find(|&it| leaf.get(it) != 0)
        });
        whole.unwrap_or(end)
    }

    /// The mappings of these clusters, as pieces, each with its subclusters that the volume owns.
    pub(crate) fn references(&self, indexes: Range<u32>) -> impl Iterator<Item = (Piece, Mask)> {
        let (geometry, Range { start, end }) = (self.shared.geometry, indexes);
        let leaves = self.leaves.range(start / LEAF..end.div_ceil(LEAF));
        let whole = leaves.flat_map(move |(number, leaf)| {
            let mapped = (start.max(number * LEAF)..end.min((number + 1) * LEAF))
                .filter(|&it| leaf.get(it) != 0);
            mapped.map(move |it| {
                (Piece::whole(it, leaf.get(it), geometry), Arc::strong_count(leaf) > 1)
            })
        });
        let all = whole.chain(self.pieces.range(start..end).map(|(piece, is)| (*piece, is)));
        all.map(|(piece, is_leaf_shared)| match is_leaf_shared {
            true => (piece, Mask::EMPTY),
            false => {
                (piece, piece.mask & self.shared.space().sole(piece.cluster).shifted(-piece.shift))
            }
        })
    }

    /// The place of the volume's subcluster `at`, and how many from there on lie in a row or are
    /// holes. All is holes beyond the volume's end.
    pub(crate) fn run_at(&self, at: u64) -> (u64, u64) {
        let geometry = self.shared.geometry;
        let (index, start) = geometry.split(at);
        if index >= self.clusters() {
            return (0, u64::MAX - at);
        }
        let run = self.lookup(index, start..geometry.subclusters());
        match run.place == 0 && start + run.len == geometry.subclusters() {
            true => (0, geometry.join(self.next_mapped(index + 1), 0) - at),
            false => (run.place, run.len.into()),
        }
    }

    pub(crate) fn extent(&self, offset: u64) -> Extent {
        let (geometry, size) = (self.shared.geometry, self.record.size);
        if offset >= size || !matches!(self.condition, Condition::Sound | Condition::Frozen) {
            return Extent::allocated(size.saturating_sub(offset));
        }
        let (is_allocated, len) = geometry.join_runs(offset..size, |at| {
            let (place, len) = self.run_at(at);
            (place != 0, len)
        });
        if is_allocated { Extent::allocated(len) } else { Extent::hole(len) }
    }
}
