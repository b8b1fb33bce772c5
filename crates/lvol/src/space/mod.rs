//! Which clusters are in use, how often, and how many of the rest are reserved.
//!
//! Nothing here is stored but the bitmap: the counts are those of the maps, taken at opening.

mod backed;
mod runs;

use std::collections::BTreeSet;
use std::mem;
use std::ops::Range;

pub(crate) use runs::Runs;

use crate::format::{BITMAP_PAGE, FANOUT, Geometry, PAGE, Page};

const CHUNK: u32 = 1024;
const CHUNK_BITS: usize = CHUNK as usize / 8;

struct Chunk {
    /// How many leaves refer to each cluster.
    counts: [u32; CHUNK as usize],
    /// Which counts are not 0.
    bits: [u8; CHUNK_BITS],
}

/// What the pool has reserved for a volume.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Reservation {
    /// The most pages that the volume's metadata can take if none is shared. Room is kept for twice
    /// as many, so a commit can rewrite them all, and deleting and discarding need no new space.
    pub(crate) pages: u64,
    /// The clusters that a thick volume may yet ask for.
    pub(crate) clusters: u64,
}

pub(crate) struct Space {
    geometry: Geometry,
    total: u32,
    chunks: Vec<Option<Box<Chunk>>>,
    metadata: BTreeSet<u32>,
    /// The free clusters that are not backed. The lowest is used first, to keep `chunks` few.
    free: Runs,
    /// The free clusters that are allocated in the base.
    backed: Runs,
    /// How many free clusters are in neither set, while the base allocates or discards them.
    lent: u32,
    /// Among the free clusters, those that may still hold what they held before.
    unzeroed: Runs,
    /// No cluster from this one on has been counted since the pool was opened.
    counted_to: u32,
    reserved: Reservation,
    /// The pages of the bitmap that have changed since they were taken.
    stale: BTreeSet<u32>,
    /// Whether a write was refused a cluster since this was last cleared.
    pub(crate) is_wanted: bool,
    /// Whether the base may have holes under backed clusters or under metadata.
    pub(crate) needs_audit: bool,
}

impl Space {
    /// A pool in which nothing is free until [`seal`](Self::seal).
    pub(crate) fn new(geometry: Geometry, total: u32) -> Self {
        Self {
            geometry,
            total,
            chunks: Vec::new(),
            metadata: BTreeSet::new(),
            free: Runs::default(),
            backed: Runs::default(),
            lent: 0,
            unzeroed: Runs::default(),
            counted_to: 0,
            reserved: Reservation::default(),
            stale: BTreeSet::new(),
            is_wanted: false,
            needs_audit: true,
        }
    }

    /// Ends loading: what has not been declared is free, and is unzeroed below `high_water`.
    pub(crate) fn seal(&mut self, high_water: u32) {
        let chunks = mem::take(&mut self.chunks);
        let mut metadata = self.metadata.clone().into_iter().peekable();
        let mut start = self.geometry.first_cluster();
        let data = (0..).zip(&chunks).filter_map(|(index, chunk)| Some((index, chunk.as_ref()?)));
        let data = data.flat_map(|(index, chunk)| {
            (index * CHUNK..).zip(&chunk.counts).filter(|(_, count)| **count > 0).map(|(at, _)| at)
        });
        for used in data.chain([self.total]) {
            while let Some(page_cluster) = metadata.next_if(|&cluster| cluster < used) {
                self.free.insert(mem::replace(&mut start, page_cluster + 1)..page_cluster);
            }
            self.free.insert(mem::replace(&mut start, used + 1)..used);
        }
        self.chunks = chunks;
        self.unzeroed.insert(0..self.counted_to.max(high_water.min(self.total)));
    }

    /// No cluster from this one on holds data, in use or not.
    pub(crate) fn high_water(&self) -> u32 {
        self.counted_to.max(self.unzeroed.end())
    }

    /// Whether a cluster that was just allocated may still hold what it held before.
    pub(crate) fn is_unzeroed(&self, cluster: u32) -> bool {
        self.unzeroed.contains(cluster)
    }

    /// Notes that free clusters read as zeros.
    pub(crate) fn note_zeroed(&mut self, run: Range<u32>) {
        self.unzeroed.remove(run);
    }

    fn free_count(&self) -> u32 {
        self.free.count() + self.backed.count() + self.lent
    }

    pub(crate) fn total(&self) -> u32 {
        self.total
    }

    /// Grows a pool that is not sealed yet.
    pub(crate) fn widen(&mut self, total: u32) {
        self.total = self.total.max(total);
    }

    pub(crate) fn grow(&mut self, total: u32) {
        self.free.insert(self.total..total);
        self.widen(total);
    }

    /// The clusters that hold data, or did and are not free yet.
    pub(crate) fn data(&self) -> u64 {
        let usable = self.total - self.geometry.first_cluster();
        u64::from(usable - self.free_count()) - self.metadata.len() as u64
    }

    /// The clusters that are neither in use nor set aside.
    pub(crate) fn available(&self) -> u64 {
        u64::from(self.free_count()).saturating_sub(self.set_aside(self.reserved))
    }

    pub(crate) fn promised(&self) -> u64 {
        self.reserved.clusters
    }

    fn set_aside(&self, reserved: Reservation) -> u64 {
        let bitmap = self.total.div_ceil(BITMAP_PAGE);
        // The bitmap's pages, the nodes over them, its root and the directory's.
        let pages = reserved.pages + u64::from(bitmap + bitmap.div_ceil(FANOUT) + 2);
        let needed = (2 * pages).div_ceil(self.geometry.pages_per_cluster());
        needed.saturating_sub(self.metadata.len() as u64) + reserved.clusters
    }

    fn replacing(&self, old: Reservation, new: Reservation) -> Reservation {
        Reservation {
            pages: self.reserved.pages - old.pages + new.pages,
            clusters: self.reserved.clusters - old.clusters + new.clusters,
        }
    }

    /// The clusters that are lacking to replace one reservation with another.
    pub(crate) fn shortfall(&self, old: Reservation, new: Reservation) -> u64 {
        let after = self.set_aside(self.replacing(old, new));
        let is_more = after > self.set_aside(self.reserved);
        if is_more { after.saturating_sub(self.free_count().into()) } else { 0 }
    }

    /// Replaces a reservation, whether or not there is room.
    pub(crate) fn update_reservation(&mut self, reservation: &mut Reservation, new: Reservation) {
        self.reserved = self.replacing(mem::replace(reservation, new), new);
    }

    /// Allocates a cluster for data, out of `reservation` if that has any. The reservation gains
    /// `pages`.
    pub(crate) fn allocate(&mut self, reservation: &mut Reservation, pages: u64) -> Option<u32> {
        let new = Reservation {
            pages: reservation.pages + pages,
            clusters: reservation.clusters.saturating_sub(1),
        };
        let mut after = self.replacing(*reservation, new);
        if reservation.clusters > 0 {
            // Other volumes' reservations do not count here: clusters that meet them may be about
            // to be freed.
            after.clusters = 0;
        }
        let has_room = u64::from(self.free_count()) > self.set_aside(after);
        let prefers_backed = reservation.clusters > 0
            && u64::from(self.backed.count()) > self.backing_for_metadata();
        let cluster = has_room.then(|| self.take_lowest(prefers_backed)).flatten();
        self.is_wanted |= cluster.is_none();
        let cluster = cluster?;
        self.update_reservation(reservation, new);
        self.share(cluster);
        Some(cluster)
    }

    pub(crate) fn allocate_metadata(&mut self) -> Option<u32> {
        self.needs_audit |= self.backed.count() == 0;
        self.take_lowest(true).inspect(|&cluster| self.declare_metadata(cluster))
    }

    pub(crate) fn declare_metadata(&mut self, cluster: u32) {
        self.metadata.insert(cluster);
        self.mark_stale(cluster / BITMAP_PAGE);
    }

    /// Whether one more cluster of metadata would break no promise to a thick volume.
    pub(crate) fn can_add_metadata(&self) -> bool {
        u64::from(self.free_count()) > self.reserved.clusters
    }

    pub(crate) fn can_hold_data(&self, cluster: u32) -> bool {
        (self.geometry.first_cluster()..self.total).contains(&cluster)
            && !self.metadata.contains(&cluster)
    }

    #[inline]
    pub(crate) fn count(&self, cluster: u32) -> u32 {
        let chunk = self.chunks.get((cluster / CHUNK) as usize).and_then(Option::as_ref);
        chunk.map_or(0, |chunk| chunk.counts[(cluster % CHUNK) as usize])
    }

    /// Counts one more reference.
    #[inline]
    pub(crate) fn share(&mut self, cluster: u32) {
        self.set_count(cluster, self.count(cluster) + 1);
    }

    /// Counts one reference less. If that was the last, the caller is to [`free`](Self::free) the
    /// cluster.
    pub(crate) fn unshare(&mut self, cluster: u32) -> bool {
        let count = self.count(cluster);
        self.set_count(cluster, count.saturating_sub(1));
        count == 1
    }

    #[inline]
    fn set_count(&mut self, cluster: u32, count: u32) {
        let (index, within) = ((cluster / CHUNK) as usize, (cluster % CHUNK) as usize);
        if self.chunks.len() <= index {
            self.chunks.resize_with(index + 1, || None);
        }
        let chunk = self.chunks[index]
            .get_or_insert_with(|| Box::new(Chunk { counts: [0; _], bits: [0; _] }));
        if (mem::replace(&mut chunk.counts[within], count) == 0) != (count == 0) {
            chunk.bits[within / 8] ^= 1 << (within % 8);
            self.counted_to = self.counted_to.max(cluster + 1);
            self.mark_stale(cluster / BITMAP_PAGE);
        }
    }

    /// Makes clusters free that nothing refers to, and that no request can reach.
    pub(crate) fn free(&mut self, run: Range<u32>) {
        self.unzeroed.insert(run.clone());
        self.free.insert(run);
    }

    pub(crate) fn free_metadata(&mut self, cluster: u32) {
        self.metadata.remove(&cluster);
        self.mark_stale(cluster / BITMAP_PAGE);
        self.unzeroed.insert(cluster..cluster + 1);
        self.backed.insert(cluster..cluster + 1);
    }

    fn take_lowest(&mut self, prefers_backed: bool) -> Option<u32> {
        let mut sets = [&mut self.free, &mut self.backed];
        sets.rotate_left(prefers_backed.into());
        sets.into_iter().find_map(|set| set.take_lowest(1)).map(|run| run.start)
    }

    #[inline]
    pub(crate) fn mark_stale(&mut self, bitmap_page: u32) {
        if self.stale.last() != Some(&bitmap_page) {
            self.stale.insert(bitmap_page);
        }
    }

    pub(crate) fn take_stale(&mut self) -> BTreeSet<u32> {
        mem::take(&mut self.stale)
    }

    pub(crate) fn bitmap_page(&self, index: u32) -> Page {
        let mut page = [0; PAGE];
        let chunks = self.chunks.iter().skip((index * (BITMAP_PAGE / CHUNK)) as usize);
        for (bits, chunk) in page.chunks_mut(CHUNK_BITS).zip(chunks) {
            chunk.iter().for_each(|chunk| bits.copy_from_slice(&chunk.bits));
        }
        for cluster in self.metadata.range(index * BITMAP_PAGE..(index + 1) * BITMAP_PAGE) {
            page[(cluster % BITMAP_PAGE / 8) as usize] |= 1 << (cluster % 8);
        }
        page
    }
}
