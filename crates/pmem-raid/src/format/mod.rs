//! What members store besides data. `docs/formats.md` specifies it.

pub(crate) mod record;
pub(crate) mod regions;
pub(crate) mod superblock;
pub(crate) mod table;

/// The CRC-32 of a structure that starts with eight bytes of magic and then this checksum.
fn checksum(structure: &[u8]) -> u32 {
    crc32fast::hash(&structure[12..])
}
