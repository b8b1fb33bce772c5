//! One page of a map, which snapshots and clones share until one of them changes it.

use std::sync::Arc;

use parking_lot::Mutex;
use zerocopy::little_endian::U32;
use zerocopy::transmute;

use crate::format::{LEAF, Page, Pointer};
use crate::shared::Shared;

/// A leaf counts as one reference to each of its clusters, however many maps have it.
pub(crate) struct Leaf {
    /// The pool's cluster for each of the volume's, or 0.
    entries: [U32; LEAF as usize],
    mapped: u32,
    /// Where a commit has stored the leaf, unless it has changed since.
    stored: Mutex<Option<Pointer>>,
}

impl Leaf {
    pub(crate) fn empty() -> Self {
        Self { entries: [U32::ZERO; _], mapped: 0, stored: Mutex::default() }
    }

    pub(crate) fn decode(page: &Page, pointer: Pointer) -> Self {
        let mut leaf = Self { entries: transmute!(*page), mapped: 0, stored: Some(pointer).into() };
        leaf.mapped = leaf.entries.iter().map(|entry| u32::from(*entry != 0)).sum();
        leaf
    }

    pub(crate) fn encode(&self) -> Page {
        transmute!(self.entries)
    }

    /// A copy of the entries. The caller is to count each of their clusters once more.
    pub(crate) fn copy(&self) -> Self {
        Self { stored: Mutex::default(), ..*self }
    }

    pub(crate) fn stored(&self) -> Option<Pointer> {
        *self.stored.lock()
    }

    pub(crate) fn set_stored(&self, pointer: Option<Pointer>) {
        *self.stored.lock() = pointer;
    }

    pub(crate) fn mapped(&self) -> u32 {
        self.mapped
    }

    /// The pool's cluster for cluster `index` of the volume, or 0.
    #[inline]
    pub(crate) fn get(&self, index: u32) -> u32 {
        self.entries[(index % LEAF) as usize].get()
    }

    pub(crate) fn replace(&mut self, index: u32, cluster: u32) -> u32 {
        let old = self.get(index);
        self.entries[(index % LEAF) as usize] = cluster.into();
        self.mapped = self.mapped + u32::from(cluster != 0) - u32::from(old != 0);
        self.stored = Mutex::default();
        old
    }

    /// The volume's and the pool's cluster of each entry, if this is leaf number `number`.
    pub(crate) fn mappings(&self, number: u32) -> impl Iterator<Item = (u32, u32)> {
        let clusters = self.entries.iter().map(|entry| entry.get());
        (number * LEAF..).zip(clusters).filter(|(_, cluster)| *cluster != 0)
    }

    pub(crate) fn clusters(&self) -> impl Iterator<Item = u32> {
        self.mappings(0).map(|(_, cluster)| cluster)
    }
}

/// References that a map has given up, but that still count: until that is durable and the requests
/// in flight have ended, no one may reuse those clusters or write them in place.
#[derive(Default)]
pub(crate) struct Retired {
    pub(crate) clusters: Vec<u32>,
    pub(crate) leaves: Vec<Arc<Leaf>>,
}

impl Retired {
    pub(crate) fn is_empty(&self) -> bool {
        self.clusters.is_empty() && self.leaves.is_empty()
    }

    pub(crate) fn append(&mut self, other: &mut Self) {
        self.clusters.append(&mut other.clusters);
        self.leaves.append(&mut other.leaves);
    }

    /// The clusters that nothing else refers to.
    pub(crate) fn sole(&self, shared: &Shared) -> Vec<u32> {
        let leaves = self.leaves.iter().filter(|leaf| Arc::strong_count(leaf) == 1);
        let all = leaves.flat_map(|leaf| leaf.clusters()).chain(self.clusters.iter().copied());
        all.filter(|&cluster| shared.space().count(cluster) == 1).collect()
    }

    /// Drops the references, and appends the clusters that this leaves unused.
    pub(crate) fn release(self, shared: &Shared, unused: &mut Vec<u32>) {
        let mut unshare = |clusters: &mut dyn Iterator<Item = u32>| {
            let mut space = shared.space();
            unused.extend(clusters.filter(|&cluster| space.unshare(cluster)));
        };
        self.clusters.chunks(LEAF as usize).for_each(|some| unshare(&mut some.iter().copied()));
        for leaf in self.leaves.into_iter().filter_map(Arc::into_inner) {
            unshare(&mut leaf.clusters());
        }
    }
}
