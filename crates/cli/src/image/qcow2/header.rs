//! "Header" and "Header extensions" of the specification.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::compression::Compression;
use super::{Error, read_at};

const MAGIC: [u8; 4] = *b"QFI\xfb";
const CLUSTER_BITS: std::ops::RangeInclusive<u32> = 9..=21;
/// With subclusters, a cluster is at least 16 KiB.
const LEAST_EXTENDED_BITS: u32 = 14;
/// QEMU's own limits on the L1 table, of 32 MiB, and on a backing file's name.
pub(super) const MOST_L1_ENTRIES: u32 = 4 << 20;
const LONGEST_NAME: u32 = 1023;

/// The incompatible features.
const DIRTY: u64 = 1 << 0;
const CORRUPT: u64 = 1 << 1;
const DATA_FILE: u64 = 1 << 2;
const COMPRESSION_TYPE: u64 = 1 << 3;
const EXTENDED_L2: u64 = 1 << 4;
const KNOWN_FEATURES: u64 = DIRTY | CORRUPT | DATA_FILE | COMPRESSION_TYPE | EXTENDED_L2;

/// The types of header extension.
const END: u32 = 0;
const BACKING_FORMAT: u32 = 0xe279_2aca;
const DATA_FILE_NAME: u32 = 0x4441_5441;

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Version2 {
    magic: [u8; 4],
    version: U32,
    backing_file_offset: U64,
    backing_file_size: U32,
    cluster_bits: U32,
    size: U64,
    crypt_method: U32,
    l1_size: U32,
    l1_table_offset: U64,
    refcount_table_offset: U64,
    refcount_table_clusters: U32,
    nb_snapshots: U32,
    _snapshots_offset: U64,
}

/// The header fields that version 3 adds. If the header is longer still, its next byte is the compression type.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Version3 {
    incompatible_features: U64,
    _other_features: [u8; 16],
    refcount_order: U32,
    header_length: U32,
}

/// The header of a new image, which has no optional feature and 16-bit refcounts.
#[derive(Immutable, IntoBytes)]
#[repr(C)]
pub(super) struct NewHeader(Version2, Version3);

impl NewHeader {
    /// The L1 table is an offset and a count of entries, and the refcount table one of clusters.
    pub(super) fn new(size: u64, cluster_bits: u32, l1: (u64, u32), refcounts: (u64, u32)) -> Self {
        let fixed = Version2 {
            magic: MAGIC,
            version: 3.into(),
            cluster_bits: cluster_bits.into(),
            size: size.into(),
            l1_table_offset: l1.0.into(),
            l1_size: l1.1.into(),
            refcount_table_offset: refcounts.0.into(),
            refcount_table_clusters: refcounts.1.into(),
            ..Version2::new_zeroed()
        };
        #[expect(clippy::cast_possible_truncation, reason = "it is 104")]
        let header_length = U32::new(size_of::<Self>() as u32);
        let refcount_order = u16::BITS.ilog2().into();
        Self(fixed, Version3 { refcount_order, header_length, ..Version3::new_zeroed() })
    }
}

#[derive(FromBytes)]
#[repr(C)]
struct Extension {
    kind: U32,
    len: U32,
}

/// A header that is consistent, and uses nothing that cannot be read.
pub(in crate::image) struct Header {
    pub(in crate::image) size: u64,
    pub(in crate::image) backing_file: Option<PathBuf>,
    pub(in crate::image) backing_format: Option<Vec<u8>>,
    pub(in crate::image) data_file: Option<PathBuf>,
    pub(in crate::image) snapshots: u32,
    pub(super) cluster_bits: u32,
    pub(super) has_subclusters: bool,
    pub(super) has_zero_flag: bool,
    pub(super) compression: Compression,
    pub(super) l1_offset: u64,
    pub(super) l1_entries: u32,
}

impl Header {
    pub(in crate::image) fn read(file: &File) -> Result<Self, Error> {
        let mut fixed = Version2::new_zeroed();
        if file.read_exact_at(&mut fixed.magic, 0).is_err() || fixed.magic != MAGIC {
            return Err(Error::NotQcow2);
        }
        read_at(file, fixed.as_mut_bytes(), 0)?;
        let (version, cluster_bits) = (fixed.version.get(), fixed.cluster_bits.get());
        if !matches!(version, 2 | 3) {
            return Err(Error::Unsupported(format!("is of version {version}")));
        } else if fixed.crypt_method != 0 {
            return Err(Error::Encrypted);
        } else if !CLUSTER_BITS.contains(&cluster_bits) {
            return Err(Error::Contradictory);
        }
        let mut cluster = vec![0; 1 << cluster_bits];
        read_at(file, &mut cluster, 0)?;
        let (features, compression, extensions) = match version {
            2 => (0, Compression::Deflate, size_of::<Version2>()),
            _ => read_version_3(&cluster)?,
        };

        // The name of the backing file follows the extensions, in the first cluster.
        let (name_at, name_len) = (fixed.backing_file_offset.get(), fixed.backing_file_size.get());
        let end = if name_at == 0 { Ok(cluster.len()) } else { usize::try_from(name_at) };
        let split = end.ok().and_then(|end| cluster.split_at_checked(end));
        let (before_name, name) = split.ok_or(Error::Contradictory)?;
        let name = match name_at {
            0 => Some(&[][..]),
            _ => name.get(..name_len as usize).filter(|_| name_len <= LONGEST_NAME),
        };
        let find = |kind| find_extension(before_name.get(extensions..).unwrap_or_default(), kind);
        let data_file = match features & DATA_FILE {
            0 => None,
            _ => Some(find(DATA_FILE_NAME)?.and_then(path).ok_or(Error::UnnamedDataFile)?),
        };
        let header = Self {
            size: fixed.size.get(),
            backing_file: path(name.ok_or(Error::Contradictory)?),
            backing_format: find(BACKING_FORMAT)?.map(<[u8]>::to_vec),
            data_file,
            snapshots: fixed.nb_snapshots.get(),
            cluster_bits,
            has_subclusters: features & EXTENDED_L2 != 0,
            has_zero_flag: version >= 3,
            compression,
            l1_offset: fixed.l1_table_offset.get(),
            l1_entries: fixed.l1_size.get(),
        };
        header.is_sound().then_some(header).ok_or(Error::Contradictory)
    }

    fn is_sound(&self) -> bool {
        self.l1_entries <= MOST_L1_ENTRIES
            && self.size.div_ceil(self.l2_span()) <= self.l1_entries.into()
            && self.l1_offset.is_multiple_of(self.cluster_size())
            && (self.l1_offset > 0 || self.size == 0)
            && (!self.has_subclusters || self.cluster_bits >= LEAST_EXTENDED_BITS)
    }

    pub(super) fn cluster_size(&self) -> u64 {
        1 << self.cluster_bits
    }

    /// The 8-byte words in an L2 entry.
    pub(super) fn l2_entry_words(&self) -> u64 {
        if self.has_subclusters { 2 } else { 1 }
    }

    /// The bytes of the disk that one L2 table, which is a cluster, maps.
    pub(super) fn l2_span(&self) -> u64 {
        self.cluster_size() / (8 * self.l2_entry_words()) * self.cluster_size()
    }
}

fn path(name: &[u8]) -> Option<PathBuf> {
    (!name.is_empty()).then(|| OsStr::from_bytes(name).into())
}

/// The incompatible features, the compression, and where the extensions start.
fn read_version_3(cluster: &[u8]) -> Result<(u64, Compression, usize), Error> {
    let rest = cluster.get(size_of::<Version2>()..).unwrap_or_default();
    let (fields, _) = Version3::read_from_prefix(rest).map_err(|_| Error::Contradictory)?;
    let (features, length) =
        (fields.incompatible_features.get(), fields.header_length.get() as usize);
    if features & CORRUPT != 0 {
        return Err(Error::NeedsRepair("is marked as corrupt"));
    } else if features & DIRTY != 0 {
        return Err(Error::NeedsRepair("was not closed cleanly"));
    } else if features & !KNOWN_FEATURES != 0 {
        return Err(Error::Unsupported("has a feature that is not known".into()));
    }
    let optional = cluster.get(size_of::<Version2>() + size_of::<Version3>()..length);
    let kind = optional.ok_or(Error::Contradictory)?.first().copied().unwrap_or(0);
    let compression = match (kind, features & COMPRESSION_TYPE != 0) {
        (0, false) => Compression::Deflate,
        (1, true) => Compression::Zstd,
        (2.., true) => return Err(Error::Unsupported(format!("has compression type {kind}"))),
        _ => return Err(Error::Contradictory),
    };
    Ok((features, compression, length))
}

fn find_extension(mut extensions: &[u8], wanted: u32) -> Result<Option<&[u8]>, Error> {
    while let Ok((Extension { kind, len }, rest)) = Extension::read_from_prefix(extensions)
        && kind != END
    {
        let data = rest.get(..len.get() as usize).ok_or(Error::Contradictory)?;
        if kind == wanted {
            return Ok(Some(data));
        }
        extensions = rest.get(data.len().next_multiple_of(8)..).unwrap_or_default();
    }
    Ok(None)
}
