//! Why a lease cannot be had.

use std::io;
use std::path::PathBuf;

use bdev::IoError;

/// Why a lease cannot be had. Each message follows the storage's name.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum Error {
    #[error("is in use by a daemon on host {host:?}; stop it there first")]
    InUse { host: String },
    #[error("is open already under this name; stop what has it first")]
    AlreadyOpen,
    #[error(
        "was opened as a local file on host {host:?} and not closed, so it may be in use there; \
         stop it there first"
    )]
    NotClosed { host: String },
    #[error("is older than this host last saw it, as a restored copy is; put the current one back")]
    Older,
    #[error("has a lease of version {0}, which is newer than this program; use a newer one")]
    Newer(u32),
    #[error("cannot have its lease read or written: {0}; check its storage")]
    Io(#[from] IoError),
    #[error("cannot have its record {path:?} opened: {cause}; check that file")]
    Record { path: PathBuf, cause: io::Error },
}
