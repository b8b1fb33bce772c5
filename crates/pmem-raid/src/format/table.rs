//! The contents of a superblock, apart from their layout.

use std::io;
use std::ops::Range;

use bdev::BlockSize;
use rustix::rand::{GetRandomFlags, getrandom};

use super::ranges::Ranges;
use super::regions::Regions;
use crate::geometry::{Geometry, Mask, bit};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    /// The member is read and written.
    InSync = 1,
    /// The member is written, and not yet read.
    Rebuilding = 2,
    /// The member was absent, and is taken back when it appears.
    Missing = 3,
    /// The member is taken back only on request.
    Failed = 4,
}

impl Condition {
    pub(crate) fn is_in_service(self) -> bool {
        matches!(self, Self::InSync | Self::Rebuilding)
    }
}

/// One member's place in the array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slot {
    /// Distinguishes the device that holds the slot from all that held it before.
    pub(crate) id: u64,
    pub(crate) condition: Condition,
    /// Below this row the device is right, except in changed regions.
    pub(crate) trusted: u64,
    /// Below this row a rebuild has durably written the device.
    pub(crate) cursor: u64,
    /// The device has seen this commit. A device that shows an earlier one is an old copy.
    pub(crate) seen: u64,
    /// The last commit that the device can have seen before it left.
    pub(crate) left: u64,
    /// Whether the device is a replica that was rebuilt whole since a scrub last found all in
    /// agreement. It was copied from one other replica, whose damage it repeats, so it has no vote
    /// in a scrub.
    pub(crate) is_unchecked_copy: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum ScrubMode {
    #[default]
    Off = 0,
    Check = 1,
    Repair = 2,
    /// The counts are those of a scrub that has ended.
    Ended = 3,
}

/// Which members the operator trusts, for rows in which the redundancy proves nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum TrustRule {
    #[default]
    None,
    /// These mirrors are right.
    Right(Mask),
    /// These members are wrong.
    Wrong(Mask),
    /// The data is right, and the parity is wrong.
    Data,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Scrub {
    pub(crate) mode: ScrubMode,
    /// Which members to trust. This is not stored, so a scrub goes on without it after a restart.
    pub(crate) trust_rule: TrustRule,
    /// The rows that the scrub has found to disagree, and has left so.
    pub(crate) disputed: Ranges,
    pub(crate) cursor: u64,
    pub(crate) mismatched: u64,
    pub(crate) corrected: u64,
    pub(crate) unreadable: u64,
}

impl Scrub {
    pub(crate) fn is_running(&self) -> bool {
        matches!(self.mode, ScrubMode::Check | ScrubMode::Repair)
    }
}

/// The state of an array. Writing it to every member in service is a *commit*.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Table {
    pub(crate) array: u128,
    /// Numbers the commits. 0 is that of an array whose creation has not finished.
    pub(crate) commit: u64,
    pub(crate) geometry: Geometry,
    pub(crate) block_size: BlockSize,
    pub(crate) slots: Vec<Slot>,
    /// From this row on, only rows that were written have their redundancy right.
    pub(crate) synced: u64,
    pub(crate) scrub: Scrub,
    /// Rows that were rebuilt from members that disagreed. The rebuilt member only repeats what it
    /// was given there, so it proves nothing.
    pub(crate) guessed: Ranges,
    pub(crate) changed: Regions,
    /// For replicas, how many must be in sync for a write to be acknowledged.
    pub(crate) quorum: Option<usize>,
    /// The last commit that is known to have reached a quorum.
    pub(crate) confirmed: u64,
    /// Whether the logs may hold wide intents or records of zeros. A program that does not know
    /// those would take them for damage and skip their recovery, so it must refuse the array.
    pub(crate) has_extended_log: bool,
}

/// A *run* lasts from one start of the array to the next. Replicas number the commits of each run
/// from a multiple of this.
pub(crate) const RUN: u64 = 1 << 32;

impl Table {
    pub(crate) fn slots_where(&self, test: impl Fn(Condition) -> bool) -> Mask {
        let slots = self.slots.iter().enumerate();
        slots.filter(|(_, slot)| test(slot.condition)).map(|(member, _)| bit(member)).sum()
    }

    pub(crate) fn in_sync(&self) -> Mask {
        self.slots_where(|condition| condition == Condition::InSync)
    }

    pub(crate) fn in_service(&self) -> Mask {
        self.slots_where(Condition::is_in_service)
    }

    pub(crate) fn unchecked_copies(&self) -> Mask {
        let slots = self.slots.iter().enumerate();
        slots.filter(|(_, slot)| slot.is_unchecked_copy).map(|(member, _)| bit(member)).sum()
    }

    pub(crate) fn slot_of(&self, id: u64) -> Option<usize> {
        self.slots.iter().position(|slot| slot.id == id)
    }

    /// Takes a member out of service.
    pub(crate) fn take_out(&mut self, member: usize, condition: Condition) {
        let slot = &mut self.slots[member];
        if slot.condition.is_in_service() {
            (slot.left, slot.cursor) = (self.commit, 0);
        }
        slot.condition = condition;
    }

    /// The first run of rows from `row` on that the rebuild of `member` has to copy.
    pub(crate) fn rows_to_rebuild(&self, member: usize, mut row: u64) -> Option<Range<u64>> {
        let (trusted, end) = (self.slots[member].trusted, self.geometry.rows[member]);
        while row < trusted && !self.changed.has(row) {
            row = self.changed.end_of(row).min(trusted);
        }
        let mut stop = row;
        while stop < trusted && self.changed.has(stop) {
            stop = self.changed.end_of(stop);
        }
        (row < end).then_some(row..if stop >= trusted { end } else { stop })
    }
}

pub(crate) fn random_id() -> io::Result<u64> {
    let mut id = [0; 8];
    getrandom(&mut id, GetRandomFlags::empty())?;
    Ok(u64::from_le_bytes(id))
}
