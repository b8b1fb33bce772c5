//! The two copies of the binary header, each with its JSON area (2.1, 2.2).

use sha2::{Digest, Sha256};
use zerocopy::big_endian::{U16, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::hash::Hash;
use super::{CryptError, SetupIo, damaged};
use crate::crypt::setup_io::{PRIMARY_MAGIC, SECONDARY_MAGIC, header_sizes};

/// The size of each copy that we make, and of its JSON area.
pub(super) const COPY_SIZE: usize = 16 << 10;
pub(super) const JSON_SIZE: usize = COPY_SIZE - size_of::<Binary>();

const UNFINISHED: &[u8] = b"vhost-target: unfinished";

/// `luks2_hdr_disk` (2.1).
#[derive(FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
struct Binary {
    magic: [u8; 6],
    version: U16,
    /// The size of this header and its JSON area.
    size: U64,
    sequence: U64,
    label: [u8; 48],
    checksum_hash: [u8; 32],
    salt: [u8; 64],
    uuid: [u8; 40],
    subsystem: [u8; 48],
    offset: U64,
    padding: [u8; 184],
    checksum: [u8; 64],
    rest: [u8; 7 * 512],
}

/// A copy whose checksum is right.
pub(super) struct Header {
    sequence: u64,
    pub(super) uuid: String,
    bytes: Vec<u8>,
}

fn before_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// A field that holds a string, which could be any bytes.
pub(super) fn text(field: &[u8]) -> String {
    String::from_utf8_lossy(before_nul(field)).into_owned()
}

fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}

/// A new volume's copy at `offset`.
pub(super) fn copy(offset: u64, uuid: &str, salt: &[u8], json: &str) -> Vec<u8> {
    let mut binary = Binary {
        magic: magic_at(offset),
        version: 2.into(),
        size: (COPY_SIZE as u64).into(),
        sequence: 1.into(),
        checksum_hash: padded(b"sha256"),
        salt: padded(salt),
        uuid: padded(uuid.as_bytes()),
        offset: offset.into(),
        ..Binary::new_zeroed()
    };
    let json: [u8; JSON_SIZE] = padded(json.as_bytes());
    let checksum = Sha256::new().chain_update(binary.as_bytes()).chain_update(json).finalize();
    binary.checksum = padded(&checksum);
    [binary.as_bytes(), &json].concat()
}

/// What stands in the primary copy's place while a volume is being made. It has no checksum, so
/// no program takes it for a header.
pub(super) fn unfinished() -> Vec<u8> {
    let (magic, version, subsystem) = (PRIMARY_MAGIC, 2.into(), padded(UNFINISHED));
    Binary { magic, version, subsystem, ..Binary::new_zeroed() }.as_bytes().to_vec()
}

fn magic_at(offset: u64) -> [u8; 6] {
    if offset == 0 { PRIMARY_MAGIC } else { SECONDARY_MAGIC }
}

impl Header {
    /// The later of the intact copies, and whether the other is damaged.
    pub(super) fn newest(base: &mut SetupIo) -> Result<(Self, bool), CryptError> {
        let sector = crate::BlockSize::B512.bytes() as usize;
        if base.read(0, sector)?.is_some_and(|first| first == unfinished()[..sector]) {
            return Err(CryptError::Unfinished);
        }
        let primary = Self::read(base, 0)?;
        let mut secondary = None;
        let may_be_at = |&at: &u64| primary.as_ref().is_none_or(|primary| primary.size() == at);
        for offset in header_sizes().filter(may_be_at) {
            secondary = Self::read(base, offset)?;
            if secondary.is_some() {
                break;
            }
        }
        match (primary, secondary) {
            (Some(a), Some(b)) => Ok((if b.sequence > a.sequence { b } else { a }, false)),
            (Some(only), None) | (None, Some(only)) => Ok((only, true)),
            (None, None) if base.finds_luks()? => Err(damaged("neither copy is intact")),
            (None, None) => Err(CryptError::NotLuks),
        }
    }

    /// The copy at `offset`, if an intact one is there.
    fn read(base: &mut SetupIo, offset: u64) -> Result<Option<Self>, CryptError> {
        let start = base.read(offset, size_of::<Binary>())?.unwrap_or_default();
        let magic = magic_at(offset);
        let Some(binary) = Binary::ref_from_bytes(&start).ok().filter(|b| b.magic == magic) else {
            return Ok(None);
        };
        let size = binary.size.get();
        let is_in_place = binary.offset == offset && (offset == 0 || offset == size);
        if binary.version != 2 || !is_in_place || !header_sizes().any(|allowed| allowed == size) {
            return Ok(None);
        }
        let bytes = base.read(offset, usize::try_from(size).unwrap_or(usize::MAX))?;
        Ok(bytes.and_then(Self::verified))
    }

    fn verified(mut bytes: Vec<u8>) -> Option<Self> {
        let (binary, _) = Binary::mut_from_prefix(&mut bytes).ok()?;
        let hash = Hash::named(str::from_utf8(before_nul(&binary.checksum_hash)).ok()?).ok()?;
        let (sequence, uuid, mut actual) = (binary.sequence.get(), text(&binary.uuid), [0; _]);
        let stored = std::mem::replace(&mut binary.checksum, actual);
        (hash.digest)(&mut actual, &[&bytes]);
        (actual[..hash.len] == stored[..hash.len]).then_some(Self { sequence, uuid, bytes })
    }

    pub(super) fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    pub(super) fn json(&self) -> &[u8] {
        before_nul(&self.bytes[size_of::<Binary>()..])
    }
}
