//! How bytes, subclusters, clusters and pages lie in a pool.

use std::ops::Range;

use bdev::{BlockSize, Info};

use super::{Mask, PAGE, Part};
use crate::Error;

/// The bytes before the first cluster that can be allocated.
pub(super) const HEADER: u64 = 128 << 10;
const SHIFTS: Range<u32> = 14..27;
/// The most runs that are joined into one answer about a range, which bounds the time that it takes.
const MAX_RUNS: usize = 1024;

/// A pool's block and cluster size, which never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub(crate) block: BlockSize,
    shift: u32,
    /// The base-2 logarithm of the number of subclusters in a cluster.
    sub_bits: u32,
}

impl Geometry {
    /// A pool leaves the rest of a larger base unused.
    pub(crate) const MAX_POOL_CLUSTERS: u32 = (1 << 31) - 1;
    pub(crate) const MAX_VOLUME_CLUSTERS: u32 = 1 << 30;

    pub(crate) fn new(block: BlockSize, cluster: u64) -> Result<Self, Error> {
        let shift = cluster.trailing_zeros();
        let is_valid = cluster.is_power_of_two() && SHIFTS.contains(&shift);
        let sub_bits = shift.saturating_sub(PAGE.ilog2()).min(Mask::BITS.ilog2());
        is_valid.then_some(Self { block, shift, sub_bits }).ok_or(Error::ClusterSize(cluster))
    }

    #[inline]
    pub(crate) fn cluster_size(self) -> u32 {
        1 << self.shift
    }

    /// The size of this many clusters, which is also the offset of the cluster with this number.
    #[inline]
    pub(crate) fn bytes(self, clusters: impl Into<u64>) -> u64 {
        clusters.into() << self.shift
    }

    /// The bytes of a run of clusters.
    pub(crate) fn span(self, run: &Range<u32>) -> Range<u64> {
        self.bytes(run.start)..self.bytes(run.end)
    }

    /// The cluster that holds a byte of a pool or volume, and the byte's offset in it.
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "sizes are limited to 2^31 clusters")]
    pub(crate) fn locate(self, offset: u64) -> (u32, u32) {
        ((offset >> self.shift) as u32, offset as u32 & (self.cluster_size() - 1))
    }

    /// The clusters of a volume, the last of which may be used in part.
    pub(crate) fn clusters_for(self, size: u64) -> u32 {
        self.locate(size + u64::from(self.cluster_size() - 1)).0
    }

    /// The clusters of a pool that fills `base`.
    pub(crate) fn clusters_in(self, base: Info) -> u32 {
        self.locate(base.size().min(self.bytes(Self::MAX_POOL_CLUSTERS))).0
    }

    pub(crate) fn first_cluster(self) -> u32 {
        self.clusters_for(HEADER)
    }

    /// The bytes between the header and the first cluster.
    pub(crate) fn after_header(self) -> Range<u64> {
        HEADER..self.bytes(self.first_cluster())
    }

    /// The size and block size that a volume of `size` bytes shows its users.
    pub(crate) fn volume_info(self, size: u64) -> Result<Info, Error> {
        let most = self.bytes(Self::MAX_VOLUME_CLUSTERS);
        let info = Info::new(size, self.block).ok().filter(|_| size <= most);
        info.ok_or(Error::BadSize { size, block: self.block.bytes(), most })
    }

    /// The offsets of the pages of a metadata cluster. Its second half holds their mirrors.
    pub(crate) fn pages_of(self, cluster: u32) -> impl Iterator<Item = u64> {
        (self.bytes(cluster)..self.mirror(self.bytes(cluster))).step_by(PAGE)
    }

    pub(crate) fn pages_per_cluster(self) -> u64 {
        self.mirror(0) / PAGE as u64
    }

    pub(crate) fn mirror(self, page: u64) -> u64 {
        page + u64::from(self.cluster_size() / 2)
    }

    /// Whether a page can lie at `offset` in a pool of so many clusters.
    pub(crate) fn is_page(self, offset: u64, clusters: u32) -> bool {
        (self.bytes(self.first_cluster())..self.bytes(clusters)).contains(&offset)
            && offset.is_multiple_of(PAGE as u64)
            && self.locate(offset).1 < self.cluster_size() / 2
    }
}

/// Subclusters are numbered within their cluster as `u32`, and within a volume or pool as `u64`.
#[expect(clippy::cast_possible_truncation, reason = "sizes are limited to 2^31 clusters")]
impl Geometry {
    /// How many subclusters a cluster has.
    #[inline]
    pub(crate) fn subclusters(self) -> u32 {
        1 << self.sub_bits
    }

    #[inline]
    pub(crate) fn subcluster_size(self) -> u32 {
        1 << (self.shift - self.sub_bits)
    }

    /// All subclusters of a cluster.
    #[inline]
    pub(crate) fn all(self) -> Mask {
        Mask::of(0..self.subclusters())
    }

    /// The size of this many subclusters, which is also the offset of the one with this number.
    #[inline]
    pub(crate) fn offset_of(self, subclusters: u64) -> u64 {
        subclusters << (self.shift - self.sub_bits)
    }

    #[inline]
    pub(crate) fn join(self, cluster: u32, sub: u32) -> u64 {
        (u64::from(cluster) << self.sub_bits) + u64::from(sub)
    }

    #[inline]
    pub(crate) fn split(self, subcluster: u64) -> (u32, u32) {
        ((subcluster >> self.sub_bits) as u32, subcluster as u32 & (self.subclusters() - 1))
    }

    #[inline]
    pub(crate) fn range_of(self, cluster: u32, subs: Range<u32>) -> Range<u64> {
        self.join(cluster, subs.start)..self.join(cluster, subs.end)
    }

    /// The cluster in which a range of subclusters begins, and its subclusters there.
    pub(crate) fn first_part(self, range: Range<u64>) -> (u32, Range<u32>) {
        let (cluster, start) = self.split(range.start);
        let len = (range.end - range.start).min((self.subclusters() - start).into());
        (cluster, start..start + len as u32)
    }

    /// So many subclusters from `place` on, which lie in one cluster.
    pub(crate) fn part_at(self, place: u64, len: u32) -> Part {
        let (cluster, start) = self.split(place);
        Part { cluster, mask: Mask::of(start..start + len) }
    }

    /// A range of subclusters that was read from storage, if it lies in one cluster.
    pub(crate) fn part_of(self, range: &Range<u64>) -> Option<Part> {
        let (cluster, subs) = self.first_part(range.clone());
        (self.range_of(cluster, subs.clone()) == *range)
            .then(|| Part { cluster, mask: Mask::of(subs) })
    }

    /// The bytes of the base that a part has.
    pub(crate) fn spans(self, part: Part) -> impl Iterator<Item = Range<u64>> {
        let runs = part.mask.runs().map(move |subs| self.range_of(part.cluster, subs));
        runs.map(move |run| self.offset_of(run.start)..self.offset_of(run.end))
    }

    /// The subclusters of which these bytes of a cluster have any.
    #[inline]
    pub(crate) fn touched(self, bytes: &Range<u32>) -> Range<u32> {
        let shift = self.shift - self.sub_bits;
        bytes.start >> shift..(bytes.end + self.subcluster_size() - 1) >> shift
    }

    /// The subclusters of which these bytes of a cluster have all.
    #[inline]
    pub(crate) fn covered(self, bytes: &Range<u32>) -> Range<u32> {
        let shift = self.shift - self.sub_bits;
        (bytes.start + self.subcluster_size() - 1) >> shift..bytes.end >> shift
    }

    /// The answer for the start of `bytes`, and how many of them at least have the same. `run` gives
    /// the answer for a subcluster, and how many from there on have that.
    pub(crate) fn join_runs(
        self,
        bytes: Range<u64>,
        mut run: impl FnMut(u64) -> (bool, u64),
    ) -> (bool, u64) {
        let size = u64::from(self.subcluster_size());
        let (mut at, end, mut first) = (bytes.start / size, bytes.end.div_ceil(size), None);
        for _ in 0..MAX_RUNS {
            let (answer, len) = run(at);
            if *first.get_or_insert(answer) != answer {
                break;
            }
            at = at.saturating_add(len).min(end);
            if at == end {
                break;
            }
        }
        (first == Some(true), self.offset_of(at).min(bytes.end) - bytes.start)
    }
}
