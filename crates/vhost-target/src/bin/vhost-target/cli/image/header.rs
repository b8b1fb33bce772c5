//! What `imago` does not look at in a qcow2 image, or does not explain. It would read an encrypted
//! image as noise, and the tables that a short file lacks as empty.
//!
//! The fields are those of "Header" in QEMU's `docs/interop/qcow2.rst`.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::fault;
use crate::cli::Failure;

const MAGIC: [u8; 4] = *b"QFI\xfb";
const CLUSTER_BITS: std::ops::RangeInclusive<u32> = 9..=21;
/// QEMU's own limit, of 32 MiB.
const MOST_L1_ENTRIES: u32 = 4 << 20;
/// Bits 9 to 55 of an L1 entry.
const L2_OFFSET: u64 = (1 << 56) - (1 << 9);

const CONVERT: &str = "convert it first, with `qemu-img convert -f qcow2 -O qcow2`";
const REPAIR: &str = "mend it with `qemu-img check -r all`";
const REFETCH: &str = "get the whole image again, or see `qemu-img check`";

/// The incompatible features that cannot be read, by their bits.
const FEATURES: [(u32, &str, &str); 4] = [
    (0, "was not closed cleanly", REPAIR),
    (1, "is marked as corrupt", REPAIR),
    (3, "is compressed with zstd, and only zlib can be read", CONVERT),
    (4, "has subclusters (extended_l2), which cannot be read", CONVERT),
];

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    magic: [u8; 4],
    version: U32,
    _backing_file: [u8; 12],
    cluster_bits: U32,
    size: U64,
    crypt_method: U32,
    l1_size: U32,
    l1_table_offset: U64,
    _refcounts_and_snapshots: [u8; 24],
    /// From version 3 on.
    incompatible_features: U64,
}

pub(super) fn has_magic(file: &File) -> bool {
    let mut start = [0; 4];
    file.read_exact_at(&mut start, 0).is_ok() && start == MAGIC
}

pub(super) fn cut_short(path: &Path) -> Failure {
    fault(path, "is cut short or damaged: it refers to more than it holds", REFETCH)
}

pub(super) fn check(file: &File, length: u64, path: &Path) -> Result<(), Failure> {
    if !has_magic(file) {
        return Err(fault(
            path,
            "is no qcow2 image",
            "check --format, and unpack it if it is packed",
        ));
    }
    let mut header = Header::new_zeroed();
    file.read_exact_at(header.as_mut_bytes(), 0).map_err(|_| cut_short(path))?;
    if header.crypt_method != 0 {
        return Err(fault(path, "is encrypted", "decrypt it first, with `qemu-img convert`"));
    }
    let features = if header.version >= 3 { header.incompatible_features.get() } else { 0 };
    if let Some((_, cause, remedy)) = FEATURES.iter().find(|(bit, ..)| features >> bit & 1 == 1) {
        return Err(fault(path, cause, remedy));
    }

    let (bits, entries) = (header.cluster_bits.get(), header.l1_size.get());
    // An L2 table is one cluster of 8-byte entries, each for a cluster.
    let is_sound = CLUSTER_BITS.contains(&bits)
        && entries <= MOST_L1_ENTRIES
        && header.size.get().div_ceil(1 << (2 * bits - 3)) <= entries.into();
    if !is_sound {
        return Err(fault(path, "has a header that contradicts itself", REFETCH));
    }
    let mut table = vec![U64::ZERO; entries as usize];
    let read = file.read_exact_at(table.as_mut_bytes(), header.l1_table_offset.get());
    let mut offsets = table.iter().map(|entry| entry.get() & L2_OFFSET);
    if read.is_err() || offsets.any(|offset| offset != 0 && offset + (1 << bits) > length) {
        return Err(cut_short(path));
    }
    Ok(())
}
