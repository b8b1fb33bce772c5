//! virtio-scsi's structures (virtio 1.2, section 5.6).

use std::mem::offset_of;

use guest_mem::Scatter;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, big_endian};

use super::LunAddress;
use super::command::{Cdb, lun_field};

/// The feature bits (5.6.3).
pub(super) const F_HOTPLUG: u64 = 1 << 1;
pub(super) const F_CHANGE: u64 = 1 << 2;

/// The fixed queues (5.6.2). The request queues follow.
pub(super) const CONTROL_QUEUE: u16 = 0;
pub(super) const EVENT_QUEUE: u16 = 1;
pub(super) const FIXED_QUEUES: u16 = 2;

/// The room for a command, and for sense data after each [`Outcome`]. QEMU lets no driver change it.
pub(super) const CDB_SIZE: usize = 32;
pub(super) const SENSE_SIZE: usize = 96;

/// Where a command's data starts, in each direction.
pub(super) const DATA_OUT_AT: usize = offset_of!(Header, cdb) + CDB_SIZE;
pub(super) const DATA_IN_AT: usize = size_of::<Outcome>() + SENSE_SIZE;

/// The configuration space (5.6.4).
#[derive(Clone, Copy, Debug, Immutable, IntoBytes)]
#[repr(C)]
pub(super) struct Config {
    pub(super) num_queues: U32,
    pub(super) seg_max: U32,
    pub(super) max_sectors: U32,
    pub(super) cmd_per_lun: U32,
    pub(super) event_info_size: U32,
    pub(super) sense_size: U32,
    pub(super) cdb_size: U32,
    pub(super) max_channel: U16,
    pub(super) max_target: U16,
    pub(super) max_lun: U32,
}

/// A LUN's address (5.6.6.1): a 1, the target, and a single-level LUN.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(super) struct Nexus {
    one: u8,
    target: u8,
    lun: big_endian::U16,
    zeros: [u8; 4],
}

impl Nexus {
    /// The address, or `None` unless it uses peripheral or flat addressing, the two that drivers mix
    /// freely.
    #[inline(always)]
    pub(super) fn address(self) -> Option<LunAddress> {
        let field = self.lun.get();
        let address = LunAddress::new(self.target, field & !0x4000)?;
        (self.one == 1 && self.zeros == [0; 4]).then_some(address)
    }
}

impl From<LunAddress> for Nexus {
    fn from(address: LunAddress) -> Self {
        let lun = lun_field(address.lun()).into();
        Self { one: 1, target: address.target(), lun, zeros: [0; 4] }
    }
}

/// The header of every command (5.6.6), up to the part of its room that is never used.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(super) struct Header {
    pub(super) nexus: Nexus,
    pub(super) tag: U64,
    /// A device may take every task attribute for SIMPLE.
    attribute_priority_crn: [u8; 3],
    pub(super) cdb: Cdb,
}

impl Header {
    /// Reads the header field by field, since a copy of the whole stalls the loads of those that it
    /// misaligns.
    #[inline(always)]
    pub(super) fn read(from: &Scatter) -> Option<Self> {
        if from.len() < DATA_OUT_AT {
            return None;
        }
        Some(Self {
            nexus: from.read(offset_of!(Self, nexus)).ok()?,
            tag: from.read(offset_of!(Self, tag)).ok()?,
            attribute_priority_crn: [0; 3],
            cdb: from.read(offset_of!(Self, cdb)).ok()?,
        })
    }
}

/// How a command went (5.6.6).
#[derive(Clone, Copy, Debug, Immutable, IntoBytes)]
#[repr(C)]
pub(super) struct Outcome {
    pub(super) sense_len: U32,
    pub(super) residual: U32,
    pub(super) status_qualifier: U16,
    pub(super) status: Status,
    pub(super) response: Response,
}

impl Outcome {
    pub(super) const GOOD: Self = Self {
        sense_len: U32::ZERO,
        residual: U32::ZERO,
        status_qualifier: U16::ZERO,
        status: Status::Good,
        response: Response::Ok,
    };
}

/// A command's status (SAM-5, 5.3).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Immutable, IntoBytes)]
#[repr(u8)]
pub(super) enum Status {
    Good = 0x00,
    CheckCondition = 0x02,
    Busy = 0x08,
}

/// The transport's response (5.6.6 and 5.6.6.2). To a task management function, `Ok` is FUNCTION
/// COMPLETE.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Immutable, IntoBytes)]
#[repr(u8)]
pub(super) enum Response {
    Ok = 0,
    Overrun = 1,
    Aborted = 2,
    BadTarget = 3,
    Reset = 4,
    Busy = 5,
    Failure = 9,
    FunctionSucceeded = 10,
    FunctionRejected = 11,
    IncorrectLun = 12,
}

/// A task management function (5.6.6.2), whose answer is a [`Response`].
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes)]
#[repr(C)]
pub(super) struct TaskFunction {
    kind: U32,
    pub(super) subtype: U32,
    pub(super) nexus: Nexus,
    pub(super) tag: U64,
}

/// A query of, or subscription to, asynchronous notifications (5.6.6.2).
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes)]
#[repr(C)]
pub(super) struct Notification {
    kind: U32,
    pub(super) nexus: Nexus,
    requested: U32,
}

#[derive(Clone, Copy, Debug, Immutable, IntoBytes)]
#[repr(C)]
pub(super) struct NotificationReply {
    pub(super) supported: U32,
    pub(super) response: Response,
}

/// An event (5.6.6.3).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Immutable, IntoBytes)]
#[repr(C)]
pub(super) struct Event {
    pub(super) kind: U32,
    pub(super) nexus: Nexus,
    pub(super) reason: U32,
}
