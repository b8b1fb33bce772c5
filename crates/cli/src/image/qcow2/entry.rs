//! What an L2 entry says of its cluster: "Cluster mapping" and "Extended L2 Entries" of the
//! specification.

use super::Error;
use super::header::Header;

/// Bits 9 to 55 of an L1 or L2 entry.
pub(super) const OFFSET: u64 = (1 << 56) - (1 << 9);
const ZERO: u64 = 1 << 0;
const COMPRESSED: u64 = 1 << 62;
pub(super) const COPIED: u64 = 1 << 63;

const SECTOR: u64 = 512;
const SUBCLUSTERS: u64 = 32;

/// Where some bytes of the disk are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::image) enum Place {
    Zeros,
    /// The bytes are at the same offset of the backing file, or zeros if there is none.
    Backing,
    /// The bytes are at this offset of the file, or of the external data file.
    Plain(u64),
    /// The bytes are in a compressed cluster of at most `len` bytes at `offset`.
    Compressed {
        offset: u64,
        len: u64,
    },
}

impl Place {
    /// The place of the byte `len` further on if it lies in the same run, where a run can go on.
    pub(super) fn continued(self, len: u64) -> Option<Self> {
        match self {
            Self::Zeros | Self::Backing => Some(self),
            Self::Plain(offset) => Some(Self::Plain(offset + len)),
            Self::Compressed { .. } => None,
        }
    }
}

/// Where the byte at `within` of a cluster is, and how many bytes from there on follow it.
/// `bitmap` is the second word of an extended entry.
pub(super) fn decode(
    header: &Header,
    (entry, bitmap): (u64, u64),
    within: u64,
) -> Result<(Place, u64), Error> {
    let (cluster, has_data_file) = (header.cluster_size(), header.data_file.is_some());
    if entry & COMPRESSED != 0 {
        let offset_bits = 62 - (header.cluster_bits - 8);
        let offset = entry & ((1 << offset_bits) - 1);
        let sectors = ((entry & (COMPRESSED - 1)) >> offset_bits) + 1;
        let place = Place::Compressed { offset, len: sectors * SECTOR - offset % SECTOR };
        return if has_data_file { Err(Error::BadEntry) } else { Ok((place, cluster - within)) };
    }
    let host = entry & OFFSET;
    // Offset 0 of a data file can hold a cluster.
    let has_cluster = host != 0 || has_data_file && entry & COPIED != 0;
    let (allocated, zeros) = match (header.has_subclusters, entry & ZERO != 0) {
        (true, _) => (bitmap & u64::from(u32::MAX), bitmap >> SUBCLUSTERS),
        (false, true) if !header.has_zero_flag => return Err(Error::BadEntry),
        (false, true) => (0, u64::MAX),
        (false, false) => (if has_cluster { u64::MAX } else { 0 }, 0),
    };
    if !host.is_multiple_of(cluster) || allocated & zeros != 0 || allocated != 0 && !has_cluster {
        return Err(Error::BadEntry);
    }
    let subcluster = cluster / SUBCLUSTERS;
    let first = within / subcluster;
    let (place, alike) = match (allocated >> first & 1, zeros >> first & 1) {
        (1, _) => (Place::Plain(host + within), allocated),
        (_, 1) => (Place::Zeros, zeros),
        _ => (Place::Backing, !(allocated | zeros)),
    };
    let end = (first + u64::from((alike >> first).trailing_ones())).min(SUBCLUSTERS);
    Ok((place, end * subcluster - within))
}
