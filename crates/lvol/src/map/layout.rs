//! Finding and changing where a volume's subclusters lie.
//!
//! A cluster that lies whole in one of the pool's has an entry in a leaf. Any other has pieces. A
//! *place* is the number of one of the pool's subclusters, and 0 stands for a hole.

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use super::{Hint, Map};
use crate::format::{LEAF, Mask, Part, Piece};

/// Subclusters of one cluster that lie in a row in the pool, or are holes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    pub(crate) place: u64,
    pub(crate) len: u32,
    /// Whether another map has the leaf that maps the run.
    is_leaf_shared: bool,
}

impl Map {
    /// The pool's cluster that has all of the volume's cluster `index`, or 0.
    #[inline]
    pub(super) fn get(&self, index: u32) -> u32 {
        self.leaves.get(&(index / LEAF)).map_or(0, |leaf| leaf.get(index))
    }

    /// The run with which these subclusters of cluster `index` begin.
    #[inline]
    pub(crate) fn lookup(&self, index: u32, subs: Range<u32>) -> Run {
        let (geometry, start) = (self.shared.geometry, subs.start);
        if let Some(leaf) = self.leaves.get(&(index / LEAF))
            && let cluster @ 1.. = leaf.get(index)
        {
            let (place, is_leaf_shared) =
                (geometry.join(cluster, start), Arc::strong_count(leaf) > 1);
            return Run { place, len: subs.end - start, is_leaf_shared };
        }
        let mut pieces = self.pieces.of(index);
        let Some((piece, is_leaf_shared)) = pieces.find(|(it, _)| it.mask.contains(start)) else {
            let mapped = self.pieces.of(index).fold(Mask::EMPTY, |all, (it, _)| all | it.mask);
            return Run { place: 0, len: mapped.run(subs).1 - start, is_leaf_shared: false };
        };
        let place = geometry.join(piece.cluster, start.wrapping_add_signed(piece.shift));
        Run { place, len: piece.mask.run(subs).1 - start, is_leaf_shared }
    }

    /// Like [`lookup`](Self::lookup), and whether the volume *owns* the run: it is mapped, and no
    /// other map has it, now or after a crash. Only such a run is written in place.
    #[inline]
    pub(super) fn lookup_owned(&self, index: u32, subs: Range<u32>) -> (Run, bool) {
        let run = self.lookup(index, subs);
        if run.place == 0 || run.is_leaf_shared {
            return (run, false);
        }
        let (cluster, start) = self.shared.geometry.split(run.place);
        let (is_owned, end) = self.shared.space().sole(cluster).run(start..start + run.len);
        (Run { len: end - start, ..run }, is_owned)
    }

    /// Whether the cluster is mapped whole, and the volume owns all of it.
    pub(crate) fn owns(&self, index: u32) -> bool {
        let leaf = self.leaves.get(&(index / LEAF)).filter(|leaf| Arc::strong_count(leaf) == 1);
        leaf.is_some_and(|leaf| self.shared.space().count(leaf.get(index)) == 1)
    }

    /// Replaces a leaf's entry, and returns the old one, whose reference is then the caller's.
    fn replace_whole(&mut self, index: u32, cluster: u32) -> u32 {
        let leaf = self.leaves.entry(index / LEAF).or_default();
        // A leaf gains an owner only under the lock of a map that has it.
        if Arc::strong_count(leaf) > 1 {
            let mut space = self.shared.space();
            leaf.clusters().for_each(|cluster| space.share(cluster));
            let copy = Arc::new(leaf.copy());
            self.changes.retired.leaves.push(mem::replace(leaf, copy));
        }
        self.changes.leaves.insert(index / LEAF);
        Arc::get_mut(leaf).map_or(0, |leaf| leaf.replace(index, cluster))
    }

    #[inline]
    fn edit_piece(&mut self, piece: &Piece, change: impl FnOnce(Mask) -> Mask) -> Mask {
        self.changes.has_pieces = true;
        self.pieces.edit(piece, change, &self.shared, &mut self.changes.retired)
    }

    /// Retires whatever these subclusters of a cluster are mapped to.
    #[inline]
    fn remove(&mut self, index: u32, mask: Mask) {
        let all = self.shared.geometry.all();
        if self.get(index) != 0 {
            let cluster = self.replace_whole(index, 0);
            if mask == all {
                return self.changes.retired.clusters.push(cluster);
            }
            self.shared.space().split_reference(cluster);
            self.changes.retired.add_part(Part { cluster, mask });
            let rest = Piece { index, cluster, shift: 0, mask: all - mask };
            self.edit_piece(&rest, |old| old | rest.mask);
        }
        loop {
            let mut pieces =
                self.pieces.of(index).map(|(it, _)| Piece { mask: it.mask & mask, ..*it });
            let Some(piece) = pieces.find(|piece| !piece.mask.is_empty()) else { return };
            drop(pieces);
            self.edit_piece(&piece, |old| old - mask);
            self.changes.retired.add_part(Part::from(&piece));
        }
    }

    /// Maps subclusters of one cluster to `place`, which was counted for them, or makes holes of
    /// them. The caller is to [record](Self::record) the change or mark the map as changed.
    #[inline]
    pub(super) fn assign(&mut self, index: u32, subs: Range<u32>, place: u64) {
        let (geometry, mask) = (self.shared.geometry, Mask::of(subs.clone()));
        self.remove(index, mask);
        if place != 0 {
            let (cluster, start) = geometry.split(place);
            let shift = start.cast_signed() - subs.start.cast_signed();
            let piece = Piece { index, cluster, shift, mask };
            let is_whole = |mask: Mask| mask == geometry.all();
            let is_piece = !is_whole(mask) || !self.reserve_leaf(index);
            let merged = if is_piece { self.edit_piece(&piece, |old| old | mask) } else { mask };
            if is_whole(merged) && self.reserve_leaf(index) {
                is_piece.then(|| self.edit_piece(&piece, |_| Mask::EMPTY));
                self.shared.space().join_references(Part { cluster, mask: merged });
                self.replace_whole(index, cluster);
                let spare = self.spare.remove(&index).filter(|spare| !spare.mask.is_empty());
                self.changes.retired.parts.extend(spare);
            }
        }
        self.publish(index);
    }

    /// Makes holes of a range of the volume's subclusters.
    pub(super) fn clear(&mut self, range: Range<u64>) {
        let geometry = self.shared.geometry;
        let mut at = range.start;
        while at < range.end {
            let (index, subs) = geometry.first_part(at..range.end);
            at += u64::from(subs.end - subs.start);
            if self.get(index) != 0 || self.pieces.of(index).next().is_some() {
                self.unflushed.forget(index, Mask::of(subs.clone()));
                self.assign(index, subs, 0);
            }
        }
    }

    /// Lets reads go straight to what is mapped at `index`, as far as that is safe.
    #[inline]
    pub(super) fn publish(&self, index: u32) {
        let Some(table) = &self.table else { return };
        let hint = match self.get(index) {
            _ if self.unflushed.is_unverified(index) => Hint::ASK,
            0 if self.pieces.of(index).next().is_some() => Hint::ASK,
            cluster => Hint::read_only(cluster),
        };
        table.set(index, hint);
    }
}
