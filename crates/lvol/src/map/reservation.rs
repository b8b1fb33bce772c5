//! The metadata pages and clusters that the pool reserves for a volume.

use std::mem;
use std::sync::atomic::Ordering;

use super::{Condition, Map, Mappings};
use crate::Error;
use crate::format::{FANOUT, Kind, LEAF, Part, Piece};
use crate::space::Reservation;

/// The pages for a volume's record and for a node of the directory.
const RECORD_PAGES: u64 = 2;
/// The most pieces that a claim adds: its own, and the rest of a cluster that was mapped whole.
const PIECES_PER_CLAIM: usize = 2;

/// The most tree nodes that the first leaf of a `group` can add: its own node and, unless that can
/// be the root, the node above it, the node above group 0, and a root.
fn nodes_for(group: u32) -> u64 {
    if group == 0 { 1 } else { 4 }
}

/// The most pages of a volume that has these leaves, given in order, and no pieces.
fn pages_for(leaves: impl Iterator<Item = u32>) -> u64 {
    let mut last_group = None;
    let pages = leaves.map(|number| match number / FANOUT {
        group if last_group.replace(group) == Some(group) => 1,
        group => 1 + nodes_for(group),
    });
    RECORD_PAGES + pages.sum::<u64>()
}

impl Map {
    /// Adds pages to the reservation. Returns false if the pool has no room, unless `is_forced`.
    fn add_pages(&mut self, pages: u64, is_forced: bool) -> bool {
        let new = Reservation { pages: self.reservation.pages + pages, ..self.reservation };
        let mut space = self.shared.space();
        // On a base that is full, a thick volume's pages would take what is backed for its data.
        let is_short =
            self.record.kind == Kind::Thick && self.shared.backing.is_short.load(Ordering::Relaxed);
        let is_added = is_forced || !is_short && space.shortfall(self.reservation, new) == 0;
        if is_added {
            space.update_reservation(&mut self.reservation, new);
        }
        if space.unbacked_metadata() > 0 {
            self.shared.commit_thread.notify();
        }
        is_added
    }

    /// Reserves the pages with which cluster `index` can be mapped whole, if the pool has room.
    pub(super) fn reserve_leaf(&mut self, index: u32) -> bool {
        let (number, group) = (index / LEAF, index / LEAF / FANOUT);
        if self.record.kind == Kind::Thick || self.leaves.contains_key(&number) {
            return true;
        }
        let has_group = self.leaves.range(group * FANOUT..(group + 1) * FANOUT).next().is_some();
        let is_loading = !self.shared.space().is_sealed();
        let is_added = self.add_pages(1 + if has_group { 0 } else { nodes_for(group) }, is_loading);
        is_added.then(|| self.leaves.entry(number).or_default()).is_some()
    }

    /// Reserves the pages for the pieces of all claims and of so many `more`, if the pool has room.
    #[inline]
    pub(super) fn reserve_pieces(&mut self, more: usize) -> bool {
        self.raise_piece_pages(PIECES_PER_CLAIM * (self.claims.len() + more), false)
    }

    /// Makes the reservation cover the pieces that there are.
    #[inline]
    pub(super) fn cover_pieces(&mut self) {
        self.raise_piece_pages(0, true);
    }

    #[inline]
    fn raise_piece_pages(&mut self, more: usize, is_forced: bool) -> bool {
        let lacking = self.pieces.pages_with(more).saturating_sub(self.piece_pages);
        let has_pages = lacking == 0 || self.add_pages(lacking, is_forced);
        self.piece_pages += if has_pages { lacking } else { 0 };
        has_pages
    }

    /// Gives up the pages for pieces that are gone, now that a checkpoint has so many `stored`.
    pub(crate) fn trim_piece_pages(&mut self, stored: u64) {
        let needed = self.pieces.pages_with(PIECES_PER_CLAIM * self.claims.len()).max(stored);
        if needed < self.piece_pages && self.condition != Condition::Deleted {
            let surplus = mem::replace(&mut self.piece_pages, needed) - needed;
            let pages = self.reservation.pages.saturating_sub(surplus);
            let new = Reservation { pages, ..self.reservation };
            self.shared.space().update_reservation(&mut self.reservation, new);
        }
    }

    /// The clusters for which a thick volume needs no other: those that it owns whole, and its homes.
    pub(crate) fn kept_clusters(&self) -> impl Iterator<Item = u32> {
        let all = self.leaves.iter().flat_map(|(&number, leaf)| leaf.mappings(number));
        let owned = all.filter(|(index, _)| !self.spare.contains_key(index) && self.owns(*index));
        owned.map(|(_, cluster)| cluster).chain(self.spare.values().map(|spare| spare.cluster))
    }

    /// The reservation that a volume of this kind and size needs, given this map.
    pub(crate) fn reservation_as(&self, kind: Kind, size: u64) -> Reservation {
        let piece_pages = self.piece_pages.max(self.pieces.pages_with(0));
        if kind != Kind::Thick || matches!(self.condition, Condition::Damaged(_)) {
            return Reservation {
                pages: pages_for(self.leaves.keys().copied()) + piece_pages,
                clusters: 0,
            };
        }
        let clusters = self.shared.geometry.clusters_for(size);
        let pages = pages_for(0..clusters.div_ceil(LEAF)) + piece_pages;
        Reservation {
            pages,
            clusters: u64::from(clusters).saturating_sub(self.kept_clusters().count() as u64),
        }
    }

    /// The pages that the volume needs while it changes to `other`.
    pub(crate) fn pages_with(&self, other: &Mappings) -> u64 {
        let mut numbers: Vec<_> = self.leaves.keys().chain(other.leaves.keys()).copied().collect();
        numbers.sort_unstable();
        numbers.dedup();
        let leaves = pages_for(numbers.into_iter())
            .max(self.reservation.pages.saturating_sub(self.piece_pages));
        leaves + self.piece_pages.max(other.pieces.pages_with(0))
    }

    /// Replaces the reservation if the pool has room.
    pub(crate) fn reserve(&mut self, new: Reservation) -> Result<(), Error> {
        self.shared.reserve(&mut self.reservation, new)
    }

    /// Sets the reservation to what the volume needs now. Only this lets a thick volume gain from
    /// another volume's deletion.
    pub(crate) fn update_reservation(&mut self) {
        match (&self.condition, self.record.kind) {
            (Condition::Deleted, _) => return,
            (Condition::Sound | Condition::Frozen, Kind::Thick) => self.keep_homes(),
            _ => self.give_up_homes(),
        }
        self.piece_pages = self.piece_pages.max(self.pieces.pages_with(0));
        let new = self.reservation_as(self.record.kind, self.record.size);
        self.shared.space().update_reservation(&mut self.reservation, new);
    }

    /// Takes the rest of each cluster in which the volume has the only piece, at its own offset.
    fn keep_homes(&mut self) {
        let is_home = |(piece, is_shared): &(&Piece, bool)| piece.shift == 0 && !is_shared;
        for (piece, _) in self.pieces.range(0..u32::MAX).filter(is_home) {
            let (mut space, cluster) = (self.shared.space(), piece.cluster);
            if !self.spare.contains_key(&piece.index)
                && [space.used(cluster), space.sole(cluster)] == [piece.mask; 2]
            {
                let rest = Part { cluster, mask: space.vacant(cluster) };
                space.share_part(rest);
                space.needs_audit = true;
                self.spare.insert(piece.index, rest);
            }
        }
    }

    /// Retires the unwritten rest of the homes, since they are shared or the volume is not thick.
    pub(crate) fn give_up_homes(&mut self) {
        if !self.spare.is_empty() {
            self.changes.retired.parts.extend(mem::take(&mut self.spare).into_values());
            self.touch();
            self.shared.note_discard();
        }
    }
}
