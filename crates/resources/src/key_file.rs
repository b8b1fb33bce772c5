//! Files that hold secrets. A spec names one and never holds what is in it.

use std::fmt::Display;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::{Access, Mode, OFlags};
use rustix::process::{DumpableBehavior, geteuid, set_dumpable_behavior};
use zeroize::Zeroizing;

use engine::topology::Problem;
use engine::topology::host::denial;

/// cryptsetup's limit.
const MAX_MIB: usize = 8;

/// From here on the process leaves no core dump, and its user's debuggers cannot attach.
pub(super) fn guard_secrets() {
    if let Err(errno) = set_dumpable_behavior(DumpableBehavior::NotDumpable) {
        tracing::warn!("cannot keep keys out of core dumps: {errno}");
    }
}

#[derive(Clone, Copy)]
pub(crate) struct KeyFile<'a> {
    /// The key of the spec that holds the path.
    pub key: &'static str,
    pub path: &'a Path,
}

impl KeyFile<'_> {
    pub(crate) fn problem(self, cause: impl Display, remedy: impl Display) -> Problem {
        Problem::new(format_args!("{:?} {cause}", self.path), remedy).under(self.key)
    }

    fn unreadable(self, error: &io::Error) -> Problem {
        match error.kind() {
            io::ErrorKind::NotFound => self.problem("does not exist", "correct the path").passing(),
            _ => self.denied(error),
        }
    }

    fn denied(self, why: impl Display) -> Problem {
        self.problem(format_args!("cannot be read: {why}"), "give the daemon's user access to it")
            .passing()
    }

    /// The length of a regular file. A pipe would not do: the file is read again at each start.
    fn length(self, found: io::Result<Metadata>) -> Result<usize, Problem> {
        let file = found.map_err(|error| self.unreadable(&error))?;
        match usize::try_from(file.len()) {
            _ if !file.is_file() => Err(self.problem("is no regular file", "correct the path")),
            Ok(0) => Err(self.problem("is empty", "put the key in it").passing()),
            Ok(len) if len <= MAX_MIB << 20 => Ok(len),
            _ => Err(self.problem(format_args!("is over {MAX_MIB} MiB"), "correct the path")),
        }
    }

    /// The file's length in bytes, without opening it.
    pub(crate) fn preflight(self) -> Result<usize, Problem> {
        let len = self.length(fs::metadata(self.path))?;
        denial(self.path, Access::READ_OK).map_or(Ok(len), |why| Err(self.denied(why)))
    }

    /// Warns if other users can read the file. Its group may, where that could be the daemon's way
    /// in.
    pub(crate) fn exposure(self) -> Option<Problem> {
        let file = fs::metadata(self.path).ok()?;
        let mode = Mode::from_bits_truncate(file.mode());
        let remedy = match mode {
            _ if mode.contains(Mode::RGRP) && file.uid() == geteuid().as_raw() => "chmod go=",
            _ if mode.contains(Mode::ROTH) => "chmod o=",
            _ => return None,
        };
        Some(self.problem("can be read by other users", format_args!("run `{remedy}` on it")))
    }

    pub(crate) fn read(self) -> Result<Zeroizing<Vec<u8>>, Problem> {
        guard_secrets();
        let opened = File::options()
            .read(true)
            .custom_flags(OFlags::NONBLOCK.bits().cast_signed())
            .open(self.path);
        let mut file = opened.map_err(|error| self.unreadable(&error))?;
        // The buffer has its final size, since growing would leave a copy behind.
        let mut secret = Zeroizing::new(vec![0; self.length(file.metadata())?]);
        file.read_exact(&mut secret).map_err(|error| self.unreadable(&error))?;
        Ok(secret)
    }
}
