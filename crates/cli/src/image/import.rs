//! `image import`.

use std::path::PathBuf;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, process, thread};

use clap::Args;
use control_api::job::{JobId, JobState};
use control_api::methods::Method;
use control_api::methods::image::{
    self as api, BeginParams, BeginResult, Client, DiscardParams, FinishParams, Transfer, WINDOW,
    WriteParams,
};
use resources::pool::image::pieces::encode;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::progress::Progress;
use super::source::{Source, Trust};
use super::{Format, detach};
use crate::job::{self, Detach};
use crate::remote::{Remote, RemoteError};
use crate::{Failure, print_outcome};

/// How often the daemon hears how far the import is, while that finds only zeros.
const REPORT_INTERVAL: Duration = Duration::from_millis(200);
/// How long, and how often, a call is repeated while the daemon restarts or is upgraded.
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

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
        let (mut source, progress) = (Source::open(&file, format, trust)?, Progress::start()?);
        let pid_namespace = fs::read_link("/proc/self/ns/pid").unwrap_or_default();
        let client = Some(Client { pid: process::id(), pid_namespace });
        let params = BeginParams { pool, name, size: source.size(), client };
        let BeginResult { transfer, size, job, .. } = remote.call(api::BEGIN_IMPORT, params)?;
        let id = job.ok_or("the daemon has made no job for the import; upgrade it")?;
        if detach {
            job::announce_start(remote, id)?;
        }
        let upload = Upload { remote, id, transfer, size, progress: &progress };
        let finished = copy(&mut source, &upload).and_then(|()| {
            let params = FinishParams { transfer: upload.transfer.clone(), snapshot };
            Ok(upload.call(api::FINISH_IMPORT, &params)?)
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

/// An import that the daemon has begun.
struct Upload<'a> {
    remote: &'a Remote,
    id: JobId,
    transfer: Transfer,
    /// The staging volume's size, which is the image's rounded up to whole blocks.
    size: u64,
    progress: &'a Progress,
}

impl Upload<'_> {
    /// Repeats a call until it succeeds or the job stops, which it does for any lasting error.
    fn call<P: Serialize, R: DeserializeOwned>(
        &self,
        method: Method<P, R>,
        params: &P,
    ) -> Result<R, RemoteError> {
        let began = Instant::now();
        loop {
            let error = match self.remote.call_by_ref(Method::<P, R>::new(method.name), params) {
                Err(error) => error,
                done => return done,
            };
            let goes_on = match job::status(self.remote, self.id) {
                Ok(job) => matches!(job.state, JobState::Running | JobState::Waiting),
                Err(error) => !matches!(error, RemoteError::Refused(_)),
            };
            if !goes_on || self.progress.is_interrupted() || began.elapsed() > RETRY_TIMEOUT {
                return Err(error);
            }
            thread::sleep(RETRY_INTERVAL);
        }
    }
}

/// One thread decompresses the next window while another waits for the daemon to write the last.
fn copy(source: &mut Source, upload: &Upload) -> Result<(), Failure> {
    let (size, progress) = (source.size(), upload.progress);
    let (windows, received) = mpsc::sync_channel::<WriteParams>(1);
    let write =
        move || received.into_iter().try_for_each(|params| upload.call(api::WRITE, &params));
    let mut read = |windows: mpsc::SyncSender<_>| -> Result<(), Failure> {
        let (mut offset, mut buffer, mut reported) = (0, vec![0; WINDOW], Instant::now());
        while offset < size {
            progress.reach(offset, size)?;
            let skipped = source.zeros_at(offset)? / WINDOW as u64 * WINDOW as u64;
            let mut pieces = Vec::new();
            if skipped == 0 {
                let length = usize::try_from(upload.size - offset).unwrap_or(WINDOW).min(WINDOW);
                source.read(offset, &mut buffer[..length])?;
                pieces = encode(offset, &buffer[..length]);
                offset += length as u64;
            }
            offset += skipped;
            if pieces.is_empty() && reported.elapsed() < REPORT_INTERVAL {
                continue;
            }
            let params =
                WriteParams { transfer: upload.transfer.clone(), pieces, position: Some(offset) };
            if windows.send(params).is_err() {
                // The writer has stopped, and reports why.
                break;
            }
            reported = Instant::now();
        }
        Ok(())
    };
    thread::scope(|scope| {
        let writer = thread::Builder::new().spawn_scoped(scope, write)?;
        // Dropping the sender is what ends the writer.
        let read = read(windows);
        writer.join().map_err(|_| "the thread that writes has failed")??;
        read.and_then(|()| progress.reach(size, size))
    })
}
