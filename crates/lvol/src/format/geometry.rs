//! How bytes, clusters and pages lie in a pool.

use std::ops::Range;

use bdev::{BlockSize, Info};

use super::PAGE;
use crate::Error;

/// The bytes before the first cluster that can be allocated.
const HEADER: u64 = 128 << 10;
const SHIFTS: Range<u32> = 14..27;

/// A pool's block and cluster size, which never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub(crate) block: BlockSize,
    shift: u32,
}

impl Geometry {
    /// A pool leaves the rest of a larger base unused.
    pub(crate) const MAX_POOL_CLUSTERS: u32 = (1 << 31) - 1;
    pub(crate) const MAX_VOLUME_CLUSTERS: u32 = 1 << 30;

    pub(crate) fn new(block: BlockSize, cluster: u64) -> Result<Self, Error> {
        let shift = cluster.trailing_zeros();
        let is_valid = cluster.is_power_of_two() && SHIFTS.contains(&shift);
        is_valid.then_some(Self { block, shift }).ok_or(Error::ClusterSize(cluster))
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

    /// The size, block size and granule that a volume of `size` bytes shows its users.
    pub(crate) fn volume_info(self, size: u64) -> Result<Info, Error> {
        let most = self.bytes(Self::MAX_VOLUME_CLUSTERS);
        let info = Info::new(size, self.block).ok().filter(|_| size <= most);
        let info = info.ok_or(Error::BadSize { size, block: self.block.bytes(), most })?;
        Ok(info.with_granule(self.cluster_size()))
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
