//! Small files that survive a crash or a power cut.
//!
//! A file is never changed in place. Its next version is written beside it and synced, then
//! renamed over it, and then the folder is synced. A reader sees one whole version or the other.
//!
//! | To | Use |
//! |---|---|
//! | Replace or make a file | [`replace`] |
//! | Make a file that must not exist yet | [`create`] |
//! | Write now and commit later, even on a full filesystem | [`Staged`] |
//! | Give a file that the caller wrote its final name | [`publish`] |
//! | Remove a file or make a folder, durably | [`remove`], [`create_folder`] |
//! | Lock a file that a dying process may still hold | [`lock`], [`retry`] |
//! | Tell whether the page cache has survived since a record was made | [`boot_id`] |
//!
//! Files and folders are made private to their owner. The next version of `NAME` is `NAME.new`,
//! so a crash leaves at most one stray file, and callers must not write one path concurrently.
//!
//! ```
//! # fn main() -> std::io::Result<()> {
//! # let folder = tempfile::tempdir()?;
//! let path = folder.path().join("state.json");
//! durable_file::replace(&path, b"1")?;
//!
//! let staged = durable_file::Staged::write(&path, b"2")?;
//! assert_eq!(std::fs::read(&path)?, b"1");
//! staged.commit()?;
//! assert_eq!(std::fs::read(&path)?, b"2");
//! # Ok(()) }
//! ```

#![forbid(unsafe_code)]

mod lock;
mod replace;
mod staged;

use std::path::{Path, PathBuf};
use std::{fs, io};

pub use lock::{LOCK_TIMEOUT, lock, retry};
pub use replace::{Existing, create, create_folder, publish, remove, replace, sync_parent};
pub use staged::Staged;

/// A step that failed. It converts to an [`io::Error`] of the same kind.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {path:?}: {cause}")]
pub struct Error {
    /// The step, as a verb: "write", "replace", "sync" and so on.
    pub action: &'static str,
    /// The file or folder on which the step failed.
    pub path: PathBuf,
    /// The system's error.
    pub cause: io::Error,
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.cause.kind(), error)
    }
}

fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error { action, path: path.to_owned(), cause }
}

/// The UUID that the kernel chose for this boot, as text with no newline.
pub fn boot_id() -> Result<String, Error> {
    boot_id_line().map(|line| line.trim().to_owned())
}

/// [`boot_id`] with the kernel's newline, for the stored formats that hold a checksum of the line.
pub fn boot_id_line() -> Result<String, Error> {
    let path = Path::new("/proc/sys/kernel/random/boot_id");
    fs::read_to_string(path).map_err(failed("read", path))
}
