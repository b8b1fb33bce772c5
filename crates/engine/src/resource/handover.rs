//! What a running resource leaves to its successor in a new process.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use serde_json::Value as Json;

use crate::topology::Problem;

/// The state that an upgrade passes on. `docs/formats.md` lists it for each kind of resource.
#[derive(Debug, Default)]
pub struct HandoverState {
    /// Values that only the resource's kind reads.
    pub facts: Json,
    /// Open files and sockets.
    pub fds: Vec<OwnedFd>,
}

fn problem(error: io::Error) -> Problem {
    Problem::new(format_args!("cannot pass it on: {error}"), "raise the limit on open files")
}

impl HandoverState {
    /// A state with duplicates of `fds`, and no facts.
    pub fn of(fds: impl IntoIterator<Item = impl AsFd>) -> Result<Self, Problem> {
        let fds = fds.into_iter().map(|fd| fd.as_fd().try_clone_to_owned());
        Ok(Self { facts: Json::Null, fds: fds.collect::<io::Result<_>>().map_err(problem)? })
    }

    /// A duplicate of the first descriptor.
    pub fn fd(&self) -> Result<Option<OwnedFd>, Problem> {
        self.fds.first().map(OwnedFd::try_clone).transpose().map_err(problem)
    }
}
