//! An array in `status` and `raid status`. These types are the JSON.

use pmem_raid::{Array, Health, MemberState};
use serde::{Deserialize, Serialize};

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct ArrayReport {
    pub(crate) id: String,
    pub(crate) level: String,
    pub(crate) size: u64,
    pub(crate) stripe: u64,
    pub(crate) health: String,
    pub(crate) error: Option<String>,
    pub(crate) slots: usize,
    pub(crate) active: usize,
    pub(crate) write_quorum: Option<usize>,
    /// Whether it works on its members' mappings.
    pub(crate) direct: bool,
    pub(crate) members: Vec<MemberReport>,
    pub(crate) progress: Option<ProgressReport>,
    pub(crate) scrub: Option<ScrubReport>,
    pub(crate) rebuilt_bytes: u64,
    pub(crate) local_accesses: u64,
    pub(crate) remote_accesses: u64,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct MemberReport {
    pub(crate) name: String,
    pub(crate) state: String,
    pub(crate) note: Option<String>,
    pub(crate) slot: Option<usize>,
    pub(crate) node: Option<u32>,
    pub(crate) read_errors: u64,
    pub(crate) repaired: u64,
    pub(crate) backlog_bytes: u64,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct ProgressReport {
    pub(crate) task: String,
    pub(crate) done_bytes: u64,
    pub(crate) total_bytes: u64,
    pub(crate) seconds_left: Option<u64>,
    pub(crate) error: Option<String>,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct ScrubReport {
    pub(crate) running: bool,
    pub(crate) scanned_bytes: u64,
    pub(crate) mismatched: u64,
    pub(crate) corrected: u64,
    pub(crate) unreadable: u64,
}

impl ArrayReport {
    pub(super) fn of(array: &Array) -> Self {
        let status = array.status();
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
        if active < slots {
            lines.push(format!(
                "{health}, with {active} of {slots} members active; see `raid status`"
            ));
        }
        if *health == Health::BelowQuorum.to_string() {
            let remedy = "bring a replica back, or lower write_quorum";
            lines.push(format!("writes have no quorum, so they wait and then fail; {remedy}"));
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
        lines
    }
}
