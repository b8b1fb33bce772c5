//! `jobs.json` in the state directory, which `docs/formats.md` specifies.

use std::path::Path;
use std::time::SystemTime;
use std::{fs, io};

use control_api::job::{JobId, JobState};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::Progress;
use crate::topology::Problem;

pub(super) const NAME: &str = "jobs.json";
const VERSION: u32 = 1;

/// How a job ends.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase", tag = "state", content = "reason")]
pub(super) enum Outcome {
    Done,
    Failed(String),
    Cancelled(Option<String>),
}

impl Outcome {
    pub(super) fn state_and_reason(&self) -> (JobState, Option<String>) {
        match self {
            Self::Done => (JobState::Done, None),
            Self::Failed(reason) => (JobState::Failed, Some(reason.clone())),
            Self::Cancelled(reason) => (JobState::Cancelled, reason.clone()),
        }
    }
}

/// What is stored of one job.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct Record {
    pub(super) id: JobId,
    pub(super) kind: String,
    pub(super) section: String,
    pub(super) name: String,
    pub(super) subject: Option<String>,
    pub(super) rate_limit: Option<u64>,
    pub(super) progress: Progress,
    /// In seconds since 1970, as is `ended`.
    pub(super) started: u64,
    pub(super) ended: Option<u64>,
    /// With no `ended`, the outcome that the job has once it has cleaned up.
    pub(super) outcome: Option<Outcome>,
    /// The [`Job`](super::Job) itself, until it has ended.
    pub(super) data: Json,
}

#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct Saved {
    version: u32,
    pub(super) next_id: JobId,
    pub(super) jobs: Vec<Record>,
}

pub(super) fn seconds_since_1970() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

impl Saved {
    pub(super) fn new(next_id: JobId, jobs: Vec<Record>) -> Self {
        Self { version: VERSION, next_id, jobs }
    }

    /// Reads the file. One that cannot be used is moved aside, and keeps no daemon from starting.
    pub(super) fn load(path: &Path) -> Self {
        match fs::read(path).and_then(|bytes| Self::parse(&bytes)) {
            Ok(saved) => saved,
            Err(error) if error.kind() == io::ErrorKind::NotFound => Self::new(1, Vec::new()),
            Err(error) => {
                tracing::error!("cannot read {path:?}: {error}; start its jobs again");
                let _ = fs::rename(path, path.with_added_extension("damaged"));
                // No daemon has started a job each second since 1970, so no id is used twice.
                Self::new(seconds_since_1970(), Vec::new())
            }
        }
    }

    fn parse(bytes: &[u8]) -> io::Result<Self> {
        let saved: Self = serde_json::from_slice(bytes)?;
        if saved.version != VERSION {
            return Err(io::Error::other(format!("its version is {}", saved.version)));
        }
        let has_sound_ids =
            saved.next_id < 1 << 53 && saved.jobs.iter().all(|job| job.id < saved.next_id);
        has_sound_ids.then_some(saved).ok_or_else(|| io::Error::other("its ids are out of order"))
    }

    pub(super) fn write(&self, path: &Path) -> Result<(), Problem> {
        let text = format!("{:#}\n", serde_json::json!(self));
        let written = durable_file::Staged::write(path, text.as_bytes()).and_then(|it| it.commit());
        written.map_err(|error| {
            Problem::new(error, "check the state directory's permissions and free space")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_never_changes() {
        let text = include_str!("jobs-v1.json");
        let saved = Saved::parse(text.as_bytes()).unwrap();
        assert_eq!(serde_json::json!(saved), serde_json::from_str::<Json>(text).unwrap());
        let outcomes = Vec::from_iter(saved.jobs.iter().map(|job| job.outcome.clone()));
        let failed = Outcome::Failed("the command has gone".into());
        assert_eq!(
            outcomes,
            [Some(Outcome::Done), Some(failed), Some(Outcome::Cancelled(None)), None]
        );
        assert_eq!(saved.jobs[3].progress, Progress { done: 1 << 20, total: 1 << 30 });
    }
}
