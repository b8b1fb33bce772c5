//! Which mapping lies at which guest address.

use std::fmt;
use std::sync::Arc;

use crate::{Lease, Mapping, View};

/// A physical address, as the guest sees it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GuestAddr(pub u64);

impl fmt::Display for GuestAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// Why a region cannot join or leave a map.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum MapError {
    /// The region shares addresses with another.
    #[error("the region at guest address {0} overlaps another")]
    Overlap(GuestAddr),
    /// The region ends beyond the last address.
    #[error("the region at guest address {0} runs past the end of the address space")]
    Wraps(GuestAddr),
    /// The region's mapping cannot be written.
    #[error("the region at guest address {0} is read-only")]
    ReadOnly(GuestAddr),
    /// No region starts there with that size.
    #[error("no region of that size starts at guest address {0}")]
    NotFound(GuestAddr),
}

/// A mapping and its place in the guest.
#[derive(Clone, Debug)]
pub struct Region {
    pub(crate) start: GuestAddr,
    pub(crate) mapping: Arc<Mapping>,
}

impl Region {
    /// Places `mapping` at `start`.
    pub fn new(start: GuestAddr, mapping: Mapping) -> Self {
        Self { start, mapping: Arc::new(mapping) }
    }

    fn end(&self) -> Option<u64> {
        self.start.0.checked_add(self.mapping.size() as u64)
    }
}

/// A guest's memory at one moment. Clones are cheap and share the mappings.
#[derive(Clone, Debug, Default)]
pub struct MemoryMap {
    /// The regions are writable, sorted by address and disjoint.
    pub(crate) regions: Arc<[Region]>,
}

impl MemoryMap {
    /// A map with no memory.
    pub fn new() -> Self {
        Self::default()
    }

    /// This map with one more region.
    pub fn with(&self, region: Region) -> Result<Self, MapError> {
        let start = region.start;
        let end = region.end().ok_or(MapError::Wraps(start))?;
        if !region.mapping.is_writable() {
            return Err(MapError::ReadOnly(start));
        }
        if self.regions.iter().any(|other| other.start.0 < end && other.end() > Some(start.0)) {
            return Err(MapError::Overlap(start));
        }
        let mut regions = self.regions.to_vec();
        regions.insert(regions.partition_point(|other| other.start < start), region);
        Ok(Self { regions: regions.into() })
    }

    /// This map without the region of `size` bytes at `start`.
    pub fn without(&self, start: GuestAddr, size: u64) -> Result<Self, MapError> {
        let matches = |r: &Region| r.start == start && r.mapping.size() as u64 == size;
        let index = self.regions.iter().position(matches).ok_or(MapError::NotFound(start))?;
        let mut regions = self.regions.to_vec();
        regions.remove(index);
        Ok(Self { regions: regions.into() })
    }

    /// The NUMA node of the page at `addr`, if Linux says.
    #[doc(hidden)]
    pub fn node_of(&self, addr: GuestAddr) -> Option<u32> {
        let region = self.regions.iter().rfind(|region| region.start <= addr)?;
        region.mapping.node_of(usize::try_from(addr.0 - region.start.0).ok()?)
    }

    /// A handle for use on the calling thread.
    pub fn lease(&self) -> Lease {
        Lease::new(self.clone())
    }

    /// A handle that can move between threads.
    #[doc(hidden)]
    pub fn view(&self) -> View {
        View::new(self.clone())
    }
}
