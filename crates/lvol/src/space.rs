//! Which clusters are in use, how often, and how many of the rest are spoken for.
//!
//! Nothing here is stored but the bitmap: the counts are those of the maps, taken at opening.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use crate::format::{BITMAP_PAGE, FANOUT, Geometry, PAGE, Page};

const CHUNK: u32 = 1024;
const CHUNK_BITS: usize = CHUNK as usize / 8;

struct Chunk {
    /// How many leaves refer to each cluster.
    counts: [u32; CHUNK as usize],
    /// Which counts are not 0.
    bits: [u8; CHUNK_BITS],
}

/// What a volume has set aside.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Booking {
    /// The most pages that its metadata can take, were none shared. Room is kept for twice as
    /// many, so a commit can rewrite them all, and deleting and discarding need no new space.
    pub(crate) pages: u64,
    /// The clusters that a thick volume may yet ask for.
    pub(crate) clusters: u64,
}

pub(crate) struct Space {
    geometry: Geometry,
    total: u32,
    chunks: Vec<Option<Box<Chunk>>>,
    metadata: BTreeSet<u32>,
    /// Runs of free clusters, as end and start. The lowest is used first, to keep `chunks` few.
    free: BTreeMap<u32, u32>,
    free_count: u32,
    booked: Booking,
    /// The pages of the bitmap that have changed since they were taken.
    stale: BTreeSet<u32>,
    /// Whether a write was refused a cluster since this was last cleared.
    pub(crate) is_wanted: bool,
}

impl Space {
    /// A pool in which nothing is free until [`seal`](Self::seal).
    pub(crate) fn new(geometry: Geometry, total: u32) -> Self {
        Self {
            geometry,
            total,
            chunks: Vec::new(),
            metadata: BTreeSet::new(),
            free: BTreeMap::new(),
            free_count: 0,
            booked: Booking::default(),
            stale: BTreeSet::new(),
            is_wanted: false,
        }
    }

    /// Ends loading: what has not been declared is free.
    pub(crate) fn seal(&mut self) {
        let chunks = mem::take(&mut self.chunks);
        let mut metadata = self.metadata.clone().into_iter().peekable();
        let mut start = self.geometry.first_cluster();
        let data = (0..).zip(&chunks).filter_map(|(index, chunk)| Some((index, chunk.as_ref()?)));
        let data = data.flat_map(|(index, chunk)| {
            (index * CHUNK..).zip(&chunk.counts).filter(|(_, count)| **count > 0).map(|(at, _)| at)
        });
        for used in data.chain([self.total]) {
            while let Some(page_cluster) = metadata.next_if(|&cluster| cluster < used) {
                self.free_run(mem::replace(&mut start, page_cluster + 1), page_cluster);
            }
            self.free_run(mem::replace(&mut start, used + 1), used);
        }
        self.chunks = chunks;
    }

    pub(crate) fn total(&self) -> u32 {
        self.total
    }

    /// Grows a pool that is not sealed yet.
    pub(crate) fn widen(&mut self, total: u32) {
        self.total = self.total.max(total);
    }

    pub(crate) fn grow(&mut self, total: u32) {
        self.free_run(self.total, total);
        self.widen(total);
    }

    /// The clusters that hold data, or did and are not free yet.
    pub(crate) fn data(&self) -> u64 {
        let usable = self.total - self.geometry.first_cluster();
        u64::from(usable - self.free_count) - self.metadata.len() as u64
    }

    /// The clusters that are neither in use nor set aside.
    pub(crate) fn available(&self) -> u64 {
        u64::from(self.free_count).saturating_sub(self.set_aside(self.booked))
    }

    pub(crate) fn promised(&self) -> u64 {
        self.booked.clusters
    }

    fn set_aside(&self, booked: Booking) -> u64 {
        let bitmap = self.total.div_ceil(BITMAP_PAGE);
        // The bitmap's pages, the nodes over them, its root and the directory's.
        let pages = booked.pages + u64::from(bitmap + bitmap.div_ceil(FANOUT) + 2);
        let needed = (2 * pages).div_ceil(self.geometry.pages_per_cluster());
        needed.saturating_sub(self.metadata.len() as u64) + booked.clusters
    }

    fn replacing(&self, old: Booking, new: Booking) -> Booking {
        Booking {
            pages: self.booked.pages - old.pages + new.pages,
            clusters: self.booked.clusters - old.clusters + new.clusters,
        }
    }

    /// The clusters that are lacking to replace one booking with another.
    pub(crate) fn shortfall(&self, old: Booking, new: Booking) -> u64 {
        let after = self.set_aside(self.replacing(old, new));
        let is_more = after > self.set_aside(self.booked);
        if is_more { after.saturating_sub(self.free_count.into()) } else { 0 }
    }

    /// Replaces a booking, whether or not there is room.
    pub(crate) fn rebook(&mut self, booking: &mut Booking, new: Booking) {
        self.booked = self.replacing(mem::replace(booking, new), new);
    }

    /// A cluster for data, out of `booking` if that has any. The booking gains `pages`.
    pub(crate) fn allocate(&mut self, booking: &mut Booking, pages: u64) -> Option<u32> {
        let new =
            Booking { pages: booking.pages + pages, clusters: booking.clusters.saturating_sub(1) };
        let mut after = self.replacing(*booking, new);
        if booking.clusters > 0 {
            // Other promises are no obstacle: clusters that will meet them may be on their way.
            after.clusters = 0;
        }
        if u64::from(self.free_count) <= self.set_aside(after) {
            self.is_wanted = true;
            return None;
        }
        let cluster = self.take_lowest()?;
        self.rebook(booking, new);
        self.share(cluster);
        Some(cluster)
    }

    pub(crate) fn allocate_metadata(&mut self) -> Option<u32> {
        self.take_lowest().inspect(|&cluster| self.declare_metadata(cluster))
    }

    pub(crate) fn declare_metadata(&mut self, cluster: u32) {
        self.metadata.insert(cluster);
        self.mark_stale(cluster / BITMAP_PAGE);
    }

    /// Whether one more cluster of metadata would break no promise to a thick volume.
    pub(crate) fn can_add_metadata(&self) -> bool {
        u64::from(self.free_count) > self.booked.clusters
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

    /// Counts one less. If that was the last, the caller is to [`free`](Self::free) the cluster.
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
            self.mark_stale(cluster / BITMAP_PAGE);
        }
    }

    /// Makes clusters free that nothing refers to, and that no request can reach.
    pub(crate) fn free(&mut self, start: u32, end: u32) {
        if self.metadata.remove(&start) {
            self.mark_stale(start / BITMAP_PAGE);
        }
        self.free_run(start, end);
    }

    fn free_run(&mut self, start: u32, end: u32) {
        if start < end {
            self.free_count += end - start;
            let start = self.free.remove(&start).unwrap_or(start);
            match self.free.range_mut(end..).next() {
                Some((_, next)) if *next == end => *next = start,
                _ => _ = self.free.insert(end, start),
            }
        }
    }

    fn take_lowest(&mut self) -> Option<u32> {
        let mut run = self.free.first_entry()?;
        let cluster = *run.get();
        *run.get_mut() += 1;
        if run.get() == run.key() {
            run.remove();
        }
        self.free_count -= 1;
        Some(cluster)
    }

    #[inline]
    pub(crate) fn mark_stale(&mut self, bitmap_page: u32) {
        if self.stale.last() != Some(&bitmap_page) {
            self.stale.insert(bitmap_page);
        }
    }

    pub(crate) fn has_stale(&self) -> bool {
        !self.stale.is_empty()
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
