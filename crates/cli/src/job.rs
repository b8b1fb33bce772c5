//! `job list`, `wait` and `cancel`, and the wait of every command that starts a job.

use std::thread;
use std::time::{Duration, Instant};

use clap::{Args, Subcommand};
use control_api::job::{JobId, JobInfo, JobState};
use control_api::methods::job::{self as api, JobParams};
use control_api::text::printable;
use engine::topology::size::Size;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;

use crate::args::Format;
use crate::remote::{Remote, RemoteError};
use crate::tables::{or_dash, table};
use crate::{Failure, print};

/// The time between two looks at a job doubles from the first of these to the second.
const POLL_INTERVALS: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(250));
/// How long a wait outlasts a daemon that does not answer, as in a restart.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long to wait for a job to clean up, which needs its storage.
pub(crate) const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(10);

/// The columns of `job list` and of the jobs in `top`.
pub(crate) const HEADINGS: [&str; 9] =
    ["JOB", "KIND", "TARGET", "STATE", "DONE", "SIZE", "SPEED", "LEFT", "NOTE"];

#[derive(Debug, Subcommand)]
pub(crate) enum Job {
    /// Show the jobs that are under way, and the last that have ended
    List(Format),
    /// Wait until a job has ended, and fail unless it is done
    Wait {
        /// The job's number
        id: JobId,
        #[command(flatten)]
        format: Format,
    },
    /// Stop a job
    Cancel {
        /// The job's number
        id: JobId,
    },
}

impl Job {
    pub(crate) fn run(self, remote: &Remote) -> Result<(), Failure> {
        match self {
            Self::List(format) => {
                let jobs = remote.report(api::LIST)?;
                print(&match (format.json, jobs.is_empty()) {
                    (true, _) => format!("{:#}\n", json!(jobs)),
                    (false, true) => "no jobs\n".to_owned(),
                    (false, false) => table(HEADINGS, jobs.iter().map(cells)),
                })
            }
            Self::Wait { id, format } => {
                // Only a daemon that has answered once is waited for.
                status(remote, id)?;
                let job = wait(remote, id, None)?;
                if format.json {
                    print(&format!("{:#}\n", json!(job)))?;
                } else if job.state == JobState::Done {
                    announce(&job, "is done")?;
                }
                succeeded(&job)
            }
            Self::Cancel { id } => {
                remote.call(api::CANCEL, JobParams { id })?;
                let job = wait(remote, id, Some(CLEAN_UP_TIMEOUT))?;
                match job.state {
                    JobState::Cancelled => announce(&job, "was cancelled"),
                    JobState::Done => {
                        Err(format!("{job} was done before it could be cancelled").into())
                    }
                    JobState::Failed => succeeded(&job),
                    _ => announce(&job, "is cancelled once it has cleaned up; see `job list`"),
                }
            }
        }
    }
}

/// The flag of a command that starts a job.
#[derive(Clone, Copy, Debug, Args)]
pub(crate) struct Detach {
    /// Return once the job has started, and do not wait for it
    #[arg(long)]
    pub(crate) detach: bool,
}

/// One job now.
pub(crate) fn status(remote: &Remote, id: JobId) -> Result<JobInfo, RemoteError> {
    remote.query(api::STATUS, JobParams { id })
}

/// Says that a job has started, for a command that does not wait for it.
pub(crate) fn announce_start(remote: &Remote, id: JobId) -> Result<(), Failure> {
    announce(&status(remote, id)?, "has started")
}

pub(crate) fn announce(job: &JobInfo, event: &str) -> Result<(), Failure> {
    print(&format!("{} {event}\n", printable(job)))
}

/// Waits for a job, and fails unless it is done.
pub(crate) fn follow(remote: &Remote, id: JobId) -> Result<(), Failure> {
    succeeded(&wait(remote, id, None)?)
}

fn succeeded(job: &JobInfo) -> Result<(), Failure> {
    job.failure().map_or(Ok(()), |failure| Err(failure.into()))
}

/// Shows a job's progress on a terminal, until it has ended or `timeout` has passed. Each look is
/// a call of its own, so the wait goes on through an upgrade or a restart.
pub(crate) fn wait(
    remote: &Remote,
    id: JobId,
    timeout: Option<Duration>,
) -> Result<JobInfo, Failure> {
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {msg}")?;
    let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
    let (began, mut answered, mut interval) = (Instant::now(), Instant::now(), POLL_INTERVALS.0);
    loop {
        match status(remote, id) {
            Ok(job) if job.state.has_ended() || timeout.is_some_and(|it| began.elapsed() > it) => {
                return Ok(job);
            }
            Ok(job) => {
                answered = Instant::now();
                draw(&bar, &job);
            }
            Err(error @ RemoteError::Refused(_)) => return Err(error.into()),
            Err(error) if answered.elapsed() > RECONNECT_TIMEOUT => {
                return Err(format!("{error}\njob {id} goes on once the daemon runs").into());
            }
            Err(_) => bar.set_message("waiting for the daemon"),
        }
        thread::sleep(interval);
        interval = (interval * 2).min(POLL_INTERVALS.1);
    }
}

fn draw(bar: &ProgressBar, job: &JobInfo) {
    let [_, _, _, state, done, size, speed, left, note] = cells(job);
    bar.set_prefix(format!("job {}", job.id));
    bar.update(|bar| {
        bar.set_len(job.total_bytes);
        bar.set_pos(job.done_bytes);
    });
    bar.set_message(match (job.seconds_left, &job.reason) {
        (Some(_), _) => format!("{done} of {size}, {speed}, {left} left"),
        (None, Some(_)) => format!("{done} of {size}, {state}: {}", printable(note)),
        (None, None) => format!("{done} of {size}"),
    });
}

/// A job's row under [`HEADINGS`].
pub(crate) fn cells(job: &JobInfo) -> [String; 9] {
    [
        job.id.to_string(),
        job.kind.clone(),
        job.target(),
        job.state.to_string(),
        format!("{}%", (job.percent * 10.0).floor() / 10.0),
        Size(job.total_bytes).rounded(),
        or_dash(job.bytes_per_second.map(|speed| Size(speed).rounded() + "/s")),
        or_dash(job.seconds_left.map(Duration::from_secs).map(humantime::format_duration)),
        or_dash(job.reason.as_ref()),
    ]
}
