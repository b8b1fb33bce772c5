//! A volume's pieces: the mappings of the clusters that it does not have whole in one place.

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use super::{Retired, Stored};
use crate::format::{FANOUT, Mask, PIECES, Page, Piece, PieceKey, Pointer};
use crate::shared::Shared;

/// How many more pieces a leaf makes room for at a time.
const GROWTH: usize = 8;

/// One page of pieces, which snapshots and clones share until one of them changes it. It counts as
/// one reference to each of its subclusters, however many maps have it.
#[derive(Clone, Default)]
pub(crate) struct PieceLeaf {
    pieces: Vec<Piece>,
    pub(crate) stored: Stored,
}

impl PieceLeaf {
    pub(crate) fn new(pieces: Vec<Piece>, pointer: Pointer) -> Self {
        Self { pieces, stored: Stored::at(pointer) }
    }

    pub(crate) fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    pub(crate) fn encode(&self) -> Page {
        Piece::encode_page(&self.pieces)
    }
}

/// The leaves in order, none of them empty.
#[derive(Clone, Default)]
pub(crate) struct Pieces {
    /// Each leaf with the key of its first piece, so that a search visits only one.
    leaves: Vec<(PieceKey, Arc<PieceLeaf>)>,
    count: usize,
    subclusters: u64,
}

impl Pieces {
    /// Adds a leaf that was read, which maps so many `subclusters`. Returns false if it does not
    /// come after the others.
    pub(crate) fn push(&mut self, leaf: &Arc<PieceLeaf>, subclusters: u64) -> bool {
        let last = self.leaves.last().and_then(|(_, leaf)| leaf.pieces.last()).map(Piece::key);
        let first = leaf.pieces.first().map(Piece::key).filter(|first| last < Some(*first));
        let Some(first) = first else { return false };
        self.leaves.push((first, leaf.clone()));
        self.count += leaf.pieces.len();
        self.subclusters += subclusters;
        true
    }

    pub(crate) fn leaves(&self) -> impl Iterator<Item = &Arc<PieceLeaf>> {
        self.leaves.iter().map(|(_, leaf)| leaf)
    }

    pub(super) fn into_leaves(self) -> impl Iterator<Item = Arc<PieceLeaf>> {
        self.leaves.into_iter().map(|(_, leaf)| leaf)
    }

    /// How many subclusters the pieces map.
    pub(crate) fn subclusters(&self) -> u64 {
        self.subclusters
    }

    /// The pieces of these clusters of the volume, each with whether another map has its leaf.
    #[inline]
    pub(crate) fn range(&self, indexes: Range<u32>) -> impl Iterator<Item = (&Piece, bool)> {
        let Range { start, end } = indexes;
        let first = self.leaves.partition_point(|(key, _)| key.0 < start).saturating_sub(1);
        let all = self.leaves[first..].iter().flat_map(move |(_, leaf)| {
            let skip = leaf.pieces.partition_point(|piece| piece.index < start);
            let is_shared = Arc::strong_count(leaf) > 1;
            leaf.pieces[skip..].iter().map(move |piece| (piece, is_shared))
        });
        all.take_while(move |(piece, _)| piece.index < end)
    }

    #[inline]
    pub(crate) fn of(&self, index: u32) -> impl Iterator<Item = (&Piece, bool)> {
        self.range(index..index + 1)
    }

    /// The first cluster from `index` on that has a piece.
    pub(crate) fn next(&self, index: u32) -> Option<u32> {
        self.range(index..u32::MAX).next().map(|(piece, _)| piece.index)
    }

    /// The most pages that the pieces take, with their tree, once so many `more` are added.
    pub(crate) fn pages_with(&self, more: usize) -> u64 {
        let now = self.leaves.len();
        let mut level = match self.count + more {
            count @ ..=PIECES if now <= 1 => count.min(1),
            // Each leaf may be about to split, and the halves split again when they have filled.
            _ => now + more.min(now + more.div_ceil(PIECES / 2)),
        };
        let mut pages = level;
        while level > 1 {
            level = level.div_ceil(FANOUT as usize);
            pages += level;
        }
        pages as u64
    }

    /// Replaces the mask of the piece that has the key of `piece`, and returns the new mask. An
    /// empty mask stands for no piece. The caller accounts for the references.
    #[inline]
    pub(super) fn edit(
        &mut self,
        piece: &Piece,
        change: impl FnOnce(Mask) -> Mask,
        shared: &Shared,
        retired: &mut Retired,
    ) -> Mask {
        let key = piece.key();
        if self.leaves.is_empty() {
            self.leaves.push((key, Arc::default()));
        }
        let number = self.leaves.partition_point(|(first, _)| *first <= key).saturating_sub(1);
        let leaf = &mut self.leaves[number].1;
        // A leaf gains an owner only under the lock of a map that has it.
        if Arc::strong_count(leaf) > 1 {
            let mut space = shared.space();
            leaf.pieces.iter().for_each(|piece| space.share_piece(piece));
            let copy = Arc::new(PieceLeaf::clone(leaf));
            retired.piece_leaves.push(mem::replace(leaf, copy));
        }
        let PieceLeaf { pieces, stored } = Arc::make_mut(leaf);
        *stored = Stored::default();

        let (found, before) = (pieces.binary_search_by_key(&key, Piece::key), pieces.len());
        let old = found.map_or(Mask::EMPTY, |at| pieces[at].mask);
        let mask = change(old);
        match (found, mask.is_empty()) {
            (Ok(at), false) => pieces[at].mask = mask,
            (Ok(at), true) => _ = pieces.remove(at),
            (Err(at), false) => {
                pieces.reserve_exact(if before == pieces.capacity() { GROWTH } else { 0 });
                pieces.insert(at, Piece { mask, ..*piece });
            }
            (Err(_), true) => {}
        }
        self.count = self.count + pieces.len() - before;
        self.subclusters = self.subclusters + u64::from(mask.count()) - u64::from(old.count());
        if old.is_empty() || mask.is_empty() {
            self.rebalance(number);
        }
        mask
    }

    /// Splits, drops or merges an unshared leaf that has gained or lost a piece.
    fn rebalance(&mut self, number: usize) {
        let (key, leaf) = &mut self.leaves[number];
        let Some(first) = leaf.pieces.first() else { return drop(self.leaves.remove(number)) };
        *key = first.key();
        if leaf.pieces.len() > PIECES {
            let lower = &mut Arc::make_mut(leaf).pieces;
            let pieces = lower.split_off(lower.len() / 2);
            lower.shrink_to_fit();
            let upper =
                (pieces[0].key(), Arc::new(PieceLeaf { pieces, stored: Stored::default() }));
            return self.leaves.insert(number + 1, upper);
        }
        let can_merge = |&lower: &usize| {
            self.leaves.get(lower..lower + 2).is_some_and(|pair| {
                pair.iter().map(|(_, leaf)| leaf.pieces.len()).sum::<usize>() <= PIECES / 2
                    && pair.iter().all(|(_, leaf)| Arc::strong_count(leaf) == 1)
            })
        };
        if let Some(lower) = (number.saturating_sub(1)..=number).find(can_merge) {
            let (_, upper) = self.leaves.remove(lower + 1);
            let lower = Arc::make_mut(&mut self.leaves[lower].1);
            lower.pieces.extend_from_slice(&upper.pieces);
            lower.pieces.shrink_to_fit();
            lower.stored = Stored::default();
        }
    }
}
