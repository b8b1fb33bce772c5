//! `image import` and `image export`. The image is parsed here and never in the daemon, so a
//! hostile one can reach only what this user can, and can cost only this process.
//!
//! `source`, `reader` and `qcow2` know images and nothing of the daemon. `upload` and `download`
//! move plain bytes to and from it through shared buffers, on the threads of `pipeline`.

mod detach;
mod download;
mod export;
mod import;
mod pipeline;
mod progress;
mod qcow2;
mod reader;
mod source;
mod upload;

use std::fmt::Display;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use clap::{Subcommand, ValueEnum};
use control_api::methods::image::{DISCARD, DiscardParams, Transfer};
use engine::topology::Problem;
use rpc::CallError;

use super::remote::{Remote, RemoteError};
use super::{Failure, complain};

/// How long, and how often, a call is repeated while the daemon restarts or is upgraded.
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Debug, Subcommand)]
pub(super) enum Image {
    /// Copy a raw or qcow2 image into a new volume
    Import(import::Import),
    /// Copy a volume, a snapshot or any other bdev into a new raw or qcow2 image
    Export(export::Export),
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Format {
    Raw,
    Qcow2,
}

impl Image {
    pub(super) fn run(self, remote: &Remote) -> Result<(), Failure> {
        match self {
            Self::Import(command) => command.run(remote),
            Self::Export(command) => command.run(remote),
        }
    }
}

fn fault(path: &Path, cause: impl Display, remedy: impl Display) -> Failure {
    Problem::new(format_args!("{path:?} {cause}"), remedy).message.into()
}

/// Makes a call of an export, and makes it again for as long as an upgrade is in the way.
fn through_upgrades<R>(mut call: impl FnMut() -> Result<R, RemoteError>) -> Result<R, RemoteError> {
    let (began, changing) = (Instant::now(), Problem::being_changed().message);
    loop {
        let outcome = call();
        let may_pass = match &outcome {
            Err(RemoteError::Refused(problems)) => problems.to_string().contains(&changing),
            Err(RemoteError::Call(_, CallError::Io(_) | CallError::Closed)) => true,
            _ => false,
        };
        if !may_pass || began.elapsed() > RETRY_TIMEOUT {
            return outcome;
        }
        thread::sleep(RETRY_INTERVAL);
    }
}

/// Deletes the staging volume of an export that is over.
fn discard(remote: &Remote, Transfer { pool, name }: &Transfer) {
    let params = DiscardParams { pool: pool.clone(), name: name.clone(), error: None };
    if through_upgrades(|| remote.call_with(DISCARD, &params, None)).is_err() {
        complain(
            "warning",
            &format!("if `lvol list` shows {name:?}, remove it with `lvol delete`"),
        );
    }
}
