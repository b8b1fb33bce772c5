//! `image import`.

use std::path::PathBuf;
use std::{fs, process};

use clap::Args;
use control_api::job::{JobId, JobState};
use control_api::methods::image::{
    self as api, BeginParams, BeginResult, Client, DiscardParams, FinishParams, Transfer,
};

use super::progress::Progress;
use super::source::{Source, Trust};
use super::upload::Upload;
use super::{Format, detach};
use crate::job::{self, Detach};
use crate::remote::Remote;
use crate::{Failure, print_outcome};

#[derive(Args, Debug)]
pub(crate) struct Import {
    /// The image
    file: PathBuf,
    /// The name of the new volume, and of its bdev
    name: String,
    /// The image's format, which is never guessed
    #[arg(long, short)]
    format: Format,
    /// The pool for the new volume, where there are several
    #[arg(long)]
    pool: Option<String>,
    /// Make a snapshot to clone volumes from, in place of a volume
    #[arg(long)]
    snapshot: bool,
    #[command(flatten)]
    trust: Trust,
    #[command(flatten)]
    detach: Detach,
}

impl Import {
    pub(super) fn run(self, remote: &Remote) -> Result<(), Failure> {
        let Self { file, name, format, pool, snapshot, trust, detach: Detach { detach } } = self;
        if detach && !detach::enter_background()? {
            return detach::spawn_copy();
        }
        let (source, progress) = (Source::open(&file, format, trust)?, Progress::start()?);
        let pid_namespace = fs::read_link("/proc/self/ns/pid").unwrap_or_default();
        let client = Some(Client { pid: process::id(), pid_namespace });
        let params = BeginParams { pool, name, size: source.size(), client };
        let BeginResult { transfer, size, job, .. } = remote.call(api::BEGIN_IMPORT, params)?;
        let id = job.ok_or("the daemon has made no job for the import; upgrade it")?;
        if detach {
            job::announce_start(remote, id)?;
        }
        let upload = Upload { remote, id, transfer, size, progress: &progress };
        let finished = upload.copy(&source).and_then(|()| {
            progress.reach(size, size)?;
            let params = FinishParams { transfer: upload.transfer.clone(), snapshot };
            Ok(upload.call(api::FINISH_IMPORT, &params, None)?)
        });
        let (transfer, was_interrupted) = (upload.transfer, progress.is_interrupted());
        drop(progress);
        match finished {
            Ok(outcome) => print_outcome(outcome, false),
            Err(error) => give_up(remote, id, transfer, error, was_interrupted),
        }
    }
}

/// Ends the job of an import that has met `error`, and waits for it to delete the staging volume.
fn give_up(
    remote: &Remote,
    id: JobId,
    Transfer { pool, name }: Transfer,
    error: Failure,
    was_interrupted: bool,
) -> Result<(), Failure> {
    let reason = (!was_interrupted).then(|| error.to_string());
    // If this fails, the job has ended already, or does once this process has.
    let _ = remote.call(api::DISCARD, DiscardParams { pool, name, error: reason });
    if job::status(remote, id).is_err() {
        return Err(error);
    }
    let job = job::wait(remote, id, Some(job::CLEAN_UP_TIMEOUT))?;
    match job.state {
        // Only the answer to the last call was lost.
        JobState::Done => job::announce(&job, "is done"),
        JobState::Cancelled if !was_interrupted => Err(job.failure().map_or(error, Failure::from)),
        _ => Err(error),
    }
}
