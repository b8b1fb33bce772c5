//! The top-level tables of a topology.

use std::cmp::Ordering;
use std::fmt::{self, Debug};
use std::hash::{Hash, Hasher};

use crate::{Id, Name};

/// What the resources of one top-level table have in common.
pub struct SectionInfo {
    /// The table's key, such as `bdev`.
    pub key: &'static str,
    /// One line of help.
    pub about: &'static str,
    /// The table's place in reports and files. Each section has its own.
    pub rank: u8,
    /// Whether its resources are devices, which move a guest's data and have nothing on top of
    /// them. Devices stop first and start last. Any other resource is a *base*.
    pub is_device: bool,
    /// Whether its resources hold guests' data.
    pub stores_data: bool,
}

/// A top-level table of the topology. Each has its own names.
#[derive(Clone, Copy)]
pub struct Section(&'static SectionInfo);

impl Section {
    /// The section that `info` describes.
    pub const fn new(info: &'static SectionInfo) -> Self {
        Self(info)
    }

    /// See [`SectionInfo::key`].
    pub fn key(self) -> &'static str {
        self.0.key
    }

    /// See [`SectionInfo::about`].
    pub fn about(self) -> &'static str {
        self.0.about
    }

    /// See [`SectionInfo::is_device`].
    pub fn is_device(self) -> bool {
        self.0.is_device
    }

    /// See [`SectionInfo::stores_data`].
    pub fn stores_data(self) -> bool {
        self.0.stores_data
    }

    /// The id of the resource with this name in this section.
    pub fn id(self, name: &Name) -> Id {
        Id { section: self, name: name.clone() }
    }

    /// An id that sorts before all resources of this section, and names none.
    pub fn lower_bound(self) -> Id {
        Id { section: self, name: Name::lower_bound() }
    }
}

impl Debug for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.key())
    }
}

impl Ord for Section {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.rank.cmp(&other.0.rank)
    }
}

impl PartialOrd for Section {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Section {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.0.rank == other.0.rank
    }
}

impl Eq for Section {}

impl Hash for Section {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.rank.hash(state);
    }
}
