//! The status of an array, and the types that it is made of.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bdev::IoError;

use crate::Level;
use crate::format::table::{Condition, ScrubMode, Table};
use crate::geometry::{ROW_BYTES, bit};
use crate::manager::resync;
use crate::member::Device;
use crate::shared::{ListedMember, MemberRole, Shared};

/// Defines an enum whose variants are displayed as words.
macro_rules! worded {
    ($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$about])* $variant,)*
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$variant => $word,)*
                })
            }
        }
    };
}

worded! {
    /// How much of its redundancy an array has.
    Health {
        /// Every member is in sync.
        Healthy = "healthy",
        /// Every slot has a device, and some are not yet in sync.
        Rebuilding = "rebuilding",
        /// Some slot has no device.
        Degraded = "degraded",
        /// Too few replicas are current and in reach, so writes wait.
        BelowQuorum = "below-quorum",
        /// Members that the array cannot do without are full or out of reach, so some requests
        /// wait.
        Waiting = "waiting",
        /// The array has lost more members than it can do without, and fails every request.
        Stopped = "stopped",
    }
}

worded! {
    /// The state of one of an array's devices.
    MemberState {
        /// The member is read and written.
        Active = "active",
        /// The member is written, and is being brought up to date.
        Rebuilding = "rebuilding",
        /// The member has missed writes, and is about to catch up.
        Stale = "stale",
        /// A replica that is catching up. No write waits for it.
        Lagging = "lagging",
        /// The member is out of reach, full, or a replica that has failed a request. It is retried.
        Unreachable = "unreachable",
        /// The member failed, or was failed, and stays out until it is added.
        Failed = "failed",
        /// The device could not be opened.
        Missing = "missing",
        /// The device waits for a free slot.
        Spare = "spare",
        /// Another device has this device's slot now.
        Replaced = "replaced",
        /// The device holds something else, and is left alone.
        Foreign = "foreign",
    }
}

worded! {
    /// The kinds of work that an array does in the background.
    Task {
        /// Filling a new member.
        Rebuild = "rebuild",
        /// Copying what has changed to a member that has returned.
        CatchUp = "catch-up",
        /// Giving the unwritten rows of a new array their redundancy.
        Sync = "sync",
        /// Reading and comparing everything.
        Scrub = "scrub",
    }
}

/// How far a [`Task`] is, in bytes of one member.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The kind of work.
    pub task: Task,
    /// The bytes that are done.
    pub done: u64,
    /// The bytes of the whole task.
    pub total: u64,
    /// The time left at the speed so far, once that is known.
    pub time_left: Option<Duration>,
    /// Why the task is stuck, if it is.
    pub problem: Option<String>,
}

/// What the running or the last scrub has found, in rows of 4 KiB on each member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ScrubReport {
    /// Whether the scrub is still running.
    pub running: bool,
    /// The bytes of each member that the scrub has covered.
    pub scanned: u64,
    /// Rows whose members disagreed.
    pub mismatched: u64,
    /// Mismatched rows that the scrub repaired.
    pub corrected: u64,
    /// Rows that could be neither read nor reconstructed.
    pub unreadable: u64,
}

/// A range in which members disagree, and are not known to be right or wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mismatch {
    /// A byte range of the array that covers all the data in doubt.
    pub bytes: Range<u64>,
    /// The same rows as a byte range of each member.
    pub member_bytes: Range<u64>,
    /// The slots of the members that protect one another there.
    pub slots: Range<usize>,
}

impl Mismatch {
    fn all(table: &Table) -> Vec<Self> {
        let (geometry, mut ranges) = (&table.geometry, table.guessed.clone());
        ranges.merge(&table.scrub.disputed);
        let on_member = |row| geometry.data_start + row * ROW_BYTES;
        let mismatch = |(group, rows): (usize, Range<u64>)| {
            let last = geometry.array_offset(group, geometry.needed() - 1, rows.end - 1);
            Self {
                bytes: geometry.array_offset(group, 0, rows.start)..last + ROW_BYTES,
                member_bytes: on_member(rows.start)..on_member(rows.end),
                slots: group * geometry.width()..(group + 1) * geometry.width(),
            }
        };
        ranges.iter().map(mismatch).collect()
    }
}

/// One device of an array.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemberStatus {
    /// The name under which the device was given to the array.
    pub name: String,
    /// The device's state in the array.
    pub state: MemberState,
    /// The reason for the state, if there is one.
    pub note: Option<String>,
    /// The slot that the device holds or held.
    pub slot: Option<usize>,
    /// The device's NUMA node.
    pub node: Option<u32>,
    /// Rows that could not be read from the device since it was opened or added.
    pub read_errors: u64,
    /// Unreadable rows that were written again.
    pub repaired: u64,
    /// For a replica that is not active, the bytes that it is known to lack.
    pub backlog: u64,
}

/// The status of an array at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The RAID level.
    pub level: Level,
    /// The bytes that go to one member before the next.
    pub stripe: u64,
    /// How much of its redundancy the array has.
    pub health: Health,
    /// Why the array has stopped, if it has.
    pub problem: Option<String>,
    /// The transient error that the array is [waiting](Health::Waiting) out.
    pub waits_for: Option<IoError>,
    /// The error that every flush gets, because writes were lost.
    pub flush_failure: Option<IoError>,
    /// Whether the writes were lost before the array was opened, so that only the next flush fails.
    pub is_loss_inherited: bool,
    /// How many members the array was created with.
    pub slots: usize,
    /// How many members are active.
    pub active: usize,
    /// For replicas, how many must have a write before it is acknowledged.
    pub write_quorum: Option<usize>,
    /// Whether requests work on the members' mappings directly.
    pub direct: bool,
    /// Every device that the array was given, in that order.
    pub members: Vec<MemberStatus>,
    /// The rebuild, sync or scrub that is under way.
    pub progress: Option<Progress>,
    /// The last scrub, if there has been one.
    pub scrub: Option<ScrubReport>,
    /// What the last scrub, or a rebuild, has left in disagreement. Of more than 32 ranges, the
    /// nearest are joined.
    pub mismatches: Vec<Mismatch>,
    /// The bytes of a member that rebuilds have copied since the array was opened.
    pub rebuilt: u64,
    /// Transfers between a core and a member on the same NUMA node, since the array was opened.
    pub local_accesses: u64,
    /// Transfers with a member on another node. A member whose node is unknown is not counted.
    pub remote_accesses: u64,
}

fn is_lost(device: &Device) -> bool {
    device.is_doubtful.load(Relaxed) || !device.bdev.is_reachable()
}

pub(crate) fn state_of(listed: &ListedMember, table: &Table) -> MemberState {
    match listed.role {
        MemberRole::Serving(slot) if table.in_sync() & bit(slot) != 0 => MemberState::Active,
        MemberRole::Serving(_) => MemberState::Rebuilding,
        MemberRole::Returning(_) => MemberState::Stale,
        MemberRole::Away(_) if listed.device.as_ref().is_some_and(|it| is_lost(it)) => {
            MemberState::Unreachable
        }
        MemberRole::Away(_) => MemberState::Lagging,
        MemberRole::Failed(_) => MemberState::Failed,
        MemberRole::Spare { .. } => MemberState::Spare,
        MemberRole::Missing => MemberState::Missing,
        MemberRole::Replaced => MemberState::Replaced,
        MemberRole::Foreign => MemberState::Foreign,
    }
}

impl Status {
    pub(super) fn of(shared: &Shared) -> Self {
        let state = shared.state();
        let (table, geometry) = (state.table.clone(), &shared.geometry);
        let member = |listed: &ListedMember| {
            let device = listed.device.as_ref();
            let behind = listed.role.slot().filter(|&slot| table.in_sync() & bit(slot) == 0);
            let backlog = shared.replicas.as_ref().zip(behind);
            MemberStatus {
                backlog: backlog.map_or(0, |(replicas, slot)| replicas.backlogs[slot].size()),
                name: listed.name.clone(),
                state: state_of(listed, &table),
                note: Some(listed.note.clone()).filter(|note| !note.is_empty()),
                slot: listed.role.slot(),
                node: device.and_then(|device| device.node),
                read_errors: device.map_or(0, |device| device.read_errors.load(Relaxed)),
                repaired: device.map_or(0, |device| device.repaired.load(Relaxed)),
            }
        };
        let accesses = |kind: usize| {
            let open = state.handles.iter().map(|handle| handle.accesses()[kind]);
            state.past_accesses[kind] + open.sum::<u64>()
        };
        let current = state.progress.as_ref().filter(|(barrier, _)| *barrier == state.barrier);
        let mut status = Self {
            level: geometry.level,
            stripe: geometry.stripe,
            health: match () {
                () if state.stopped.is_some() => Health::Stopped,
                () if !state.has_quorum() => Health::BelowQuorum,
                () if state.stall().is_some() => Health::Waiting,
                () if table.in_service() != geometry.all() => Health::Degraded,
                () if table.slots_where(|c| c == Condition::Rebuilding) != 0 => Health::Rebuilding,
                () => Health::Healthy,
            },
            problem: state.stopped.clone(),
            waits_for: state.stall(),
            flush_failure: state.flush_failure,
            is_loss_inherited: state.is_loss_inherited,
            mismatches: Mismatch::all(&table),
            slots: geometry.members(),
            active: table.in_sync().count_ones() as usize,
            write_quorum: table.quorum,
            direct: state.view.is_direct,
            members: state.member_list.iter().map(member).collect(),
            progress: current.map(|(_, progress)| progress.clone()),
            scrub: (table.scrub.mode != ScrubMode::Off).then_some(ScrubReport {
                running: table.scrub.is_running(),
                scanned: table.scrub.cursor * ROW_BYTES,
                mismatched: table.scrub.mismatched,
                corrected: table.scrub.corrected,
                unreadable: table.scrub.unreadable,
            }),
            rebuilt: state.rebuilt,
            local_accesses: accesses(0),
            remote_accesses: accesses(1),
        };
        drop(state);
        if status.progress.is_none() && status.health != Health::Stopped {
            status.progress = resync::progress(&table);
        }
        status
    }
}
