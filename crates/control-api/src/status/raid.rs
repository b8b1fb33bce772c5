//! An array in `status` and `raid status`.

use serde::{Deserialize, Serialize};

use crate::measured;

measured! {
    /// A RAID array that runs.
    #[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
    pub struct ArrayStatus {
        /// The identity in the array's superblocks, in hexadecimal.
        pub id: String,
        /// The level, such as `raid5`.
        pub level: String,
        /// The array's capacity in bytes.
        pub size: u64,
        /// The bytes of a stripe on one member.
        pub stripe: u64,
        /// The array's condition, such as `healthy` or `degraded`.
        pub health: String,
        /// Why the array has stopped.
        pub error: Option<String>,
        /// The transient error that the array is waiting out.
        pub waits_for: Option<String>,
        /// Why every flush fails.
        pub flush_error: Option<String>,
        /// Members that the array should have.
        pub slots: usize => gauge("raid_slots"),
        /// Members of the array that are in service.
        pub active: usize => gauge("raid_active_members"),
        /// The members that must have a write before it completes.
        pub write_quorum: Option<usize>,
        /// Whether the array works on its members' mappings.
        pub direct: bool,
        /// The members and spares.
        pub members: Vec<MemberStatus> => each("member", |it: &MemberStatus| it.name.clone()),
        /// The rebuild or scrub that is running.
        pub progress: Option<TaskProgress> => nested(),
        /// The scrub that is running, or else the last one.
        pub scrub: Option<ScrubStatus> => nested(),
        /// The ranges in which members disagree.
        #[serde(default)]
        pub mismatches: Vec<Mismatch>,
        /// Bytes that rebuilds have written to the array's members.
        pub rebuilt_bytes: u64 => counter("raid_rebuilt_bytes_total"),
        /// Accesses to members on the NUMA node of the core that made them.
        pub local_accesses: u64,
        /// Accesses to members on another NUMA node.
        pub remote_accesses: u64,
        /// The job that `raid_add` or `raid_scrub` has started. Only their results have it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub job: Option<crate::job::JobId>,
    }
}

measured! {
    /// A member or spare of an array.
    #[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
    pub struct MemberStatus {
        /// The member's bdev.
        pub name: String,
        /// The member's condition, such as `active` or `rebuilding`.
        pub state: String,
        /// Why the member is in that state.
        pub note: Option<String>,
        /// The member's place in the array.
        pub slot: Option<usize>,
        /// The NUMA node of the member's memory.
        pub node: Option<u32>,
        /// Reads from the array's member that failed.
        pub read_errors: u64 => counter("raid_member_read_errors_total"),
        /// Failed reads that were repaired from the other members.
        pub repaired: u64,
        /// The bytes that a replica has yet to be sent.
        pub backlog_bytes: u64,
    }
}

measured! {
    /// How far a rebuild or scrub has come.
    #[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
    pub struct TaskProgress {
        /// The task, such as `rebuild` or `scrub`.
        pub task: String,
        /// Bytes that the array's current rebuild or scrub has covered.
        pub done_bytes: u64 => gauge("raid_task_done_bytes"),
        /// Bytes that the array's current rebuild or scrub must cover in all.
        pub total_bytes: u64 => gauge("raid_task_size_bytes"),
        /// The time left, once a rate is known.
        pub seconds_left: Option<u64>,
        /// Why the task waits.
        pub error: Option<String>,
    }
}

measured! {
    /// What a scrub has found.
    #[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
    pub struct ScrubStatus {
        /// Whether the scrub is still running.
        pub running: bool,
        /// The bytes that the scrub has compared.
        pub scanned_bytes: u64,
        /// Rows in which the array's latest scrub found that members disagree.
        pub mismatched: u64 => gauge("raid_scrub_mismatched_rows"),
        /// The rows that the scrub repaired.
        pub corrected: u64,
        /// The rows that the scrub could not read.
        pub unreadable: u64,
    }
}

/// A range of an array in which members disagree, in bytes.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Mismatch {
    /// Where the range starts in the array.
    pub offset: u64,
    /// The range's length in the array.
    pub length: u64,
    /// The members that hold a part of the range.
    pub members: Vec<String>,
    /// Where the range starts on each of those members.
    pub member_offset: u64,
    /// The range's length on each of those members.
    pub member_length: u64,
}
