//! References that a map has given up, but that still count: until that is in a checkpoint and the
//! requests in flight have ended, no one may reuse those subclusters or write them in place.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Leaf, PieceLeaf};
use crate::format::{LEAF, Mask, Part};
use crate::shared::Shared;
use crate::space::{Runs, Space};

#[derive(Default)]
pub(crate) struct Retired {
    pub(crate) clusters: Vec<u32>,
    pub(crate) parts: Vec<Part>,
    pub(crate) leaves: Vec<Arc<Leaf>>,
    pub(crate) piece_leaves: Vec<Arc<PieceLeaf>>,
}

/// What nothing refers to any more. Each is still counted once, until it is freed.
#[derive(Default)]
pub(crate) struct Unused {
    pub(crate) clusters: Runs,
    pub(crate) parts: BTreeMap<u32, Mask>,
}

impl Unused {
    fn add_part(&mut self, cluster: u32, mask: Mask, space: &mut Space) {
        if mask.is_empty() {
            return;
        }
        let mask = mask | self.parts.remove(&cluster).unwrap_or_default();
        if mask == space.used(cluster) {
            space.join_references(Part { cluster, mask });
            self.clusters.insert(cluster..cluster + 1);
        } else {
            self.parts.insert(cluster, mask);
        }
    }
}

impl Retired {
    pub(crate) fn is_empty(&self) -> bool {
        self.clusters.is_empty()
            && self.parts.is_empty()
            && self.leaves.is_empty()
            && self.piece_leaves.is_empty()
    }

    pub(crate) fn append(&mut self, other: &mut Self) {
        self.clusters.append(&mut other.clusters);
        self.parts.append(&mut other.parts);
        self.leaves.append(&mut other.leaves);
        self.piece_leaves.append(&mut other.piece_leaves);
    }

    #[inline]
    pub(super) fn add_part(&mut self, part: Part) {
        match self.parts.last_mut() {
            Some(last) if last.cluster == part.cluster && (last.mask & part.mask).is_empty() => {
                last.mask = last.mask | part.mask;
            }
            _ => self.parts.push(part),
        }
    }

    /// The subclusters that nothing else refers to.
    pub(crate) fn sole(&self, shared: &Shared) -> impl Iterator<Item = Part> {
        let all = shared.geometry.all();
        let leaves = self.leaves.iter().filter(|leaf| Arc::strong_count(leaf) == 1);
        let whole = leaves.flat_map(|leaf| leaf.clusters()).chain(self.clusters.iter().copied());
        let leaves = self.piece_leaves.iter().filter(|leaf| Arc::strong_count(leaf) == 1);
        let parts = leaves.flat_map(|leaf| leaf.pieces()).map(Part::from);
        let parts = parts.chain(self.parts.iter().copied());
        (whole.map(move |cluster| Part { cluster, mask: all }).chain(parts))
            .map(|part| Part { mask: part.mask & shared.space().sole(part.cluster), ..part })
    }

    /// Drops the references, and adds what this leaves unused to `unused`.
    pub(crate) fn release(self, shared: &Shared, unused: &mut Unused) {
        let mut whole = Vec::new();
        let mut release = |clusters: &mut dyn Iterator<Item = u32>| {
            let mut space = shared.space();
            for cluster in clusters {
                match space.release(cluster) {
                    last if last == shared.geometry.all() => whole.push(cluster),
                    last => unused.add_part(cluster, last, &mut space),
                }
            }
        };
        self.clusters.chunks(LEAF as usize).for_each(|some| release(&mut some.iter().copied()));
        for leaf in self.leaves.into_iter().filter_map(Arc::into_inner) {
            release(&mut leaf.clusters());
        }
        Runs::from_iter(whole).iter().for_each(|run| unused.clusters.insert(run));

        let mut release = |parts: &mut dyn Iterator<Item = Part>| {
            let mut space = shared.space();
            parts.for_each(|it| unused.add_part(it.cluster, space.release_part(it), &mut space));
        };
        self.parts.chunks(128).for_each(|some| release(&mut some.iter().copied()));
        for leaf in self.piece_leaves.into_iter().filter_map(Arc::into_inner) {
            release(&mut leaf.pieces().iter().map(Part::from));
        }
    }
}
