//! What is stored, as `docs/formats.md` specifies it.

mod entry;
mod geometry;
mod log;
mod mask;
mod piece;
mod record;
mod superblock;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub(crate) use entry::Entry;
pub(crate) use geometry::Geometry;
pub(crate) use log::{LOG_ENTRIES, LOG_SLOT, LogEntry, MAX_CHECKSUMMED, MAX_LOG};
pub(crate) use mask::Mask;
pub(crate) use piece::{PIECES, Part, Piece, PieceKey};
pub(crate) use record::{Kind, Record, is_valid_name};
pub(crate) use superblock::{Copies, LEASE, SCRATCH, SLOTS, Superblock};

/// The unit of metadata, in bytes.
pub(crate) const PAGE: usize = 4096;
pub(crate) type Page = [u8; PAGE];

/// The clusters that one leaf of a volume's map covers.
pub(crate) const LEAF: u32 = 1024;
/// The pointers in a node of a tree.
pub(crate) const FANOUT: u32 = 256;
/// The most pages of a tree.
pub(crate) const MAX_TREE_PAGES: u32 = FANOUT.pow(3);
/// The clusters that one page of the bitmap covers.
pub(crate) const BITMAP_PAGE: u32 = 32768;
/// The pages of the directory: one for each volume or snapshot.
pub(crate) const MAX_VOLUMES: u32 = 65536;

/// Where a page is, and what it must hold. All zeros stand for no page.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub(crate) struct Pointer {
    pub(crate) offset: U64,
    pub(crate) crc: U32,
    /// For a pointer to a volume's record, the volume's family, which is needed when the record is
    /// lost.
    pub(crate) family: U32,
}

impl Pointer {
    pub(crate) fn new(offset: u64, page: &Page) -> Self {
        Self { offset: offset.into(), crc: crc32fast::hash(page).into(), family: 0.into() }
    }

    pub(crate) fn is_null(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn matches(&self, page: &Page) -> bool {
        // A fuzzer cannot forge checksums, as whoever can write to the base could.
        cfg!(fuzzing) || self.crc == crc32fast::hash(page)
    }
}

/// The top of a tree. At height 0 it points at page 0 itself.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Root {
    pub(crate) pointer: Pointer,
    pub(crate) height: U32,
    reserved: U32,
}

impl Root {
    pub(crate) fn new(pointer: Pointer, height: u32) -> Self {
        Self { pointer, height: height.into(), reserved: 0.into() }
    }
}

/// A random number that is not 0.
pub(crate) fn random_id() -> u64 {
    let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
    (high ^ low).max(1)
}

/// A page that starts with `bytes`.
pub(crate) fn page_of(bytes: &[u8]) -> Page {
    let mut page = [0; PAGE];
    page[..bytes.len()].copy_from_slice(bytes);
    page
}
