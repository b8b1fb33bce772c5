//! The clusters that pieces refer to, with a count of references for each subcluster.

use std::collections::BTreeSet;
use std::ops::Range;

use super::{CHUNK, HAS_PIECES, Space};
use crate::format::{Mask, Part, Piece};

pub(super) struct Partial {
    /// The counts in binary: plane `n` has the subclusters whose count has bit `n` set.
    planes: Vec<Mask>,
    /// The subclusters that, when vacant, may still hold what they held before.
    unzeroed: Mask,
    /// Whether subclusters lie here one after the other, and not at their own offsets.
    is_packed: bool,
}

impl Partial {
    #[inline]
    fn used(&self) -> Mask {
        self.planes.iter().fold(Mask::EMPTY, |all, plane| all | *plane)
    }

    #[inline]
    fn used_once(&self) -> Mask {
        self.planes.iter().copied().reduce(|once, plane| once - plane).unwrap_or_default()
    }

    #[inline]
    fn add(&mut self, mut carry: Mask) {
        for plane in &mut self.planes {
            (*plane, carry) = (*plane ^ carry, *plane & carry);
        }
        if !carry.is_empty() {
            self.planes.reserve_exact(1);
            self.planes.push(carry);
        }
    }

    fn subtract(&mut self, mask: Mask) {
        let mut borrow = mask & self.used();
        for plane in &mut self.planes {
            (*plane, borrow) = (*plane ^ borrow, borrow - *plane);
        }
        while self.planes.pop_if(|plane| plane.is_empty()).is_some() {}
    }
}

/// Where the vacant subclusters are: those of clusters in use that nothing refers to.
#[derive(Default)]
pub(super) struct Vacancies {
    pub(super) count: u64,
    /// The clusters that have any.
    some: BTreeSet<u32>,
    /// The packed clusters that are at least half vacant.
    half: BTreeSet<u32>,
    /// The cluster that is being packed, and the subcluster to go on from.
    cursor: Option<(u32, u32)>,
}

impl Space {
    #[inline]
    fn partial(&self, cluster: u32) -> Option<&Partial> {
        let chunk = self.chunks.get((cluster / CHUNK) as usize)?.as_ref()?;
        chunk.partials.get((cluster % CHUNK) as usize)?.as_deref()
    }

    /// The cluster's entry, which is made if there is none. The caller is to call `tidy`.
    #[inline]
    fn partial_mut(&mut self, cluster: u32) -> &mut Partial {
        self.set_count(cluster, self.count(cluster) | HAS_PIECES);
        let (unzeroed, partials) = (self.geometry.all(), &mut self.chunk_mut(cluster).partials);
        partials.resize_with(CHUNK as usize, || None);
        let new = || Box::new(Partial { planes: Vec::new(), unzeroed, is_packed: false });
        partials[(cluster % CHUNK) as usize].get_or_insert_with(new)
    }

    #[inline]
    fn whole_count(&self, cluster: u32) -> u32 {
        self.count(cluster) & !HAS_PIECES
    }

    /// The subclusters that anything refers to.
    pub(crate) fn used(&self, cluster: u32) -> Mask {
        match self.whole_count(cluster) {
            0 => self.partial(cluster).map_or(Mask::EMPTY, Partial::used),
            _ => self.geometry.all(),
        }
    }

    /// The subclusters that have exactly one reference.
    #[inline]
    pub(crate) fn sole(&self, cluster: u32) -> Mask {
        match (self.whole_count(cluster), self.partial(cluster)) {
            (0, Some(partial)) => partial.used_once(),
            (1, partial) => self.geometry.all() - partial.map_or(Mask::EMPTY, Partial::used),
            _ => Mask::EMPTY,
        }
    }

    /// The subclusters that are free, in a cluster that is not.
    #[inline]
    pub(crate) fn vacant(&self, cluster: u32) -> Mask {
        let partial = self.partial(cluster).filter(|_| self.whole_count(cluster) == 0);
        partial.map_or(Mask::EMPTY, |partial| self.geometry.all() - partial.used())
    }

    #[inline]
    pub(crate) fn is_packed(&self, cluster: u32) -> bool {
        self.partial(cluster).is_some_and(|partial| partial.is_packed)
    }

    /// Whether subclusters that were just allocated may still hold what they held before.
    #[inline]
    pub(crate) fn is_unzeroed(&self, part: Part) -> bool {
        self.partial(part.cluster).is_none_or(|it| !(it.unzeroed & part.mask).is_empty())
    }

    /// The clusters from `first` on that have vacant subclusters.
    pub(crate) fn with_vacancies(&self, first: u32) -> impl Iterator<Item = u32> {
        self.vacancies.some.range(first..).copied()
    }

    /// Changes the references to a cluster that pieces refer to, or are about to.
    #[inline]
    pub(super) fn edit(&mut self, cluster: u32, change: impl FnOnce(&mut Self)) {
        let (before, half) = (self.vacant(cluster).count(), self.geometry.subclusters() / 2);
        change(self);
        if self.partial(cluster).is_some_and(|partial| partial.planes.is_empty()) {
            self.chunk_mut(cluster).partials[(cluster % CHUNK) as usize] = None;
            self.set_count(cluster, self.whole_count(cluster));
            self.vacancies.cursor.take_if(|(current, _)| *current == cluster);
        }
        let (after, is_packed) = (self.vacant(cluster).count(), self.is_packed(cluster));
        let Vacancies { count, some, half: half_vacant, .. } = &mut self.vacancies;
        *count = *count + u64::from(after) - u64::from(before);
        for (set, least, belongs) in [(some, 1, true), (half_vacant, half, is_packed)] {
            match (before >= least, after >= least) {
                (false, true) if belongs => _ = set.insert(cluster),
                (true, false) => _ = set.remove(&cluster),
                _ => {}
            }
        }
    }

    /// Counts one more reference to each subcluster.
    #[inline]
    pub(crate) fn share_part(&mut self, part: Part) {
        self.edit(part.cluster, |this| this.partial_mut(part.cluster).add(part.mask));
    }

    pub(crate) fn share_piece(&mut self, piece: &Piece) {
        self.edit(piece.cluster, |this| {
            let partial = this.partial_mut(piece.cluster);
            partial.is_packed |= piece.shift != 0;
            partial.add(piece.in_pool());
        });
    }

    /// Counts one reference less, except for the subclusters whose last it is. Returns those, which
    /// the caller is to [`free_part`](Self::free_part).
    pub(crate) fn release_part(&mut self, Part { cluster, mask }: Part) -> Mask {
        let last =
            if self.whole_count(cluster) == 0 { mask & self.sole(cluster) } else { Mask::EMPTY };
        self.edit(cluster, |this| this.partial_mut(cluster).subtract(mask - last));
        last
    }

    /// Frees subclusters that have one reference, and that no request can reach.
    pub(crate) fn free_part(&mut self, Part { cluster, mask }: Part, is_zeroed: bool) {
        self.edit(cluster, |this| {
            let partial = this.partial_mut(cluster);
            partial.subtract(mask);
            partial.unzeroed =
                if is_zeroed { partial.unzeroed - mask } else { partial.unzeroed | mask };
        });
        if self.count(cluster) == 0 {
            self.free(cluster..cluster + 1);
        }
    }

    /// Turns a reference to the whole cluster into one to each of its subclusters.
    pub(crate) fn split_reference(&mut self, cluster: u32) {
        let all = self.geometry.all();
        self.edit(cluster, |this| {
            this.partial_mut(cluster).add(all);
            this.set_count(cluster, this.whole_count(cluster).saturating_sub(1) | HAS_PIECES);
        });
    }

    /// Turns a reference to each subcluster of `part` into one to its whole cluster.
    pub(crate) fn join_references(&mut self, Part { cluster, mask }: Part) {
        self.edit(cluster, |this| {
            this.partial_mut(cluster).subtract(mask);
            this.set_count(cluster, this.count(cluster) + 1);
        });
    }

    /// Takes the first subclusters of a cluster that was free.
    pub(super) fn begin(&mut self, part: Part, is_packed: bool) {
        let is_unzeroed = self.unzeroed.contains(part.cluster);
        self.edit(part.cluster, |this| {
            let partial = this.partial_mut(part.cluster);
            partial.unzeroed = if is_unzeroed { partial.unzeroed } else { Mask::EMPTY };
            partial.is_packed = is_packed;
            partial.add(part.mask);
        });
    }

    /// Allocates these subclusters of a cluster that was free, unless free clusters are scarce.
    pub(crate) fn allocate_home(&mut self, mask: Mask) -> Option<u32> {
        self.take_for_data().inspect(|&cluster| self.begin(Part { cluster, mask }, false))
    }

    /// Allocates up to `most` subclusters in a row, next to those that were last packed if it can.
    pub(crate) fn pack(&mut self, most: u32) -> Option<(u32, Range<u32>)> {
        let all = self.geometry.subclusters();
        let first_run = |this: &Self, cluster: u32, from: u32| {
            let run = (this.vacant(cluster) & Mask::of(from..all)).runs().next()?;
            Some((cluster, run.start..run.end.min(run.start + most)))
        };
        let mut found = (self.vacancies.cursor.and_then(|(it, from)| first_run(self, it, from)))
            .or_else(|| first_run(self, *self.vacancies.half.first()?, 0));
        if found.is_none()
            && let Some(cluster) = self.take_for_data()
        {
            self.begin(Part { cluster, mask: Mask::of(0..most) }, true);
            self.vacancies.cursor = Some((cluster, most));
            return Some((cluster, 0..most));
        }
        found = found.or_else(|| first_run(self, *self.vacancies.some.first()?, 0));
        let (cluster, run) = found?;
        self.share_part(Part { cluster, mask: Mask::of(run.clone()) });
        self.vacancies.cursor = Some((cluster, run.end));
        Some((cluster, run))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_planes_count_as_plain_numbers_do() {
        let mut partial = Partial { planes: Vec::new(), unzeroed: Mask::EMPTY, is_packed: false };
        let (mut counts, mut rng) = ([0_u32; 256], fastrand::Rng::with_seed(1));
        for _ in 0..3000 {
            let (start, adds) = (rng.u32(..256), rng.bool());
            let run = start..rng.u32(start..=256);
            if adds {
                partial.add(Mask::of(run.clone()))
            } else {
                partial.subtract(Mask::of(run.clone()))
            }
            for count in run.map(|it| it as usize) {
                counts[count] = counts[count].saturating_add_signed(if adds { 1 } else { -1 });
            }
            let having =
                |is_so: fn(u32) -> bool| (0..256).filter(move |&it| is_so(counts[it as usize]));
            assert!(partial.used().runs().flatten().eq(having(|count| count > 0)));
            assert!(partial.used_once().runs().flatten().eq(having(|count| count == 1)));
        }
    }
}
