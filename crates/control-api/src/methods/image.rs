//! The `image_*` methods, which move a disk's plain bytes in and out in bounded pieces.
//!
//! A call of [`WRITE`] or [`READ`] may come with a *shared buffer*: the descriptor of a memfd that is
//! sealed against shrinking. Without one, the bytes are in the messages.

use std::ops::Range;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Method;
use crate::Outcome;
use crate::job::JobId;

/// Makes a staging volume and a job for an import.
pub const BEGIN_IMPORT: Method<BeginParams, BeginResult> = Method::new("image_begin_import");
/// Writes to the staging volume of an import.
pub const WRITE: Method<WriteParams, ()> = Method::new("image_write");
/// Gives the staging volume of an import its name.
pub const FINISH_IMPORT: Method<FinishParams, Outcome> = Method::new("image_finish_import");
/// Finds or takes a view of a disk that does not change.
pub const BEGIN_EXPORT: Method<Transfer, BeginResult> = Method::new("image_begin_export");
/// Reads from the disk of an export.
pub const READ: Method<ReadParams, ReadResult> = Method::new("image_read");
/// Deletes the staging volume of a transfer.
pub const DISCARD: Method<DiscardParams, ()> = Method::new("image_discard");

/// The most bytes in a call with no shared buffer. In base64, they fit a message.
pub const MAX_INLINE: usize = 2 << 20;
/// The largest shared buffer, and the most bytes in a call that has one.
pub const MAX_SHARED: usize = 16 << 20;
/// The most pieces in one call.
pub const MAX_PIECES: usize = 1024;

/// The volume or bdev that is transferred.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Transfer {
    /// The volume's pool.
    pub pool: Option<String>,
    /// The name of the volume or bdev.
    pub name: String,
}

/// The parameters of [`BEGIN_IMPORT`].
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct BeginParams {
    /// The pool to import into, where there are several.
    pub pool: Option<String>,
    /// The name that the volume is to have.
    pub name: String,
    /// The image's size in bytes.
    pub size: u64,
    /// The process that imports. The job fails once that has ended, or a call of it has failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client: Option<Client>,
}

/// The process that drives an import.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Client {
    /// The process's id, in its own namespace.
    pub pid: u32,
    /// What the process's `/proc/self/ns/pid` links to.
    pub pid_namespace: PathBuf,
}

/// The result of [`BEGIN_IMPORT`] and [`BEGIN_EXPORT`].
#[derive(Debug, Deserialize, Serialize)]
pub struct BeginResult {
    /// The volume or bdev that the calls that follow are to name.
    pub transfer: Transfer,
    /// The disk's size in bytes.
    pub size: u64,
    /// Whether the volume was made for the transfer, and so is for [`DISCARD`].
    pub temporary: bool,
    /// The job of an import.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<JobId>,
}

/// The parameters of [`WRITE`].
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct WriteParams {
    /// The staging volume.
    pub transfer: Transfer,
    /// The data.
    pub pieces: Vec<Piece>,
    /// How far the client is in the image, if that is past the last piece.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub position: Option<u64>,
    /// Whether to flush the volume afterwards, which leaves less for [`FINISH_IMPORT`] to wait for.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub flush: bool,
}

/// The parameters of [`FINISH_IMPORT`].
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct FinishParams {
    /// The staging volume.
    pub transfer: Transfer,
    /// Whether to make a snapshot, and not a volume.
    #[serde(default)]
    pub snapshot: bool,
}

/// The parameters of [`DISCARD`].
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct DiscardParams {
    /// The staging volume's pool.
    pub pool: Option<String>,
    /// The staging volume.
    pub name: String,
    /// Why the import has failed. Without this, its job counts as cancelled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// The parameters of [`READ`].
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ReadParams {
    /// The disk.
    pub transfer: Transfer,
    /// The first byte to read.
    pub offset: u64,
}

/// The result of [`READ`].
#[derive(Debug, Deserialize, Serialize)]
pub struct ReadResult {
    /// The data before `next`. What the pieces leave out is zeros.
    pub pieces: Vec<Piece>,
    /// The offset for the next call.
    pub next: u64,
}

/// A run of a disk's bytes. It has either `data` or `shared`.
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Piece {
    /// Where the bytes lie on the disk.
    pub offset: u64,
    /// The bytes, in base64.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data: Option<String>,
    /// Where the bytes lie in the call's shared buffer, as `start` and `end`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared: Option<Range<usize>>,
}
