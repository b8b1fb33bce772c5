//! The `lvol_*` methods and `fsck`.
//!
//! A volume is named by its own name or by that of its bdev. `pool` is needed only where several
//! pools have that name.

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::Method;
use crate::Outcome;

/// Lists volumes and snapshots.
pub const LIST: Method<ListParams, Vec<VolumeInfo>> = Method::new("lvol_list");
/// Takes snapshots of volumes of one pool, at one instant.
pub const SNAPSHOT: Method<SnapshotParams, Outcome> = Method::new("lvol_snapshot");
/// Makes a volume, and a bdev for it, that starts as a snapshot.
pub const CLONE: Method<CloneParams, Outcome> = Method::new("lvol_clone");
/// Gives a volume the data of a snapshot.
pub const REVERT: Method<RevertParams, Outcome> = Method::new("lvol_revert");
/// Gives a volume its own copy of all that it shares, as a job.
pub const INFLATE: Method<InflateParams, Outcome> = Method::new("lvol_inflate");
/// Renames a volume or snapshot.
pub const RENAME: Method<RenameParams, Outcome> = Method::new("lvol_rename");
/// Grows a volume.
pub const RESIZE: Method<ResizeParams, Outcome> = Method::new("lvol_resize");
/// Destroys a volume or snapshot, and removes its bdev.
pub const DELETE: Method<VolumeParams, Outcome> = Method::new("lvol_delete");
/// Checks the pool on a bdev that nothing runs on.
pub const FSCK: Method<FsckParams, FsckResult> = Method::new("fsck");

/// The parameters of [`LIST`].
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ListParams {
    /// The one pool to list, and not all.
    pub pool: Option<String>,
}

/// A volume or snapshot. Sizes are in bytes.
#[derive(Debug, Deserialize, Serialize)]
pub struct VolumeInfo {
    /// The volume's pool.
    pub pool: String,
    /// The volume's name in its pool.
    pub name: String,
    /// The volume's UUID.
    pub uuid: String,
    /// `thin`, `thick` or `snapshot`.
    pub kind: String,
    /// The volume's capacity.
    pub size: u64,
    /// The space of all the volume's clusters, also those that it shares.
    pub allocated: u64,
    /// The space that deleting the volume would free.
    pub exclusive: u64,
    /// The snapshot that the volume descends from.
    pub parent: Option<String>,
    /// The volume that a snapshot was taken of.
    pub source: Option<String>,
    /// When the volume was made, in seconds since 1970.
    pub created: u64,
    /// The bdev that stands for the volume.
    pub bdev: Option<String>,
    /// Whether anything has the volume open.
    pub in_use: bool,
    /// Whether writes to the volume wait for space.
    pub held: bool,
    /// What is wrong with the volume's metadata.
    pub damage: Option<String>,
}

/// The parameters of a method that only names a volume.
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct VolumeParams {
    /// The volume or snapshot.
    pub volume: String,
    /// The volume's pool.
    pub pool: Option<String>,
}

/// The parameters of [`SNAPSHOT`].
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct SnapshotParams {
    /// The snapshots to take.
    pub snapshots: Vec<NewSnapshot>,
    /// The volumes' pool.
    pub pool: Option<String>,
}

/// One snapshot to take.
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct NewSnapshot {
    /// The volume.
    pub volume: String,
    /// The snapshot's name.
    pub name: String,
}

/// The parameters of [`CLONE`].
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct CloneParams {
    /// The snapshot.
    pub snapshot: String,
    /// The name of the new volume, and of its bdev.
    pub name: String,
    /// Whether to reserve all of the new volume's space.
    #[serde(default)]
    pub thick: bool,
    /// The snapshot's pool.
    pub pool: Option<String>,
}

/// The parameters of [`REVERT`].
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct RevertParams {
    /// The volume, which loses what it holds now.
    pub volume: String,
    /// A snapshot of the volume, or of a relative.
    pub snapshot: String,
    /// The pool of both.
    pub pool: Option<String>,
}

/// The parameters of [`INFLATE`].
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct InflateParams {
    /// The volume or snapshot.
    pub volume: String,
    /// The volume's pool.
    pub pool: Option<String>,
    /// The most bytes to copy each second.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rate: Option<std::num::NonZeroU64>,
    /// Whether to answer once the job has started, and not once it is done.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub detach: bool,
}

/// The parameters of [`RENAME`].
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct RenameParams {
    /// The volume or snapshot.
    pub volume: String,
    /// The new name.
    pub name: String,
    /// The volume's pool.
    pub pool: Option<String>,
}

/// The parameters of [`RESIZE`].
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ResizeParams {
    /// The volume.
    pub volume: String,
    /// The new size, in any spelling that a topology's `size` key takes.
    pub size: Json,
    /// The volume's pool.
    pub pool: Option<String>,
}

/// The parameters of [`FSCK`].
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct FsckParams {
    /// The bdev that holds the pool.
    pub bdev: String,
}

/// The result of [`FSCK`].
#[derive(Debug, Deserialize, Serialize)]
pub struct FsckResult {
    /// The pool's UUID.
    pub uuid: String,
    /// The pool's capacity in bytes.
    pub size: u64,
    /// The bytes that volumes and snapshots have taken.
    pub used: u64,
    /// The number of volumes and snapshots.
    pub volumes: usize,
    /// What is wrong with the pool.
    pub problems: Vec<String>,
}
