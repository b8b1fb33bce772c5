//! INQUIRY and its pages of vital product data (SPC-4, 6.6 and 7.8; SBC-3, 6.6).
//!
//! Guests name their disks by what they read here, so none of the identity may ever change.

use std::mem::offset_of;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::sbc::{MAX_COMPARE, MAX_EXTENT, MAX_TRANSFER, MAX_UNMAP_RANGES};
use super::{Action, Cdb, Disk, Sense, length};

const VENDOR: [u8; 8] = *b"VHOST   ";
const PRODUCT: [u8; 16] = *b"vhost-target    ";
const REVISION: [u8; 4] = *b"1   ";

/// A direct-access block device, and no device at all.
const DISK: u8 = 0x00;
const ABSENT: u8 = 0x7f;

#[derive(FromBytes)]
#[repr(C)]
struct Inquiry {
    opcode: u8,
    flags: u8,
    page: u8,
    allocation: U16,
}

const EVPD: u8 = 1 << 0;

/// The standard INQUIRY data (6.6.2).
#[derive(FromZeros, Immutable, IntoBytes)]
#[repr(C)]
struct Standard {
    device: u8,
    removable: u8,
    version: u8,
    format: u8,
    additional_length: u8,
    features: [u8; 2],
    queuing: u8,
    vendor: [u8; 8],
    product: [u8; 16],
    revision: [u8; 4],
    unused: [u8; 22],
    standards: [U16; 8],
    reserved: [u8; 22],
}

const VERSION_SPC_4: u8 = 6;
const HIERARCHICAL_FORMAT_2: u8 = 0x12;
const COMMAND_QUEUING: u8 = 1 << 1;
/// The version descriptors of SAM-5, SPC-4 and SBC-3.
const STANDARDS: [u16; 8] = [0x00a0, 0x0460, 0x04c0, 0, 0, 0, 0, 0];

const SUPPORTED_PAGES: u8 = 0x00;
const SERIAL_NUMBER: u8 = 0x80;
const IDENTIFICATION: u8 = 0x83;
const BLOCK_LIMITS: u8 = 0xb0;
const CHARACTERISTICS: u8 = 0xb1;
const PROVISIONING: u8 = 0xb2;
const PAGES: [u8; 6] =
    [SUPPORTED_PAGES, SERIAL_NUMBER, IDENTIFICATION, BLOCK_LIMITS, CHARACTERISTICS, PROVISIONING];

/// A designator's code set and type (7.8.6.1).
const BINARY_NAA: [u8; 2] = [1, 3];
const ASCII_VENDOR_ID: [u8; 2] = [2, 1];

/// The Block Limits page (SBC-3, 6.6.3), after the page's header.
#[derive(Default, Immutable, IntoBytes)]
#[repr(C)]
struct BlockLimits {
    write_same_non_zero: u8,
    max_compare_and_write: u8,
    optimal_granularity: U16,
    max_transfer: U32,
    optimal_transfer: U32,
    max_prefetch: U32,
    max_unmap: U32,
    max_unmap_descriptors: U32,
    unmap_granularity: U32,
    unmap_alignment: U32,
    max_write_same: U64,
    reserved: [u8; 20],
}

const ALIGNMENT_VALID: u32 = 1 << 31;

/// The rotation rate of a solid-state disk (SBC-3, 6.6.2).
const NON_ROTATING: U16 = U16::new(1);

/// SBC-3, 6.6.4: UNMAP and both WRITE SAMEs unmap. LBPRZ is clear, since a bdev may keep the data
/// of a range that it was asked to discard.
const LBPU_LBPWS_LBPWS10: u8 = 0xe0;
const THIN: u8 = 2;

/// Answers INQUIRY. `disk` is `None` for a LUN that does not exist.
pub(super) fn inquiry(cdb: &Cdb, disk: Option<&Disk<'_>>) -> Result<Action, Sense> {
    let cdb: Inquiry = cdb.view();
    let device = disk.map_or(ABSENT, |_| DISK);
    let data = match (cdb.flags & EVPD != 0, cdb.page) {
        (false, 0) => Some(standard(device)),
        (false, _) => None,
        (true, code) => page(code, disk)
            .map(|body| [&[device, code], U16::new(length(body.len())).as_bytes(), &body].concat()),
    };
    let data = data.ok_or(Sense::in_cdb(offset_of!(Inquiry, page)))?;
    Ok(Action::reply(data, cdb.allocation.get().into()))
}

fn standard(device: u8) -> Vec<u8> {
    let data = Standard {
        device,
        version: VERSION_SPC_4,
        format: HIERARCHICAL_FORMAT_2,
        additional_length: length(size_of::<Standard>() - offset_of!(Standard, features)),
        queuing: COMMAND_QUEUING,
        vendor: VENDOR,
        product: PRODUCT,
        revision: REVISION,
        standards: STANDARDS.map(U16::new),
        ..Standard::new_zeroed()
    };
    data.as_bytes().into()
}

fn page(code: u8, disk: Option<&Disk<'_>>) -> Option<Vec<u8>> {
    let Some(disk) = disk else {
        return (code == SUPPORTED_PAGES).then(|| vec![SUPPORTED_PAGES]);
    };
    Some(match code {
        SUPPORTED_PAGES => PAGES.into(),
        SERIAL_NUMBER => disk.serial.into(),
        // Linux ranks the two alike, and names the disk by the last.
        IDENTIFICATION => [
            designator(ASCII_VENDOR_ID, &[&VENDOR, disk.serial.as_bytes()].concat()),
            designator(BINARY_NAA, &wwn(disk.serial).to_be_bytes()),
        ]
        .concat(),
        BLOCK_LIMITS => block_limits(disk).as_bytes().into(),
        CHARACTERISTICS => [NON_ROTATING.as_bytes(), &[0; 58]].concat(),
        PROVISIONING => vec![0, LBPU_LBPWS_LBPWS10, THIN, 0],
        _ => return None,
    })
}

fn designator([code_set, kind]: [u8; 2], name: &[u8]) -> Vec<u8> {
    [&[code_set, kind, 0, length(name.len())], name].concat()
}

fn block_limits(disk: &Disk<'_>) -> BlockLimits {
    let blocks = |bytes: u64| u32::try_from(bytes >> disk.geometry.shift).unwrap_or(u32::MAX);
    BlockLimits {
        max_compare_and_write: blocks(MAX_COMPARE as u64).try_into().unwrap_or(u8::MAX),
        max_transfer: blocks(MAX_TRANSFER).into(),
        max_unmap: blocks(MAX_EXTENT).into(),
        max_unmap_descriptors: U32::new(length(MAX_UNMAP_RANGES)),
        unmap_granularity: blocks(disk.granule.min(MAX_EXTENT)).max(1).into(),
        unmap_alignment: ALIGNMENT_VALID.into(),
        max_write_same: U64::new(blocks(MAX_EXTENT).into()),
        ..BlockLimits::default()
    }
}

/// A locally assigned name (NAA 3; 7.8.6.6.3): 60 bits of the serial number's FNV-1a hash.
pub(crate) fn wwn(serial: &str) -> u64 {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    3 << 60 | serial.bytes().fold(0xcbf2_9ce4_8422_2325, step) & (u64::MAX >> 4)
}
