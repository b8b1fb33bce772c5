//! The metadata pages and clusters that the pool reserves for a volume.

use std::sync::Arc;

use super::{Condition, Map};
use crate::Error;
use crate::format::{FANOUT, Kind, LEAF};
use crate::space::Reservation;

/// The pages for a volume's record and for a node of the directory.
const RECORD_PAGES: u64 = 2;

/// The most tree nodes that the first leaf of a `group` can add: its own node and, unless that can
/// be the root, the node above it, the node above group 0, and a root.
fn nodes_for(group: u32) -> u64 {
    if group == 0 { 1 } else { 4 }
}

/// The most pages of a volume that has these leaves, given in order.
fn pages_for(leaves: impl Iterator<Item = u32>) -> u64 {
    let mut last_group = None;
    let pages = leaves.map(|number| match number / FANOUT {
        group if last_group.replace(group) == Some(group) => 1,
        group => 1 + nodes_for(group),
    });
    RECORD_PAGES + pages.sum::<u64>()
}

impl Map {
    /// The pages that have to be reserved before cluster `index` can be mapped.
    pub(super) fn pages_to_map(&self, index: u32) -> u64 {
        let (number, group) = (index / LEAF, index / LEAF / FANOUT);
        if self.record.kind == Kind::Thick || self.leaves.contains_key(&number) {
            0
        } else if self.leaves.range(group * FANOUT..(group + 1) * FANOUT).next().is_some() {
            1
        } else {
            1 + nodes_for(group)
        }
    }

    /// The pool's clusters in leaf `number` that no other volume has.
    pub(crate) fn sole_in(&self, number: u32) -> Vec<u32> {
        let leaf = self.leaves.get(&number).filter(|leaf| Arc::strong_count(leaf) == 1);
        let space = self.shared.space();
        leaf.iter().flat_map(|leaf| leaf.clusters()).filter(|&it| space.count(it) == 1).collect()
    }

    /// How many clusters of leaf `number` another volume has too.
    pub(crate) fn shared_in(&self, number: u32) -> u64 {
        let mapped = self.leaves.get(&number).map_or(0, |leaf| leaf.mapped());
        u64::from(mapped) - self.sole_in(number).len() as u64
    }

    /// How many clusters only this volume has, in leaf `number`.
    pub(crate) fn owned_in(&self, number: u32) -> u64 {
        let mapped = self.sole_in(number).len();
        let is_new = |index: &u32| index / LEAF == number && !self.owns(*index);
        (mapped + self.cows.indexes().filter(is_new).count()) as u64
    }

    /// The reservation that a volume of this kind and size needs, given this map.
    pub(crate) fn reservation_as(&self, kind: Kind, size: u64) -> Reservation {
        if kind != Kind::Thick || matches!(self.condition, Condition::Damaged(_)) {
            return Reservation { pages: pages_for(self.leaves.keys().copied()), clusters: 0 };
        }
        let clusters = self.shared.geometry.clusters_for(size);
        let owned: u64 = self.leaves.keys().map(|&number| self.owned_in(number)).sum();
        let pages = pages_for(0..clusters.div_ceil(LEAF));
        Reservation { pages, clusters: u64::from(clusters).saturating_sub(owned) }
    }

    /// The pages that the volume needs while it changes to the leaves of `other`.
    pub(crate) fn pages_with(&self, other: &super::Leaves) -> u64 {
        let mut numbers: Vec<_> = self.leaves.keys().chain(other.keys()).copied().collect();
        numbers.sort_unstable();
        numbers.dedup();
        pages_for(numbers.into_iter()).max(self.reservation.pages)
    }

    /// Replaces the reservation if the pool has room.
    pub(crate) fn reserve(&mut self, new: Reservation) -> Result<(), Error> {
        self.shared.reserve(&mut self.reservation, new)
    }

    /// Sets the reservation to what the volume needs now. Only this lets a thick volume gain from
    /// another volume's deletion.
    pub(crate) fn update_reservation(&mut self) {
        if self.condition != Condition::Deleted {
            let new = self.reservation_as(self.record.kind, self.record.size);
            self.shared.space().update_reservation(&mut self.reservation, new);
        }
    }
}
