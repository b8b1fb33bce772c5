//! What members store besides data, and what a host stores about them. `docs/formats.md` specifies
//! both.

pub(crate) mod history;
pub(crate) mod ranges;
pub(crate) mod record;
pub(crate) mod regions;
pub(crate) mod superblock;
pub(crate) mod table;

/// The CRC-32 of a structure that starts with eight bytes of magic and then this checksum.
fn checksum(structure: &[u8]) -> u32 {
    // A fuzzer cannot forge checksums, as whoever can write to a member could.
    if cfg!(fuzzing) { 1 } else { crc32fast::hash(&structure[12..]) }
}
