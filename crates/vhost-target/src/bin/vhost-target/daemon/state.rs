//! The state directory: one daemon's saved topology, and the lock that makes it one daemon's.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::{CWD, FallocateFlags, RenameFlags, fallocate, renameat_with};
use serde_json::Value as Json;

use crate::topology::file::Source;
use crate::topology::{Topology, VERSION, rules};

const SAVED: &str = "topology.json";
const LOCK: &str = "lock";

/// By how much a file can grow while its filesystem is full.
const SPARE_BYTES: u64 = 16 << 10;

/// A killed daemon keeps its lock while the kernel frees its memory, and a restart may come sooner.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);
const LOCK_RETRY: Duration = Duration::from_millis(10);

#[derive(Debug, thiserror::Error)]
pub(crate) enum StateError {
    #[error(
        "cannot {0} {1:?}: {2}; check its permissions and free space, or give another --state-dir"
    )]
    Io(&'static str, PathBuf, io::Error),
    #[error(
        "the state directory {0:?} is in use by another daemon; \
         stop that one, or give another --state-dir"
    )]
    Locked(PathBuf),
    #[error(
        "the saved state {0:?} has version {1}, which is newer than this program; \
         use a newer vhost-target"
    )]
    Newer(PathBuf, u64),
    #[error("the saved state {0:?} is damaged; mend it, or move it away to start afresh:\n{1}")]
    Damaged(PathBuf, String),
}

fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> StateError {
    move |error| StateError::Io(action, path.to_owned(), error)
}

#[derive(Debug)]
pub(crate) struct StateDir {
    path: PathBuf,
    lock: File,
}

impl StateDir {
    /// Creates the directory if need be, and holds it until the process ends.
    pub(crate) fn lock(path: &Path) -> Result<Self, StateError> {
        create_durably(path).map_err(failed("create", path))?;
        let lock = private_file().open(path.join(LOCK)).map_err(failed("lock", path))?;
        let deadline = Instant::now() + LOCK_PATIENCE;
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(Self { path: path.to_owned(), lock }),
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                    thread::sleep(LOCK_RETRY)
                }
                Err(TryLockError::WouldBlock) => return Err(StateError::Locked(path.to_owned())),
                Err(TryLockError::Error(error)) => return Err(failed("lock", path)(error)),
            }
        }
    }

    /// With the lock that another daemon holds.
    pub(super) fn adopt(path: PathBuf, lock: OwnedFd) -> Self {
        Self { path, lock: lock.into() }
    }

    pub(super) fn as_fd(&self) -> BorrowedFd<'_> {
        self.lock.as_fd()
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// The saved topology, if one was ever saved.
    pub(crate) fn load(&self) -> Result<Option<Topology>, StateError> {
        Self::load_from(&self.path)
    }

    /// The same for a directory that is not held.
    pub(crate) fn load_from(folder: &Path) -> Result<Option<Topology>, StateError> {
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
        let topology = Topology::read(&json, None).map_err(located)?;
        rules::check(&topology).map_err(located)?;
        Ok(Some(topology))
    }

    /// Does all of saving that can run out of space, and leaves the saved state as it is.
    pub(crate) fn stage(&self, topology: &Topology) -> Result<Staged, StateError> {
        Staged::write(&self.path.join(SAVED), &topology.write())
    }
}

/// The next version of a file, as `NAME.new`, which is forgotten unless it is committed.
///
/// It is written over an earlier version, which is kept as `NAME.spare` for its space. So a full
/// filesystem cannot prevent the deletion that would make room.
pub(crate) struct Staged {
    path: PathBuf,
    new: PathBuf,
    len: u64,
}

impl Staged {
    pub(crate) fn write(path: &Path, json: &Json) -> Result<Self, StateError> {
        let (new, text) = (path.with_added_extension("new"), format!("{json:#}\n"));
        let staged = Self { path: path.to_owned(), new, len: text.len() as u64 };
        if is_plain_file(&staged.spare()) {
            // Without the spare, a new file is made.
            let _ = renameat_with(CWD, staged.spare(), CWD, &staged.new, RenameFlags::NOREPLACE);
        }
        let write = |mut file: File| {
            file.write_all(text.as_bytes())?;
            file.set_len(staged.len)?;
            file.sync_all()
        };
        private_file().open(&staged.new).and_then(write).map_err(failed("write", &staged.new))?;
        Ok(staged)
    }

    fn spare(&self) -> PathBuf {
        self.path.with_added_extension("spare")
    }

    /// Replaces the file in one step. After an error it is as before, as far as the disk allows.
    pub(crate) fn commit(self) -> Result<(), StateError> {
        let exchange = || renameat_with(CWD, &self.new, CWD, &self.path, RenameFlags::EXCHANGE);
        let is_exchanged = is_plain_file(&self.path) && exchange().is_ok();
        if !is_exchanged {
            fs::rename(&self.new, &self.path).map_err(failed("replace", &self.path))?;
        }
        let folder = self.path.parent().unwrap_or(&self.path);
        sync_folder(folder).map_err(failed("sync", folder)).inspect_err(|_| {
            if !is_exchanged || exchange().is_err() {
                tracing::error!("a refused change may remain in {:?}", self.path);
            }
        })
    }
}

impl Drop for Staged {
    /// If any of this fails, the next version is merely written as any file is.
    fn drop(&mut self) {
        let _ = match is_plain_file(&self.new) {
            true => fs::rename(&self.new, self.spare()),
            false => fs::remove_file(&self.new),
        };
        if let Ok(spare) = private_file().open(self.spare()) {
            let _ = fallocate(spare, FallocateFlags::KEEP_SIZE, 0, self.len + SPARE_BYTES);
        }
    }
}

/// Whether it is a regular file with no other name, which could be an operator's backup.
fn is_plain_file(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|file| file.is_file() && file.nlink() == 1)
}

fn private_file() -> fs::OpenOptions {
    let mut options = File::options();
    options.write(true).create(true).mode(0o600);
    options
}

/// A synced file is still lost with the power if the folder that holds it was never synced.
fn create_durably(path: &Path) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|folder| !folder.exists()).collect();
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    missing.into_iter().filter_map(Path::parent).try_for_each(sync_folder)
}

fn sync_folder(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}
