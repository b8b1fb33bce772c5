//! The `job_*` methods.

use serde::{Deserialize, Serialize};

use super::{Method, NoParams};
use crate::job::{JobId, JobInfo};

/// Lists the jobs that are under way, and the last that have ended.
pub const LIST: Method<NoParams, Vec<JobInfo>> = Method::new("job_list");
/// Reports one job.
pub const STATUS: Method<JobParams, JobInfo> = Method::new("job_status");
/// Reports one job once it has ended, in whatever way.
pub const WAIT: Method<JobParams, JobInfo> = Method::new("job_wait");
/// Has a job stop, and does not wait for that.
pub const CANCEL: Method<JobParams, JobInfo> = Method::new("job_cancel");

/// The parameters of a method that names a job.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct JobParams {
    /// The job's number.
    pub id: JobId,
}
