//! The commands that a disk knows, and REPORT SUPPORTED OPERATION CODES (SPC-4, 6.35).

use std::mem::offset_of;

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Cdb, Sense, length};

/// Makes a constant of each operation code, and a table of the bits that each command looks at.
macro_rules! commands {
    ($($name:ident = $opcode:literal, $usage:expr;)*) => {
        $(pub(super) const $name: u8 = $opcode;)*
        const PLAIN: &[(u8, &[u8])] = &[$(($opcode, &$usage)),*];
    };
}

/// Usage data between the operation code and the control byte, for an address and a length.
const X: u8 = 0xff;
const fn ten(flags: u8) -> [u8; 8] {
    [flags, X, X, X, X, 0, X, X]
}
const fn twelve(flags: u8) -> [u8; 10] {
    [flags, X, X, X, X, X, X, X, X, 0]
}
const fn sixteen(flags: u8) -> [u8; 14] {
    [flags, X, X, X, X, X, X, X, X, X, X, X, X, 0]
}

commands! {
    TEST_UNIT_READY = 0x00, [0; 4];
    REQUEST_SENSE = 0x03, [0x01, 0, 0, X];
    READ_6 = 0x08, [0x1f, X, X, X];
    WRITE_6 = 0x0a, [0x1f, X, X, X];
    INQUIRY = 0x12, [0x01, X, X, X];
    MODE_SELECT_6 = 0x15, [0x11, 0, 0, X];
    RESERVE_6 = 0x16, [0; 4];
    RELEASE_6 = 0x17, [0; 4];
    MODE_SENSE_6 = 0x1a, [0x08, X, X, X];
    START_STOP_UNIT = 0x1b, [0x01, 0, 0, 0xf7];
    SEND_DIAGNOSTIC = 0x1d, [0xe4, 0, X, X];
    PREVENT_ALLOW_REMOVAL = 0x1e, [0, 0, 0, 0x03];
    READ_CAPACITY_10 = 0x25, [0; 8];
    READ_10 = 0x28, ten(0xf8);
    WRITE_10 = 0x2a, ten(0xf8);
    WRITE_AND_VERIFY_10 = 0x2e, ten(0xf6);
    VERIFY_10 = 0x2f, ten(0xf6);
    PRE_FETCH_10 = 0x34, ten(0x02);
    SYNCHRONIZE_CACHE_10 = 0x35, ten(0x02);
    READ_DEFECT_DATA_10 = 0x37, [0, 0x1f, 0, 0, 0, 0, X, X];
    WRITE_SAME_10 = 0x41, ten(0xf8);
    UNMAP = 0x42, [0x01, 0, 0, 0, 0, 0, X, X];
    MODE_SELECT_10 = 0x55, [0x11, 0, 0, 0, 0, 0, X, X];
    RESERVE_10 = 0x56, [0x10, 0, 0, 0, 0, 0, 0, 0];
    RELEASE_10 = 0x57, [0x10, 0, 0, 0, 0, 0, 0, 0];
    MODE_SENSE_10 = 0x5a, [0x18, X, X, 0, 0, 0, X, X];
    READ_16 = 0x88, sixteen(0xf8);
    COMPARE_AND_WRITE = 0x89, [0xf8, X, X, X, X, X, X, X, X, 0, 0, 0, X, 0];
    WRITE_16 = 0x8a, sixteen(0xf8);
    ORWRITE_16 = 0x8b, sixteen(0xf8);
    WRITE_AND_VERIFY_16 = 0x8e, sixteen(0xf6);
    VERIFY_16 = 0x8f, sixteen(0xf6);
    PRE_FETCH_16 = 0x90, sixteen(0x02);
    SYNCHRONIZE_CACHE_16 = 0x91, sixteen(0x02);
    WRITE_SAME_16 = 0x93, sixteen(0xf9);
    REPORT_LUNS = 0xa0, [0, X, 0, 0, 0, X, X, X, X, 0];
    READ_12 = 0xa8, twelve(0xf8);
    WRITE_12 = 0xaa, twelve(0xf8);
    WRITE_AND_VERIFY_12 = 0xae, twelve(0xf6);
    VERIFY_12 = 0xaf, twelve(0xf6);
    READ_DEFECT_DATA_12 = 0xb7, [0x1f, 0, 0, 0, 0, X, X, X, X, 0];
}

/// Operation codes that stand for several commands, and their service actions.
pub(super) const SERVICE_ACTION_IN: u8 = 0x9e;
pub(super) const READ_CAPACITY_16: u8 = 0x10;
pub(super) const GET_LBA_STATUS: u8 = 0x12;
pub(super) const MAINTENANCE_IN: u8 = 0xa3;
pub(super) const REPORT_OPCODES: u8 = 0x0c;
pub(super) const REPORT_TASK_FUNCTIONS: u8 = 0x0d;

/// The commands that have a service action, with which their usage data starts.
const WITH_ACTION: &[(u8, &[u8])] = &[
    (SERVICE_ACTION_IN, &[READ_CAPACITY_16, 0, 0, 0, 0, 0, 0, 0, 0, X, X, X, X, 0]),
    (SERVICE_ACTION_IN, &sixteen(GET_LBA_STATUS)),
    (MAINTENANCE_IN, &[REPORT_OPCODES, 0x87, X, X, X, X, X, X, X, 0]),
    (MAINTENANCE_IN, &[REPORT_TASK_FUNCTIONS, 0, 0, 0, 0, X, X, X, X, 0]),
];

/// The usage data of the control byte, of which only NACA is looked at.
const CONTROL_USAGE: u8 = 0x04;

#[derive(FromBytes)]
#[repr(C)]
struct Report {
    opcode: u8,
    service_action: u8,
    options: u8,
    requested_opcode: u8,
    requested_action: U16,
}

const WITH_TIMEOUTS: u8 = 0x80;
const REPORTING: u8 = 0x07;
const ALL: u8 = 0;
const BY_OPCODE: u8 = 1;
const BY_ACTION: u8 = 2;
const BY_EITHER: u8 = 3;

/// A command descriptor (6.35.2).
#[derive(Default, Immutable, IntoBytes)]
#[repr(C)]
struct Descriptor {
    opcode: u8,
    reserved: u8,
    service_action: U16,
    reserved_too: u8,
    flags: u8,
    cdb_length: U16,
}

const HAS_ACTION: u8 = 1 << 0;
const HAS_TIMEOUTS: u8 = 1 << 1;

/// The SUPPORT field (6.35.3).
const UNSUPPORTED: u8 = 1;
const STANDARD: u8 = 3;

/// 6.35.4: a length, and no timeouts specified.
const TIMEOUTS: [u8; 12] = [0, 10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

/// Each command's operation code, service action and usage data.
fn all() -> impl Iterator<Item = (u8, Option<u16>, &'static [u8])> {
    let plain = PLAIN.iter().map(|&(opcode, usage)| (opcode, None, usage));
    plain.chain(WITH_ACTION.iter().map(|&(opcode, usage)| (opcode, Some(usage[0].into()), usage)))
}

pub(super) fn report(cdb: &Cdb) -> Result<Vec<u8>, Sense> {
    let cdb: Report = cdb.view();
    let timeouts = if cdb.options & WITH_TIMEOUTS == 0 { &[][..] } else { &TIMEOUTS };
    let mut named = all().filter(|&(opcode, ..)| opcode == cdb.requested_opcode).peekable();
    let has_actions = named.peek().map(|(_, action, _)| action.is_some());
    match (cdb.options & REPORTING, has_actions) {
        (ALL, _) => return Ok(list(timeouts)),
        (BY_OPCODE, None | Some(false)) | (BY_ACTION, None | Some(true)) | (BY_EITHER, _) => {}
        _ => return Err(Sense::in_cdb(offset_of!(Report, options))),
    }
    let wanted = cdb.requested_action.get();
    let is_wanted =
        |action: Option<u16>| cdb.options & REPORTING == BY_OPCODE || action.unwrap_or(0) == wanted;
    let Some((opcode, _, usage)) = named.find(|&(_, action, _)| is_wanted(action)) else {
        return Ok(vec![0, UNSUPPORTED, 0, 0]);
    };
    let header = [0, cdb.options & WITH_TIMEOUTS | STANDARD, 0, length(usage.len() + 2)];
    Ok([&header[..], &[opcode], usage, &[CONTROL_USAGE], timeouts].concat())
}

fn list(timeouts: &[u8]) -> Vec<u8> {
    let mut list = Vec::new();
    for (opcode, action, usage) in all() {
        let descriptor = Descriptor {
            opcode,
            service_action: action.unwrap_or(0).into(),
            flags: action.map_or(0, |_| HAS_ACTION) | timeouts.first().map_or(0, |_| HAS_TIMEOUTS),
            cdb_length: U16::new(length(usage.len() + 2)),
            ..Descriptor::default()
        };
        list.extend(descriptor.as_bytes().iter().chain(timeouts));
    }
    [U32::new(length(list.len())).as_bytes(), &list].concat()
}
