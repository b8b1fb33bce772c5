//! First writes: taking places for subclusters that the volume does not own, and mapping them once
//! they are written.
//!
//! A new place holds someone else's old data. So it stays out of the map while its write is in
//! flight, and that write has a *claim*, for which other changes of those subclusters wait.
//!
//! A few scattered subclusters are packed next to each other, which takes little space and makes the
//! base's writes sequential. A cluster that gets more has a *home*: one of the pool's clusters, in
//! which each subcluster lies at its own offset.

use std::ops::Range;

use super::copies::Copy;
use super::{Map, Route};
use crate::format::{Kind, Mask, Part};
use crate::journal::Slot;
use crate::space::Space;

pub(super) struct Claim {
    pub(super) index: u32,
    pub(super) subs: Range<u32>,
    /// Where the subclusters are to lie. No two claims have the same place.
    pub(super) place: u64,
    slot: Slot,
    /// Whether the place may still hold other data where a write is dropped.
    is_unzeroed: bool,
    /// What the commit thread is to write there, unless the claim is a channel's.
    pub(super) copy: Option<Copy>,
}

/// How a claim has ended.
#[derive(Clone, Copy)]
pub(crate) enum Outcome {
    /// The subclusters were written, with data of this checksum if that is known.
    Written(Option<u32>),
    /// No write can reach the place any more.
    Abandoned,
    /// A write has failed in a way that may still reach the place, as after a timeout.
    Failed,
}

/// The subclusters that the volume's last claims have covered in a row.
#[derive(Default)]
pub(super) struct Stream {
    end: u64,
    len: u32,
}

impl Map {
    /// How many of these subclusters come before the first that is claimed.
    #[inline]
    pub(super) fn unclaimed(&self, index: u32, subs: &Range<u32>) -> u32 {
        let overlaps = |it: &&Claim| it.index == index && it.subs.end > subs.start;
        let end =
            self.claims.iter().filter(overlaps).fold(subs.end, |end, it| end.min(it.subs.start));
        end.saturating_sub(subs.start)
    }

    pub(super) fn has_claims(&self, indexes: Range<u32>) -> bool {
        self.claims.iter().any(|claim| indexes.contains(&claim.index))
    }

    /// Claims the first of these unclaimed subclusters, or all. The request that they belong to
    /// goes on for `wanted` subclusters in this cluster.
    #[inline]
    pub(super) fn claim(
        &mut self,
        index: u32,
        subs: Range<u32>,
        wanted: u32,
    ) -> Result<&mut Claim, Route> {
        if !self.reserve_pieces(1) {
            return Err(if self.claims.is_empty() { Route::Full } else { Route::Wait });
        }
        self.claim_with(index, subs.start, |map, space| map.allocate(index, subs, wanted, space))
    }

    /// Claims subclusters from `start` on, in the place that `allocate` takes.
    #[inline]
    pub(super) fn claim_with(
        &mut self,
        index: u32,
        start: u32,
        allocate: impl FnOnce(&mut Self, &mut Space) -> Option<(u32, Range<u32>)>,
    ) -> Result<&mut Claim, Route> {
        let (slot, shared) = (self.take_slot()?, self.shared.clone());
        let mut space = shared.space();
        let Some((cluster, run)) = allocate(self, &mut space) else {
            shared.journal.release(slot);
            return Err(Route::Full);
        };
        let is_unzeroed = space.is_unzeroed(Part { cluster, mask: Mask::of(run.clone()) });
        shared.journal.note_high_water(space.high_water());
        let (subs, place) =
            (start..start + run.end - run.start, shared.geometry.join(cluster, run.start));
        Ok(self.claims.push_mut(Claim { index, subs, place, slot, is_unzeroed, copy: None }))
    }

    /// Takes a place for the first of these subclusters, or for all.
    #[inline]
    fn allocate(
        &mut self,
        index: u32,
        subs: Range<u32>,
        wanted: u32,
        space: &mut Space,
    ) -> Option<(u32, Range<u32>)> {
        let geometry = self.shared.geometry;
        let start = geometry.join(index, subs.start);
        let before = if self.stream.end == start { self.stream.len } else { 0 };
        let len = subs.end - subs.start;
        self.stream = Stream { end: start + u64::from(len), len: before.saturating_add(len) };
        if self.record.kind == Kind::Thick
            && let Some(found) = self.take_spare(index, subs.clone(), space)
        {
            return Some(found);
        }

        // Each of the volume's places for the cluster: its cluster, whether it is at its own offset,
        // its subclusters, and whether its leaf is shared.
        let pieces =
            self.pieces.of(index).map(|(it, is)| (it.cluster, it.shift == 0, it.in_pool(), is));
        let claims = self.claims.iter().filter(|claim| claim.index == index).map(|claim| {
            let (cluster, at) = geometry.split(claim.place);
            (
                cluster,
                at == claim.subs.start,
                Mask::of(at..at + claim.subs.end - claim.subs.start),
                false,
            )
        });
        let (mut home, mut packed) = (None, 0);
        for (cluster, is_aligned, mask, is_shared) in pieces.chain(claims) {
            if is_aligned && !space.is_packed(cluster) {
                let (is_vacant, end) = space.vacant(cluster).run(subs.clone());
                home = home.max(is_vacant.then(|| (mask.count(), cluster, end)));
            } else if !is_shared {
                packed += (mask & space.sole(cluster)).count();
            }
        }
        if let Some((_, cluster, end)) = home {
            space.share_part(Part { cluster, mask: Mask::of(subs.start..end) });
            return Some((cluster, subs.start..end));
        }
        let is_dense =
            packed.max(before).saturating_add(wanted) >= (geometry.subclusters() / 16).max(2);
        let home = is_dense.then(|| space.allocate_home(Mask::of(subs.clone()))).flatten();
        home.map(|cluster| (cluster, subs)).or_else(|| space.pack(len))
    }

    /// Takes subclusters of the home that a thick volume keeps for a cluster, which comes out of
    /// its reservation when it is first needed.
    pub(super) fn take_spare(
        &mut self,
        index: u32,
        subs: Range<u32>,
        space: &mut Space,
    ) -> Option<(u32, Range<u32>)> {
        let spare = self.spare_for(index, space)?;
        let (true, end) = spare.mask.run(subs.clone()) else { return None };
        spare.mask = spare.mask - Mask::of(subs.start..end);
        Some((spare.cluster, subs.start..end))
    }

    pub(super) fn spare_for(&mut self, index: u32, space: &mut Space) -> Option<&mut Part> {
        if !self.spare.contains_key(&index) {
            self.spare.insert(index, space.allocate_promised(&mut self.reservation)?);
        }
        self.spare.get_mut(&index)
    }

    /// Ends the claim on `place`, unless it was cancelled. The caller is to call
    /// [`claims_ended`](Self::claims_ended).
    #[inline]
    pub(crate) fn end_claim(&mut self, place: u64, outcome: Outcome) {
        let Some(found) = self.claims.iter().position(|it| it.place == place) else { return };
        let Claim { index, subs, slot, is_unzeroed, copy, .. } = self.claims.swap_remove(found);
        let Outcome::Written(checksum) = outcome else {
            self.shared.journal.release(slot);
            return self.give_back(
                index,
                self.shared.geometry.part_at(place, subs.end - subs.start),
                outcome,
            );
        };
        if is_unzeroed {
            self.unflushed.note_unverified(index, Mask::of(subs.clone()));
        }
        let range = self.shared.geometry.range_of(index, subs.clone());
        let slot = self.record(slot, range, place, checksum);
        self.install(index, subs, place, slot, copy.is_some());
        self.consider_compaction(index);
    }

    /// Returns the place of a claim that was not written.
    #[cold]
    fn give_back(&mut self, index: u32, part: Part, outcome: Outcome) {
        match (self.spare.get_mut(&index).filter(|spare| spare.cluster == part.cluster), outcome) {
            (Some(spare), _) => spare.mask = spare.mask | part.mask,
            (None, Outcome::Abandoned) => self.shared.space().free_part(part, false),
            (None, _) => {
                self.changes.retired.add_part(part);
                self.mark_changed();
                self.shared.note_discard();
            }
        }
    }

    /// Brings the reservation up to date after claims have ended, and wakes what waited for them.
    #[inline]
    pub(crate) fn claims_ended(&mut self) {
        self.cover_pieces();
        self.notify();
    }
}
