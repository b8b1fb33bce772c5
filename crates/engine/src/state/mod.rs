//! The state directory: one daemon's saved topology, and the lock that makes it one daemon's.

mod pins;
mod saved;

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

pub use self::pins::Pins;
pub(crate) use self::saved::{Delta, JsonText, SavedTopology};
use crate::Registry;
use crate::topology::file::Source;
use crate::topology::{Topology, VERSION, rules};

const SAVED: &str = "topology.json";
const LOCK: &str = "lock";

/// Why the state directory cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum StateError {
    /// An action on a path has failed.
    #[error(
        "cannot {0} {1:?}: {2}; check its permissions and free space, or give another --state-dir"
    )]
    Io(&'static str, PathBuf, io::Error),
    /// Another daemon has the directory.
    #[error(
        "the state directory {0:?} is in use by another daemon; \
         stop that one, or give another --state-dir"
    )]
    Locked(PathBuf),
    /// A file has a version that this build cannot read.
    #[error(
        "the saved state {0:?} has version {1}, which is newer than this program; \
         use a newer vhost-target"
    )]
    Newer(PathBuf, u64),
    /// A file cannot be parsed.
    #[error("the saved state {0:?} is damaged; repair it, or move it away to start afresh:\n{1}")]
    Damaged(PathBuf, String),
}

impl From<durable_file::Error> for StateError {
    fn from(error: durable_file::Error) -> Self {
        Self::Io(error.action, error.path, error.cause)
    }
}

fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> StateError {
    move |error| StateError::Io(action, path.to_owned(), error)
}

/// A state directory that this process has locked.
#[derive(Debug)]
pub struct StateDir {
    path: PathBuf,
    lock: File,
}

impl StateDir {
    /// Creates the directory if need be, and holds it until the process ends.
    pub fn lock(path: &Path) -> Result<Self, StateError> {
        durable_file::create_folder(path).map_err(|error| failed("create", path)(error.cause))?;
        let opened = File::options().append(true).create(true).mode(0o600).open(path.join(LOCK));
        // A directory that has become read-only still has a topology to serve.
        let opened = opened.or_else(|error| match error.kind() {
            io::ErrorKind::ReadOnlyFilesystem => File::open(path.join(LOCK)).map_err(|_| error),
            _ => Err(error),
        });
        let lock = opened.map_err(failed("lock", path))?;
        // A killed daemon keeps its lock while the kernel frees its memory.
        match durable_file::lock(&lock, durable_file::LOCK_TIMEOUT) {
            Ok(()) => Ok(Self { path: path.to_owned(), lock }),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                Err(StateError::Locked(path.to_owned()))
            }
            Err(error) => Err(failed("lock", path)(error)),
        }
    }

    /// Takes over a directory with the lock that another daemon holds.
    pub fn adopt(path: PathBuf, lock: OwnedFd) -> Self {
        Self { path, lock: lock.into() }
    }

    /// The lock, for a successor.
    pub fn as_fd(&self) -> BorrowedFd<'_> {
        self.lock.as_fd()
    }

    /// The directory.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn topology_file(&self) -> PathBuf {
        self.path.join(SAVED)
    }

    /// The saved topology, if one was ever saved.
    pub fn load(&self, registry: &Registry) -> Result<Option<Topology>, StateError> {
        Self::load_from(&self.path, registry)
    }

    /// The saved topology of a directory that this process has not locked.
    pub fn load_from(folder: &Path, registry: &Registry) -> Result<Option<Topology>, StateError> {
        let path = folder.join(SAVED);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && !path.is_symlink() => {
                return Ok(None);
            }
            read => read.map_err(failed("read", &path))?,
        };
        let damaged = |why: &dyn ToString| StateError::Damaged(path.clone(), why.to_string());
        let (json, source) = Source::parse(&path, &bytes).map_err(|error| damaged(&error))?;
        match json["version"].as_u64() {
            Some(newer) if newer > VERSION => return Err(StateError::Newer(path, newer)),
            None => return Err(damaged(&"it has no version")),
            Some(_) => {}
        }
        let located = |problems| damaged(&source.locate(problems));
        let topology = Topology::read(registry, &json, None).map_err(located)?;
        rules::check(registry, &topology).map_err(located)?;
        Ok(Some(topology))
    }
}
