//! What a running resource passes to its counterpart in another process.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use serde_json::Value as Json;

use crate::topology::Problem;

/// A resource's state in an upgrade. `docs/formats.md` lists what it holds for each kind.
#[derive(Debug, Default)]
pub struct HandoverState {
    /// What can be said in JSON.
    pub facts: Json,
    /// Open files, sockets and shared memory.
    pub fds: Vec<OwnedFd>,
}

fn problem(error: io::Error) -> Problem {
    let cause = format!("cannot pass its descriptors on: {error}");
    Problem::new(cause, "raise the limit on open files")
}

impl HandoverState {
    /// Makes a state of duplicates of `fds`.
    pub fn of(fds: impl IntoIterator<Item = impl AsFd>) -> Result<Self, Problem> {
        let fds = fds.into_iter().map(|fd| fd.as_fd().try_clone_to_owned());
        Ok(Self { facts: Json::Null, fds: fds.collect::<io::Result<_>>().map_err(problem)? })
    }

    /// Duplicates the first descriptor, if there is one.
    pub fn fd(&self) -> Result<Option<OwnedFd>, Problem> {
        self.fds.first().map(OwnedFd::try_clone).transpose().map_err(problem)
    }

    /// Copies the facts, and duplicates the descriptors.
    pub fn try_clone(&self) -> Result<Self, Problem> {
        Ok(Self { facts: self.facts.clone(), ..Self::of(&self.fds)? })
    }

    /// Whether the state has neither facts nor descriptors.
    pub fn is_empty(&self) -> bool {
        self.facts.is_null() && self.fds.is_empty()
    }
}

impl From<Json> for HandoverState {
    fn from(facts: Json) -> Self {
        Self { facts, fds: Vec::new() }
    }
}
