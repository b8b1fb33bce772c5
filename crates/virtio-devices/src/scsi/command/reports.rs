//! Commands that only describe a disk or its target.

use std::mem::offset_of;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Cdb, Disk, Geometry, Sense, length};

/// The reply to READ CAPACITY (16) (SBC-3, 5.16.2).
#[derive(Default, Immutable, IntoBytes)]
#[repr(C)]
struct Capacity {
    last_lba: U64,
    block_length: U32,
    protection: u8,
    physical_exponent: u8,
    provisioning: U16,
    reserved: [u8; 16],
}

const LBPME: u16 = 1 << 15;

/// An LBA status descriptor (SBC-3, 5.6.2.2).
#[derive(Default, Immutable, IntoBytes)]
#[repr(C)]
struct LbaStatus {
    lba: U64,
    blocks: U32,
    deallocated: u8,
    reserved: [u8; 3],
}

/// The most ranges that one GET LBA STATUS looks up. A driver asks again from where they end.
const MAX_STATUS_RANGES: usize = 64;

/// REPORT LUNS (SPC-4, 6.33).
#[derive(FromBytes)]
#[repr(C)]
struct ReportLuns {
    opcode: u8,
    reserved: u8,
    select: u8,
}

const ORDINARY_LUNS: u8 = 0;
const WELL_KNOWN_LUNS: u8 = 1;
const ALL_LUNS: u8 = 2;

/// SPC-4, 6.36: ABORT TASK, ABORT TASK SET, CLEAR TASK SET, LOGICAL UNIT RESET and QUERY TASK;
/// then QUERY TASK SET and I_T NEXUS RESET.
pub(super) const TASK_FUNCTIONS: [u8; 4] = [0xdc, 0x03, 0, 0];

/// READ CAPACITY (10) (SBC-3, 5.15). The largest address sends a driver on to the long command.
pub(super) fn short_capacity(disk: Geometry) -> Vec<u8> {
    let last = disk.blocks().saturating_sub(1).try_into().unwrap_or(u32::MAX);
    [last, length(disk.block())].map(U32::new).as_bytes().into()
}

pub(super) fn long_capacity(disk: Geometry) -> Vec<u8> {
    let capacity = Capacity {
        last_lba: disk.blocks().saturating_sub(1).into(),
        block_length: U32::new(length(disk.block())),
        provisioning: LBPME.into(),
        ..Capacity::default()
    };
    capacity.as_bytes().into()
}

/// GET LBA STATUS (SBC-3, 5.6).
pub(super) fn lba_status(mut lba: u64, allocation: u32, disk: &Disk<'_>) -> Result<Vec<u8>, Sense> {
    let geometry = disk.geometry;
    geometry.bytes(lba, 1)?;
    let room = (allocation as usize).saturating_sub(size_of::<[U32; 2]>()) / size_of::<LbaStatus>();
    let mut ranges = Vec::new();
    while lba < geometry.blocks() && ranges.len() < room.clamp(1, MAX_STATUS_RANGES) {
        let (is_hole, len) = (disk.extent)(lba << geometry.shift);
        // A block that is only partly a hole is mapped.
        let whole = len >> geometry.shift;
        let blocks = u32::try_from(whole.clamp(1, geometry.blocks() - lba)).unwrap_or(u32::MAX);
        ranges.push(LbaStatus {
            lba: lba.into(),
            blocks: blocks.into(),
            deallocated: (is_hole && whole > 0).into(),
            ..LbaStatus::default()
        });
        lba += u64::from(blocks);
    }
    let header = [length(size_of::<U32>() + ranges.as_bytes().len()), 0].map(U32::new);
    Ok([header.as_bytes(), ranges.as_bytes()].concat())
}

/// REPORT LUNS (SPC-4, 6.33).
pub(super) fn luns(cdb: &Cdb, numbers: &[u16]) -> Result<Vec<u8>, Sense> {
    let numbers = match cdb.view::<ReportLuns>().select {
        ORDINARY_LUNS | ALL_LUNS => numbers,
        WELL_KNOWN_LUNS => &[],
        _ => return Err(Sense::in_cdb(offset_of!(ReportLuns, select))),
    };
    let list: Vec<_> = numbers.iter().map(|&n| [lun_field(n), 0, 0, 0].map(U16::new)).collect();
    let header = [length(list.as_bytes().len()), 0].map(U32::new);
    Ok([header.as_bytes(), list.as_bytes()].concat())
}

/// Peripheral addressing where the number fits it, and otherwise flat (SAM-5, 4.7). Linux takes
/// the field as a whole for the number, so events must spell it the same way.
pub(crate) fn lun_field(number: u16) -> u16 {
    if number < 256 { number } else { 0x4000 | number }
}

/// READ DEFECT DATA (SBC-3, 5.17 and 5.18): the lists that were asked for are valid, and empty.
pub(super) fn no_defects(request: u8, header_len: usize) -> Vec<u8> {
    let mut header = vec![0, request & 0x1f];
    header.resize(header_len, 0);
    header
}
