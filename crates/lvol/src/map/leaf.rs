//! One page of a map, which snapshots and clones share until one of them changes it.

use parking_lot::Mutex;
use zerocopy::little_endian::U32;
use zerocopy::transmute;

use crate::format::{LEAF, Page, Pointer};

/// Where a checkpoint has stored a leaf, unless that has changed since. A clone is not stored.
#[derive(Default)]
pub(crate) struct Stored(Mutex<Option<Pointer>>);

impl Stored {
    pub(super) fn at(pointer: Pointer) -> Self {
        Self(Some(pointer).into())
    }

    pub(crate) fn get(&self) -> Option<Pointer> {
        *self.0.lock()
    }

    pub(crate) fn set(&self, pointer: Option<Pointer>) {
        *self.0.lock() = pointer;
    }
}

impl Clone for Stored {
    fn clone(&self) -> Self {
        Self::default()
    }
}

/// A leaf counts as one reference to each of its clusters, however many maps have it.
pub(crate) struct Leaf {
    /// The pool's cluster for each of the volume's that it has whole, or 0.
    entries: [U32; LEAF as usize],
    mapped: u32,
    pub(crate) stored: Stored,
}

impl Default for Leaf {
    fn default() -> Self {
        Self { entries: [U32::ZERO; _], mapped: 0, stored: Stored::default() }
    }
}

impl Leaf {
    pub(crate) fn decode(page: &Page, pointer: Pointer) -> Self {
        let mut leaf = Self { entries: transmute!(*page), mapped: 0, stored: Stored::at(pointer) };
        leaf.mapped = leaf.entries.iter().map(|entry| u32::from(*entry != 0)).sum();
        leaf
    }

    pub(crate) fn encode(&self) -> Page {
        transmute!(self.entries)
    }

    /// A copy of the entries. The caller is to count each of their clusters once more.
    pub(crate) fn copy(&self) -> Self {
        Self { stored: Stored::default(), ..*self }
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
        self.stored = Stored::default();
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
