//! The file in which a device that is closed leaves its unflushed changes to the next.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::lease::Lease;
use super::record::Record;
use super::{Change, SECTOR, checksum};
use crate::wire::{MAX_PAYLOAD, Order};

const MAGIC: [u8; 8] = *b"VTNBDUNF";
const VERSION: u32 = 1;

/// The record's words, the leases and the changes follow the header, and a checksum ends the file.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: U32,
    words: U32,
    leases: U32,
}

/// The lease's versions follow this header.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct LeaseHeader {
    offset: U64,
    len: U32,
    versions: U32,
}

#[derive(FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
struct Version {
    sector: U64,
    sum: U64,
}

/// A write's data follows its entry.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Entry {
    command: U16,
    flags: U16,
    len: U32,
    offset: U64,
}

pub(super) struct Saved {
    pub(super) record: Vec<u64>,
    pub(super) leases: Vec<Lease>,
    pub(super) changes: Vec<Change>,
}

fn count(count: impl TryInto<u32>) -> U32 {
    count.try_into().unwrap_or(u32::MAX).into()
}

pub(super) fn encode(record: &[u64], leases: &[Lease], changes: &[Change]) -> Vec<u8> {
    let header = Header {
        magic: MAGIC,
        version: VERSION.into(),
        words: count(record.len()),
        leases: count(leases.len()),
    };
    let mut bytes = header.as_bytes().to_vec();
    bytes.extend(record.iter().flat_map(|word| word.to_le_bytes()));
    for lease in leases {
        let (Order { offset, len, .. }, versions) =
            (lease.order(), count(lease.versions().count()));
        bytes.extend(LeaseHeader { offset: offset.into(), len: len.into(), versions }.as_bytes());
        for (sector, sum) in lease.versions() {
            bytes.extend(Version { sector: sector.into(), sum: sum.into() }.as_bytes());
        }
    }
    for Change { order: Order { command, flags, offset, len }, data } in changes {
        let (command, flags) = (U16::new(*command), U16::new(*flags));
        let entry = Entry { command, flags, len: U32::new(*len), offset: U64::new(*offset) };
        bytes.extend(entry.as_bytes());
        bytes.extend(data);
    }
    bytes.extend(checksum(&bytes).to_le_bytes());
    bytes
}

fn is_sound(offset: u64, len: u32) -> bool {
    len <= MAX_PAYLOAD
        && (offset | u64::from(len)).is_multiple_of(SECTOR as u64)
        && offset.checked_add(len.into()).is_some()
}

/// Returns the lease, and the bytes after it.
fn decode_lease(bytes: &[u8]) -> Option<(Lease, &[u8])> {
    let (header, rest) = LeaseHeader::read_from_prefix(bytes).ok()?;
    let (offset, len, count) = (header.offset.get(), header.len.get(), header.versions.get());
    is_sound(offset, len).then_some(())?;
    let (versions, rest) = <[Version]>::ref_from_prefix_with_elems(rest, count as usize).ok()?;
    let versions = versions.iter().map(|it| (it.sector.get(), it.sum.get()));
    Some((Lease::restore(offset..offset + u64::from(len), versions), rest))
}

pub(super) fn decode(bytes: &[u8]) -> Option<Saved> {
    let (bytes, sum) = U64::read_from_suffix(bytes).ok()?;
    let (header, rest) = Header::read_from_prefix(bytes).ok()?;
    (header.magic == MAGIC && header.version == VERSION && sum == checksum(bytes)).then_some(())?;
    let words = header.words.get() as usize;
    let (record, mut rest) = <[U64]>::ref_from_prefix_with_elems(rest, words).ok()?;
    let mut leases = Vec::new();
    for _ in 0..header.leases.get() {
        let lease;
        (lease, rest) = decode_lease(rest)?;
        leases.push(lease);
    }
    let mut changes = Vec::new();
    while !rest.is_empty() {
        let (Entry { command, flags, len, offset }, after) = Entry::read_from_prefix(rest).ok()?;
        let (command, flags) = (command.get(), flags.get());
        let order = Order { command, flags, offset: offset.get(), len: len.get() };
        (order.is_change() && is_sound(order.offset, order.len)).then_some(())?;
        let data;
        (data, rest) = after.split_at_checked(order.payload())?;
        changes.push(Change { order, data: data.to_vec() });
    }
    Some(Saved { record: record.iter().map(|word| word.get()).collect(), leases, changes })
}

pub(super) fn write(
    path: &Path,
    record: &Record,
    leases: &[Lease],
    changes: &[Change],
) -> io::Result<()> {
    Ok(durable_file::replace(path, &encode(&record.words(), leases, changes))?)
}

pub(super) fn read(path: &Path) -> io::Result<Option<Saved>> {
    let damaged = || io::Error::other("the file is damaged, or of a later version");
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        bytes => decode(&bytes?).map(Some).ok_or_else(damaged),
    }
}

pub(super) fn remove(path: &Path) -> io::Result<()> {
    match durable_file::remove(path) {
        // A folder that is read-only or gone refuses even to remove a file that it does not have.
        Err(_) if path.try_exists().is_ok_and(|exists| !exists) => Ok(()),
        removed => Ok(removed?),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::command;

    const GOLDEN: &[u8] = include_bytes!("../../../tests/unflushed-v1.bin");

    #[test]
    fn version_1_is_written_and_read_as_ever_and_any_damage_is_noticed() {
        let order = |command, offset| Order { command, flags: 0, offset, len: 512 };
        let changes = [
            Change { order: order(command::WRITE, 1024), data: vec![7; 512] },
            Change { order: order(command::TRIM, 0), data: Vec::new() },
        ];
        let leases = [4096..5120, 8192..9216]
            .map(|range| Lease::restore(range, [(0, 11), (1, 12)].into_iter()));
        assert_eq!(encode(&[1, 2], &leases, &changes), GOLDEN);

        let saved = decode(GOLDEN).unwrap();
        assert_eq!(encode(&saved.record, &saved.leases, &saved.changes), GOLDEN);
        for at in 0..GOLDEN.len() {
            let mut damaged = GOLDEN.to_vec();
            damaged[at] ^= 1;
            assert!(decode(&damaged).is_none() && decode(&GOLDEN[..at]).is_none(), "byte {at}");
        }
    }
}
