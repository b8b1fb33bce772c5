//! Jobs: long work, and how far it is.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::measured;

/// The number of a job. It lasts across restarts and upgrades, and no other job ever has it.
pub type JobId = u64;

/// Where a job stands. The last three states are final.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum JobState {
    /// The job is making progress.
    Running,
    /// The job cannot go on now, and does so by itself when it can.
    Waiting,
    /// The job was cancelled or has failed, and is cleaning up.
    Stopping,
    /// The job has done all its work.
    Done,
    /// The job has met an error that does not pass.
    Failed,
    /// The job was cancelled, or what it worked on was deleted.
    Cancelled,
}

impl JobState {
    /// Whether the job is over.
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Done | Self::Failed | Self::Cancelled)
    }
}

impl Display for JobState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

measured! {
    /// One job at one moment.
    #[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
    pub struct JobInfo {
        /// The job's number.
        pub id: JobId,
        /// The kind of job, such as `inflate` or `scrub`.
        pub kind: String,
        /// The resource that the job works on, such as `pool.main`.
        pub resource: String,
        /// The part of the resource that the job works on, such as a volume or a member.
        pub subject: Option<String>,
        /// Where the job stands.
        pub state: JobState,
        /// Why the job waits, has failed or was cancelled.
        pub reason: Option<String>,
        /// The bytes that the job has done.
        pub done_bytes: u64 => gauge("job_done_bytes"),
        /// The bytes of the whole job, which may change while it runs.
        pub total_bytes: u64 => gauge("job_total_bytes"),
        /// The share of the job that is done, from 0 to 100.
        pub percent: f64 => gauge("job_progress_percent"),
        /// The job's speed over the last seconds, while it runs.
        pub bytes_per_second: Option<u64> => gauge("job_bytes_per_second"),
        /// The seconds that the job has left at its speed, rounded up.
        pub seconds_left: Option<u64> => gauge("job_seconds_left"),
        /// The most bytes a second that the job was told to do.
        pub rate_limit: Option<u64>,
        /// When the job started, in seconds since 1970.
        pub started: u64,
        /// When the job ended, in seconds since 1970.
        pub ended: Option<u64>,
    }
}

impl JobInfo {
    /// What the job works on, for people: `pool.main/root`, or `bdev.array`.
    pub fn target(&self) -> String {
        match &self.subject {
            Some(subject) => format!("{}/{subject}", self.resource),
            None => self.resource.clone(),
        }
    }

    /// Says that the job failed or was cancelled, and why, if that is so.
    pub fn failure(&self) -> Option<String> {
        let verb = match self.state {
            JobState::Failed => "has failed",
            JobState::Cancelled => "was cancelled",
            _ => return None,
        };
        let reason = self.reason.as_ref().map(|reason| format!(": {reason}"));
        Some(format!("{self} {verb}{}", reason.unwrap_or_default()))
    }
}

impl Display for JobInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "job {} ({} of {})", self.id, self.kind, self.target())
    }
}
