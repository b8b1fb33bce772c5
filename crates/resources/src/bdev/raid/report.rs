//! An array in `status` and `raid status`. These types are the JSON.

use pmem_raid::{Array, Health, Level, MemberState, MemberStatus, Mismatch};
use serde::{Deserialize, Serialize};

#[derive(Debug, Deserialize, Serialize)]
pub struct ArrayReport {
    pub id: String,
    pub level: String,
    pub size: u64,
    pub stripe: u64,
    pub health: String,
    pub error: Option<String>,
    /// The transient error that it is waiting out.
    pub waits_for: Option<String>,
    /// Why every flush fails.
    pub flush_error: Option<String>,
    pub slots: usize,
    pub active: usize,
    pub write_quorum: Option<usize>,
    /// Whether it works on its members' mappings.
    pub direct: bool,
    pub members: Vec<MemberReport>,
    pub progress: Option<ProgressReport>,
    pub scrub: Option<ScrubReport>,
    #[serde(default)]
    pub mismatches: Vec<MismatchReport>,
    pub rebuilt_bytes: u64,
    pub local_accesses: u64,
    pub remote_accesses: u64,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct MemberReport {
    pub name: String,
    pub state: String,
    pub note: Option<String>,
    pub slot: Option<usize>,
    pub node: Option<u32>,
    pub read_errors: u64,
    pub repaired: u64,
    pub backlog_bytes: u64,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct ProgressReport {
    pub task: String,
    pub done_bytes: u64,
    pub total_bytes: u64,
    pub seconds_left: Option<u64>,
    pub error: Option<String>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct ScrubReport {
    pub running: bool,
    pub scanned_bytes: u64,
    pub mismatched: u64,
    pub corrected: u64,
    pub unreadable: u64,
}

/// A range of the array in which members disagree, and where that is on each of them.
#[derive(Debug, Deserialize, Serialize)]
pub struct MismatchReport {
    pub offset: u64,
    pub length: u64,
    pub members: Vec<String>,
    pub member_offset: u64,
    pub member_length: u64,
}

impl MismatchReport {
    fn of(mismatch: &Mismatch, members: &[MemberStatus]) -> Self {
        let Mismatch { bytes, member_bytes, slots, .. } = mismatch;
        let has_part = |it: &&MemberStatus| it.slot.is_some_and(|slot| slots.contains(&slot));
        Self {
            offset: bytes.start,
            length: bytes.end - bytes.start,
            members: members.iter().filter(has_part).map(|it| it.name.clone()).collect(),
            member_offset: member_bytes.start,
            member_length: member_bytes.end - member_bytes.start,
        }
    }
}

impl ArrayReport {
    pub(super) fn of(array: &Array) -> Self {
        let status = array.status();
        let mismatches = status.mismatches.iter().map(|it| MismatchReport::of(it, &status.members));
        let mismatches = mismatches.collect();
        let members = status.members.into_iter().map(|member| MemberReport {
            name: member.name,
            state: member.state.to_string(),
            note: member.note,
            slot: member.slot,
            node: member.node,
            read_errors: member.read_errors,
            repaired: member.repaired,
            backlog_bytes: member.backlog,
        });
        Self {
            id: format!("{:032x}", array.id()),
            level: status.level.to_string(),
            size: bdev::Bdev::info(array).size(),
            stripe: status.stripe,
            health: status.health.to_string(),
            error: status.problem,
            waits_for: status.waits_for.map(|error| error.to_string()),
            flush_error: status
                .flush_failure
                .filter(|_| !status.is_loss_inherited)
                .map(|error| error.to_string()),
            mismatches,
            slots: status.slots,
            active: status.active,
            write_quorum: status.write_quorum,
            direct: status.direct,
            members: members.collect(),
            progress: status.progress.map(|progress| ProgressReport {
                task: progress.task.to_string(),
                done_bytes: progress.done,
                total_bytes: progress.total,
                seconds_left: progress.time_left.map(|time| time.as_secs().saturating_add(1)),
                error: progress.problem,
            }),
            scrub: status.scrub.map(|scrub| ScrubReport {
                running: scrub.running,
                scanned_bytes: scrub.scanned,
                mismatched: scrub.mismatched,
                corrected: scrub.corrected,
                unreadable: scrub.unreadable,
            }),
            rebuilt_bytes: status.rebuilt,
            local_accesses: status.local_accesses,
            remote_accesses: status.remote_accesses,
        }
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        let Self { active, slots, health, .. } = self;
        let stopped = self.error.iter().map(|why| {
            format!("it has stopped, as {why}; correct that, then `set raid NAME --force`")
        });
        let mut lines: Vec<_> = stopped.collect();
        lines.extend(self.waits_for.iter().filter(|_| self.flush_error.is_none()).map(|why| {
            format!("requests wait, as {why}; it goes on by itself once its members work again")
        }));
        lines.extend(self.flush_error.iter().map(|why| {
            format!("every flush fails, as a member has lost writes ({why}); check the guest's data, then `set raid NAME --force`")
        }));
        if active < slots {
            lines.push(format!(
                "{health}, with {active} of {slots} members active; see `raid status`"
            ));
        }
        if *health == Health::BelowQuorum.to_string() {
            let remedy = "bring a replica back, or lower write_quorum";
            lines.push(format!("writes have no quorum, so they wait; {remedy}"));
        }
        let is_out = |member: &&MemberReport| {
            use MemberState::{Failed, Foreign, Lagging, Missing, Unreachable};
            let states = [Failed, Missing, Foreign, Lagging, Unreachable];
            active < slots && states.iter().any(|state| state.to_string() == member.state)
        };
        lines.extend(self.members.iter().filter(is_out).map(
            |MemberReport { name, state, note, .. }| {
                format!("{name:?} is {state}: {}", note.as_deref().unwrap_or("no more is known"))
            },
        ));
        let waits = self.progress.iter().filter_map(|progress| progress.error.as_ref());
        lines.extend(waits.map(|why| format!("the rebuild waits, as {why}")));
        if let Some(scrub) =
            self.scrub.as_ref().filter(|s| s.mismatched > s.corrected || s.unreadable > 0)
        {
            lines.push(format!(
                "its scrub left {} rows that disagree and {} that cannot be read; check the data",
                scrub.mismatched.saturating_sub(scrub.corrected),
                scrub.unreadable
            ));
        }
        if let Some(first) = self.mismatches.first() {
            let has_parity =
                [Level::Raid5, Level::Raid6].iter().any(|it| it.to_string() == self.level);
            let flags =
                if has_parity { "--trust-data or --distrust MEMBER" } else { "--trust MEMBER" };
            lines.push(format!(
                "its members disagree in {} ranges, the first at byte {}; `raid status` lists them. \
                 Find out which copy is right, then run `raid scrub` with {flags}",
                self.mismatches.len(),
                first.offset
            ));
        }
        lines
    }
}
