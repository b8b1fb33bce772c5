//! What a running resource leaves to its successor in a new process.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};

use serde_json::Value as Json;
use zeroize::Zeroizing;

use crate::topology::Problem;

/// It fits any pipe.
const MAX_SECRET: usize = 512;

/// What it holds for each kind of resource is listed in `docs/formats.md`.
#[derive(Debug, Default)]
pub(crate) struct Legacy {
    pub(crate) facts: Json,
    pub(crate) fds: Vec<OwnedFd>,
}

fn problem(error: io::Error) -> Problem {
    Problem::new(format_args!("cannot pass it on: {error}"), "raise the limit on open files")
}

impl Legacy {
    pub(crate) fn of(fds: impl IntoIterator<Item = impl AsFd>) -> Result<Self, Problem> {
        let fds = fds.into_iter().map(|fd| fd.as_fd().try_clone_to_owned());
        Ok(Self { facts: Json::Null, fds: fds.collect::<io::Result<_>>().map_err(problem)? })
    }

    /// In a pipe, so that no buffer of a message holds a copy.
    pub(crate) fn of_secret(secret: &[u8]) -> Result<Self, Problem> {
        let (reader, mut writer) = io::pipe().map_err(problem)?;
        writer.write_all(secret).map_err(problem)?;
        Self::of([reader])
    }

    /// Its first descriptor.
    pub(crate) fn fd(&self) -> Result<Option<OwnedFd>, Problem> {
        self.fds.first().map(OwnedFd::try_clone).transpose().map_err(problem)
    }

    /// It can be read once.
    pub(crate) fn secret(&self) -> Result<Option<Zeroizing<Vec<u8>>>, Problem> {
        let Some(mut reader) = self.fd()?.map(io::PipeReader::from) else { return Ok(None) };
        super::key_file::guard_secrets();
        let mut secret = Zeroizing::new(vec![0; MAX_SECRET]);
        let len = reader.read(&mut secret).map_err(problem)?;
        secret.truncate(len);
        Ok(Some(secret))
    }
}
