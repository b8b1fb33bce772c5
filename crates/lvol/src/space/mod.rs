//! Which clusters are in use, how often, and how many of the rest are reserved.
//!
//! Nothing here is stored but the bitmap: the counts are those of the maps, taken at opening.

mod backed;
mod partial;
mod runs;

use std::collections::BTreeSet;
use std::mem;
use std::ops::Range;

pub(crate) use runs::Runs;

use crate::format::{BITMAP_PAGE, FANOUT, Geometry, Mask, PAGE, Page, Part};
use partial::{Partial, Vacancies};

const CHUNK: u32 = 1024;
const CHUNK_BITS: usize = CHUNK as usize / 8;
/// The bit of a cluster's count which says that pieces refer to it.
const HAS_PIECES: u32 = 1 << 31;
/// The bytes of the pool for each page that data leaves free, so that every cluster of the default
/// size can be given a piece when the pool is full.
const BYTES_PER_SLACK_PAGE: u64 = 32 << 20;
/// Data takes a free cluster only while those are more than this fraction of the vacant subclusters.
/// To fill the vacant ones takes pages, and those need free clusters.
const VACANT_PER_FREE: u64 = 8;

struct Chunk {
    /// How many leaves refer to each cluster as a whole, with `HAS_PIECES`.
    counts: [u32; CHUNK as usize],
    /// Which counts are not 0.
    bits: [u8; CHUNK_BITS],
    /// An entry for each cluster, or none before a piece refers to any.
    partials: Vec<Option<Box<Partial>>>,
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
    /// The clusters that hold pages, and those of the log.
    metadata: BTreeSet<u32>,
    log_clusters: usize,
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
    vacancies: Vacancies,
    is_sealed: bool,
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
            log_clusters: 0,
            free: Runs::default(),
            backed: Runs::default(),
            lent: 0,
            unzeroed: Runs::default(),
            counted_to: 0,
            vacancies: Vacancies::default(),
            is_sealed: false,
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
        (self.chunks, self.is_sealed) = (chunks, true);
        self.unzeroed.insert(0..self.counted_to.max(high_water.min(self.total)));
    }

    pub(crate) fn is_sealed(&self) -> bool {
        self.is_sealed
    }

    /// No cluster from this one on holds data, in use or not.
    pub(crate) fn high_water(&self) -> u32 {
        self.counted_to.max(self.unzeroed.end())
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

    /// The bytes that hold data, or did and are not free yet.
    pub(crate) fn data_bytes(&self) -> u64 {
        let usable = self.total - self.geometry.first_cluster();
        let clusters = u64::from(usable - self.free_count()) - self.metadata.len() as u64;
        self.geometry.bytes(clusters) - self.vacant_bytes()
    }

    /// The bytes that are referred to. This looks at every count, and also works before sealing.
    pub(crate) fn referenced_bytes(&self) -> u64 {
        let counts = self.chunks.iter().flatten().flat_map(|chunk| &chunk.counts);
        self.geometry.bytes(counts.filter(|&&count| count > 0).count() as u64) - self.vacant_bytes()
    }

    pub(crate) fn vacant_bytes(&self) -> u64 {
        self.geometry.offset_of(self.vacancies.count)
    }

    /// The clusters that are neither in use nor set aside.
    fn unreserved(&self) -> u64 {
        u64::from(self.free_count()).saturating_sub(self.set_aside(self.reserved))
    }

    /// The clusters that thin volumes can take.
    pub(crate) fn available(&self) -> u64 {
        let slack = 2 + self.geometry.bytes(self.total) / BYTES_PER_SLACK_PAGE;
        self.unreserved().saturating_sub((2 * slack).div_ceil(self.geometry.pages_per_cluster()))
    }

    /// The bytes that thin volumes can take. Vacant subclusters are of no use without room for pieces.
    pub(crate) fn available_bytes(&self) -> u64 {
        let vacant = if self.unreserved() > 0 { self.vacant_bytes() } else { 0 };
        self.geometry.bytes(self.available()) + vacant
    }

    pub(crate) fn promised(&self) -> u64 {
        self.reserved.clusters
    }

    fn set_aside(&self, reserved: Reservation) -> u64 {
        let bitmap = self.total.div_ceil(BITMAP_PAGE);
        // The bitmap's pages, the nodes over them, its root and the directory's.
        let pages = reserved.pages + u64::from(bitmap + bitmap.div_ceil(FANOUT) + 2);
        let needed = (2 * pages).div_ceil(self.geometry.pages_per_cluster());
        needed.saturating_sub(self.metadata.len().saturating_sub(self.log_clusters) as u64)
            + reserved.clusters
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

    /// Takes a free cluster for a thin volume, which the caller is to count at once.
    fn take_for_data(&mut self) -> Option<u32> {
        let has_room =
            self.geometry.bytes(self.available()) > self.vacant_bytes() / VACANT_PER_FREE;
        has_room.then(|| self.take_lowest(false)).flatten()
    }

    /// Allocates all subclusters of a cluster out of a thick volume's reservation.
    pub(crate) fn allocate_promised(&mut self, reservation: &mut Reservation) -> Option<Part> {
        let new = Reservation { clusters: reservation.clusters.checked_sub(1)?, ..*reservation };
        // Other volumes' reservations do not count here: clusters that meet them may be about to be
        // freed.
        let for_pages = self.set_aside(Reservation { clusters: 0, ..self.reserved });
        let prefers_backed = u64::from(self.backed.count()) > for_pages;
        let has_room = u64::from(self.free_count()) > for_pages;
        let cluster = has_room.then(|| self.take_lowest(prefers_backed)).flatten()?;
        self.update_reservation(reservation, new);
        let part = Part { cluster, mask: self.geometry.all() };
        self.begin(part, false);
        Some(part)
    }

    /// Allocates up to `most` clusters in a row for the log, if that leaves plenty.
    pub(crate) fn allocate_log(&mut self, most: u32) -> Option<Range<u32>> {
        let has_room = self.available() >= 4 * u64::from(most);
        let run = has_room.then(|| self.free.take_lowest(most)).flatten()?;
        self.declare_log(run.clone());
        Some(run)
    }

    pub(crate) fn declare_log(&mut self, run: Range<u32>) {
        self.log_clusters = run.len();
        run.for_each(|cluster| self.declare_metadata(cluster));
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

    /// How many leaves refer to the whole cluster. It is above any such number if pieces refer to it.
    #[inline]
    pub(crate) fn count(&self, cluster: u32) -> u32 {
        let chunk = self.chunks.get((cluster / CHUNK) as usize).and_then(Option::as_ref);
        chunk.map_or(0, |chunk| chunk.counts[(cluster % CHUNK) as usize])
    }

    /// Counts one more reference to the whole cluster.
    #[inline]
    pub(crate) fn share(&mut self, cluster: u32) {
        match self.count(cluster) {
            count @ ..HAS_PIECES => self.set_count(cluster, count + 1),
            count => self.edit(cluster, |this| this.set_count(cluster, count + 1)),
        }
    }

    /// Counts one reference to the whole cluster less, except for the subclusters whose last it is.
    /// Returns those. The caller is to [`free`](Self::free) the cluster if they are all, and
    /// otherwise to [`free_part`](Self::free_part).
    pub(crate) fn release(&mut self, cluster: u32) -> Mask {
        match self.count(cluster) {
            0 | HAS_PIECES => {}
            1 => return self.geometry.all(),
            count @ ..HAS_PIECES => self.set_count(cluster, count - 1),
            count => {
                self.edit(cluster, |this| this.set_count(cluster, count - 1));
                let last = self.vacant(cluster);
                self.share_part(Part { cluster, mask: last });
                return last;
            }
        }
        Mask::EMPTY
    }

    #[inline]
    fn chunk_mut(&mut self, cluster: u32) -> &mut Chunk {
        let index = (cluster / CHUNK) as usize;
        if self.chunks.len() <= index {
            self.chunks.resize_with(index + 1, || None);
        }
        let new = || Box::new(Chunk { counts: [0; _], bits: [0; _], partials: Vec::new() });
        self.chunks[index].get_or_insert_with(new)
    }

    #[inline]
    fn set_count(&mut self, cluster: u32, count: u32) {
        let (chunk, within) = (self.chunk_mut(cluster), (cluster % CHUNK) as usize);
        if (mem::replace(&mut chunk.counts[within], count) == 0) != (count == 0) {
            chunk.bits[within / 8] ^= 1 << (within % 8);
            self.counted_to = self.counted_to.max(cluster + 1);
            self.mark_stale(cluster / BITMAP_PAGE);
        }
    }

    /// Frees clusters that have at most one reference, and that no request can reach.
    pub(crate) fn free(&mut self, run: Range<u32>) {
        run.clone().for_each(|cluster| self.set_count(cluster, 0));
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
