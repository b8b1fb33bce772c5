//! virtio-blk's structures (virtio 1.2, section 5.2).

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The length of a serial number.
pub(crate) const ID_BYTES: usize = 20;

/// A count of 512-byte sectors, the unit of every request whatever the block size.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sectors(pub(super) u64);

impl Sectors {
    pub(super) const BYTES: u32 = 512;

    /// The count in bytes. One that overflows becomes a size that no device has.
    #[inline]
    pub(super) fn bytes(self) -> u64 {
        self.0.saturating_mul(Self::BYTES.into())
    }
}

/// The configuration space (5.2.4), up to the fields of the features that we offer.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes)]
#[repr(C)]
pub(super) struct Config {
    pub(super) capacity: U64,
    pub(super) size_max: U32,
    pub(super) seg_max: U32,
    pub(super) geometry: [u8; 4],
    pub(super) blk_size: U32,
    pub(super) topology: [u8; 8],
    pub(super) writeback: u8,
    pub(super) unused0: u8,
    pub(super) num_queues: U16,
    pub(super) max_discard_sectors: U32,
    pub(super) max_discard_seg: U32,
    pub(super) discard_sector_alignment: U32,
    pub(super) max_write_zeroes_sectors: U32,
    pub(super) max_write_zeroes_seg: U32,
    pub(super) write_zeroes_may_unmap: u8,
    pub(super) unused1: [u8; 3],
}

/// The header of every request (5.2.6).
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes)]
#[repr(C)]
pub(super) struct Header {
    pub(super) kind: U32,
    reserved: U32,
    pub(super) sector: U64,
}

/// The range of a discard or a write of zeroes (5.2.6).
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes)]
#[repr(C)]
pub(super) struct Extent {
    pub(super) sector: U64,
    pub(super) num_sectors: U32,
    pub(super) flags: U32,
}

/// The status byte at the end of every request (5.2.6).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Status {
    Ok = 0,
    IoError = 1,
    Unsupported = 2,
}

impl From<guest_mem::OutOfRange> for Status {
    fn from(_: guest_mem::OutOfRange) -> Self {
        Self::IoError
    }
}
