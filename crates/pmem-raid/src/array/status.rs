//! An array at one moment.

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
        /// Members that it cannot do without are full or out of reach, so some requests wait.
        Waiting = "waiting",
        /// It has lost more than it can do without, and fails every request.
        Stopped = "stopped",
    }
}

worded! {
    /// What a device is to its array.
    MemberState {
        /// It is read and written.
        Active = "active",
        /// It is written, and is being brought up to date.
        Rebuilding = "rebuilding",
        /// It has missed writes, and is about to catch up.
        Stale = "stale",
        /// A replica that no write waits for, and that is given what it has missed.
        Lagging = "lagging",
        /// It is out of reach, full, or a replica that has failed a request, and is tried again.
        Unreachable = "unreachable",
        /// It failed, or was failed, and stays out until it is added.
        Failed = "failed",
        /// It could not be opened.
        Missing = "missing",
        /// It waits for a free slot.
        Spare = "spare",
        /// Another device has its slot now.
        Replaced = "replaced",
        /// It holds something else, and is left alone.
        Foreign = "foreign",
    }
}

worded! {
    /// Work in the background.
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
    /// What is being done.
    pub task: Task,
    /// How much is done.
    pub done: u64,
    /// How much there is to do in all.
    pub total: u64,
    /// At the pace so far, once there is one.
    pub time_left: Option<Duration>,
    /// Why it cannot go on, if it cannot.
    pub problem: Option<String>,
}

/// What the running or the last scrub has found, in rows of 4 KiB on each member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ScrubReport {
    /// Whether it has yet to end.
    pub running: bool,
    /// The bytes of each member that it has covered.
    pub scanned: u64,
    /// Rows whose members disagreed.
    pub mismatched: u64,
    /// Those of them that it made agree.
    pub corrected: u64,
    /// Rows that could be neither read nor worked out.
    pub unreadable: u64,
}

/// A range in which members disagree, and are not known to be right or wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mismatch {
    /// The bytes of the array that take in all whose content is in doubt.
    pub bytes: Range<u64>,
    /// The bytes of each member.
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
    /// The name that it was given under.
    pub name: String,
    /// What it is to the array.
    pub state: MemberState,
    /// Why, if there is more to say.
    pub note: Option<String>,
    /// Its place among the members.
    pub slot: Option<usize>,
    /// Its NUMA node.
    pub node: Option<u32>,
    /// Rows that could not be read from it since it was opened or added.
    pub read_errors: u64,
    /// Those that were written again.
    pub repaired: u64,
    /// For a replica that is not active, the bytes that it is known to lack.
    pub backlog: u64,
}

/// An array at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// Its level.
    pub level: Level,
    /// Its stripe, in bytes.
    pub stripe: u64,
    /// How much of its redundancy it has.
    pub health: Health,
    /// Why it has stopped, if it has.
    pub problem: Option<String>,
    /// The transient error that it is [waiting](Health::Waiting) out.
    pub waits_for: Option<IoError>,
    /// What every flush gets, since writes were lost.
    pub flush_failure: Option<IoError>,
    /// Whether that loss is from before it was opened, so that only the next flush fails.
    pub is_loss_inherited: bool,
    /// How many members it was created with.
    pub slots: usize,
    /// How many are active.
    pub active: usize,
    /// How many must have a write, if they are replicas.
    pub write_quorum: Option<usize>,
    /// Whether requests work on the members' mappings directly.
    pub direct: bool,
    /// Every device that it was given, in that order.
    pub members: Vec<MemberStatus>,
    /// The work in the background.
    pub progress: Option<Progress>,
    /// The last scrub, if there has been one.
    pub scrub: Option<ScrubReport>,
    /// What the last scrub, or a rebuild, has left in disagreement. Of more than 32 ranges, the
    /// nearest are joined.
    pub mismatches: Vec<Mismatch>,
    /// The bytes of a member that rebuilds have copied since it was opened.
    pub rebuilt: u64,
    /// Transfers between a core and a member on the same NUMA node, since it was opened.
    pub local_accesses: u64,
    /// Those with a member on another. Neither counts a member whose node is unknown.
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
