//! What an SPC-4 and SBC-3 disk makes of a command: a reply, work for its bdev, or sense data.
//!
//! Nothing here does I/O, takes a lock or knows of virtio.

mod cdb;
mod inquiry;
mod mode;
mod opcodes;
mod reports;
mod sbc;
mod sense;
mod state;
#[cfg(test)]
mod tests;

use std::ops::Range;

use zerocopy::FromBytes;
use zerocopy::big_endian::U16;

pub(super) use cdb::Cdb;
pub(super) use inquiry::wwn;
pub(super) use reports::lun_field;
pub(super) use sbc::{Check, Kind, MAX_COMPARE, MAX_PARAMETERS, Work, transfer};
pub(super) use sense::Sense;
pub(super) use state::{Flag, State};

use cdb::{FLAGS_AT, Fields};
use opcodes as op;

/// A disk's size in bytes, and the base-2 logarithm of its block size.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Geometry {
    pub(crate) size: u64,
    pub(crate) shift: u32,
}

impl Geometry {
    pub(crate) fn block(self) -> usize {
        1 << self.shift
    }

    #[inline]
    fn blocks(self) -> u64 {
        self.size >> self.shift
    }

    #[inline]
    fn bytes(self, lba: u64, blocks: u64) -> Result<Range<u64>, Sense> {
        match lba.checked_add(blocks) {
            Some(end) if end <= self.blocks() => Ok(lba << self.shift..end << self.shift),
            _ => Err(Sense::OUT_OF_RANGE),
        }
    }
}

/// What commands can learn about a disk.
pub(crate) struct Disk<'a> {
    pub(crate) geometry: Geometry,
    pub(crate) serial: &'a str,
    /// The bytes in which unmapping frees space.
    pub(crate) granule: u64,
    /// Whether the disk has a write cache, unless the driver chooses.
    pub(crate) write_cache: bool,
    /// Whether there is a hole at a byte offset, and for how many bytes that stays so.
    pub(crate) extent: &'a dyn Fn(u64) -> (bool, u64),
}

/// The data that came with a command.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DataOut<'a> {
    pub(crate) len: usize,
    /// A copy of the data, up to [`MAX_PARAMETERS`].
    pub(crate) start: &'a [u8],
}

impl<'a> DataOut<'a> {
    /// As much as was copied of a parameter list of `len` bytes.
    fn parameters(self, len: usize) -> Result<&'a [u8], Sense> {
        if len > self.len {
            return Err(Sense::PARAMETER_LIST_LENGTH);
        }
        Ok(self.start.get(..len).unwrap_or(self.start))
    }
}

/// What a valid command leads to.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// The command is done, with this data for the driver.
    Reply(Vec<u8>),
    /// The command is work for the bdev, with the ranges of a [`Kind::Unmap`].
    Work(Work, Vec<Range<u64>>),
}

impl Action {
    const GOOD: Self = Self::Reply(Vec::new());

    fn reply(mut data: Vec<u8>, allocation: u32) -> Self {
        data.truncate(allocation as usize);
        Self::Reply(data)
    }

    fn work(work: Work) -> Self {
        Self::Work(work, Vec::new())
    }
}

/// Decodes a command for a LUN of a target that exists. `luns` lists that target's LUNs.
///
/// Without a `disk` the LUN itself does not exist, and only the commands that lead a driver to the
/// others are answered (SAM-5, 5.11).
pub(crate) fn plan(
    cdb: &Cdb,
    out: DataOut<'_>,
    disk: Option<&Disk<'_>>,
    state: &mut State,
    luns: impl FnOnce() -> Vec<u16>,
) -> Result<Action, Sense> {
    match cdb.opcode() {
        op::INQUIRY => cdb.fields().and_then(|_| inquiry::inquiry(cdb, disk)),
        op::REPORT_LUNS => {
            let reply = Action::reply(reports::luns(cdb, &luns())?, cdb.fields()?.length);
            state.set(Flag::LunsChanged, false);
            Ok(reply)
        }
        op::REQUEST_SENSE => {
            let (allocation, descriptors) = (cdb.fields()?.length, cdb.0[FLAGS_AT] & 1 != 0);
            let sense = match disk {
                Some(_) => state.take_attention().or(state.check_ready().err()),
                None => Some(Sense::NO_SUCH_LUN),
            };
            Ok(Action::reply(sense.unwrap_or(Sense::NONE).encode(descriptors), allocation))
        }
        _ => {
            let disk = disk.ok_or(Sense::NO_SUCH_LUN)?;
            if let Some(attention) = state.take_attention() {
                return Err(attention);
            }
            match transfer(cdb, disk.geometry, *state) {
                Some(work) => work.map(Action::work),
                None => other(cdb, cdb.fields()?, out, disk, state),
            }
        }
    }
}

fn other(
    cdb: &Cdb,
    fields: Fields,
    out: DataOut<'_>,
    disk: &Disk<'_>,
    state: &mut State,
) -> Result<Action, Sense> {
    const THIRD_PARTY: u8 = 1 << 4;
    let (opcode, geometry) = (cdb.opcode(), disk.geometry);
    let reply = |data| Action::reply(data, fields.length);
    match (opcode, cdb.service_action()) {
        (op::VERIFY_10 | op::VERIFY_12 | op::VERIFY_16, _) => {
            sbc::verify(fields, false, geometry, *state).map(Action::work)
        }
        (op::WRITE_AND_VERIFY_10 | op::WRITE_AND_VERIFY_12 | op::WRITE_AND_VERIFY_16, _) => {
            sbc::verify(fields, true, geometry, *state).map(Action::work)
        }
        (op::WRITE_SAME_10 | op::WRITE_SAME_16, _) => {
            let is_long = opcode == op::WRITE_SAME_16;
            sbc::write_same(fields, is_long, out, geometry, *state).map(Action::work)
        }
        (op::COMPARE_AND_WRITE, _) => {
            sbc::compare_and_write(fields, out, geometry, *state).map(Action::work)
        }
        (op::ORWRITE_16, _) => sbc::or_write(fields, geometry, *state).map(Action::work),
        (op::UNMAP, _) => sbc::unmap(fields, out, geometry, *state),
        // GOOD, as opposed to CONDITION MET, says that the blocks may not be in a cache.
        (op::PRE_FETCH_10 | op::PRE_FETCH_16, _) => {
            sbc::extent_only(cdb, geometry, *state).map(|()| Action::GOOD)
        }

        (op::MODE_SENSE_6 | op::MODE_SENSE_10, _) => {
            mode::sense(cdb, opcode == op::MODE_SENSE_10, disk, state).map(reply)
        }
        (op::MODE_SELECT_6 | op::MODE_SELECT_10, _) => {
            let list = out.parameters(fields.length as usize)?;
            if list.len() < fields.length as usize {
                return Err(Sense::in_cdb(fields.length_at));
            }
            mode::select(cdb, opcode == op::MODE_SELECT_10, list, geometry, state)
        }
        (op::START_STOP_UNIT, _) => start_stop(cdb, state),
        (op::TEST_UNIT_READY, _) => state.check_ready().map(|()| Action::GOOD),
        (op::SEND_DIAGNOSTIC, _) => default_self_test(cdb),
        // A controller is the only initiator of its LUNs, so a reservation excludes no one.
        (op::RESERVE_10 | op::RELEASE_10, _) if fields.flags & THIRD_PARTY != 0 => {
            Err(Sense::in_cdb(FLAGS_AT))
        }
        (op::RESERVE_6 | op::RELEASE_6 | op::RESERVE_10 | op::RELEASE_10, _) => Ok(Action::GOOD),
        (op::PREVENT_ALLOW_REMOVAL, _) => Ok(Action::GOOD),

        (op::READ_CAPACITY_10, _) => Ok(Action::Reply(reports::short_capacity(geometry))),
        (op::READ_DEFECT_DATA_10, _) => Ok(reply(reports::no_defects(cdb.0[FLAGS_AT + 1], 4))),
        (op::READ_DEFECT_DATA_12, _) => Ok(reply(reports::no_defects(fields.flags, 8))),
        (op::SERVICE_ACTION_IN, op::READ_CAPACITY_16) => {
            Ok(reply(reports::long_capacity(geometry)))
        }
        (op::SERVICE_ACTION_IN, op::GET_LBA_STATUS) => {
            state.check_ready()?;
            reports::lba_status(fields.lba, fields.length, disk).map(reply)
        }
        (op::MAINTENANCE_IN, op::REPORT_OPCODES) => opcodes::report(cdb).map(reply),
        (op::MAINTENANCE_IN, op::REPORT_TASK_FUNCTIONS) => {
            Ok(reply(reports::TASK_FUNCTIONS.into()))
        }
        (op::SERVICE_ACTION_IN | op::MAINTENANCE_IN, _) => Err(Sense::in_cdb(FLAGS_AT)),
        _ => Err(Sense::INVALID_OPCODE),
    }
}

/// START STOP UNIT (SBC-3, 5.25). There is no medium to eject, and a power condition changes nothing.
fn start_stop(cdb: &Cdb, state: &mut State) -> Result<Action, Sense> {
    const FIELD_AT: usize = 4;
    const START: u8 = 1 << 0;
    const LOAD_EJECT: u8 = 1 << 1;
    const NO_FLUSH: u8 = 1 << 2;
    let field = cdb.0[FIELD_AT];
    let has_power_condition = field >> 4 != 0;
    if !has_power_condition && field & LOAD_EJECT != 0 {
        return Err(Sense::in_cdb(FIELD_AT));
    }
    state.set(Flag::Stopped, !has_power_condition && field & START == 0);
    Ok(if field & (START | NO_FLUSH) == 0 { Action::work(Work::default()) } else { Action::GOOD })
}

/// SEND DIAGNOSTIC (SPC-4, 6.42). The default self-test is the only diagnostic, and has no hardware
/// to find wrong.
fn default_self_test(cdb: &Cdb) -> Result<Action, Sense> {
    #[derive(FromBytes)]
    #[repr(C)]
    struct SendDiagnostic {
        opcode: u8,
        flags: u8,
        reserved: u8,
        list_length: U16,
    }
    let cdb: SendDiagnostic = cdb.view();
    match (cdb.flags >> 5, cdb.list_length.get()) {
        (0, 0) => Ok(Action::GOOD),
        (0, _) => Err(Sense::in_cdb(std::mem::offset_of!(SendDiagnostic, list_length))),
        _ => Err(Sense::in_cdb(FLAGS_AT)),
    }
}

/// A length of our own making, for a field that is wide enough for it.
fn length<T: TryFrom<usize> + Default>(len: usize) -> T {
    T::try_from(len).unwrap_or_default()
}
