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

use clap::{Subcommand, ValueEnum};
use control_api::methods::image::{DISCARD, DiscardParams, Transfer};
use engine::topology::Problem;

use super::remote::Remote;
use super::{Failure, complain};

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

/// Deletes the staging volume of an export that is over.
fn discard(remote: &Remote, Transfer { pool, name }: &Transfer) {
    let params = DiscardParams { pool: pool.clone(), name: name.clone(), error: None };
    if remote.call(DISCARD, params).is_err() {
        complain(
            "warning",
            &format!("if `lvol list` shows {name:?}, remove it with `lvol delete`"),
        );
    }
}
