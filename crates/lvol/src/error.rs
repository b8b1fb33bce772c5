//! Why a pool cannot be opened or changed.

use std::io;
use std::path::PathBuf;

use bdev::IoError;

/// Why a pool cannot be opened or changed. Except after [`Deferred`](Self::Deferred), nothing that a
/// volume holds has changed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum Error {
    #[error("cannot {action} the pool's base: {cause}; check the storage under it")]
    #[non_exhaustive]
    Io { action: &'static str, cause: IoError },
    #[error("cannot start work on the pool: {0}; check the limits on threads, files and memory")]
    Start(#[source] io::Error),
    #[error("cannot keep the pool's journal in {path:?}: {cause}; check its access and free space")]
    #[non_exhaustive]
    Journal { path: PathBuf, cause: io::Error },
    #[error("the base is read-only, and a pool has to write; make it writable")]
    ReadOnlyBase,
    #[error("the base is blank and holds no pool; check that it is the right one")]
    Blank,
    #[error("the base holds {0}, which is left untouched; use a blank base")]
    Occupied(&'static str),
    #[error("the pool's {0} is damaged in both copies; restore the base from a backup")]
    PoolDamaged(&'static str),
    #[error(
        "the pool has format version {version} with features {features:#x}, which this release \
         does not know; use a later one"
    )]
    #[non_exhaustive]
    Unsupported { version: u32, features: u64 },
    #[error("the pool has {needed} bytes but its base only {actual}; give the base its old size")]
    #[non_exhaustive]
    BaseShrunk { needed: u64, actual: u64 },
    #[error("the pool has {0}-byte blocks, but its base has larger ones; use that block size")]
    BlockSize(u32),
    #[error("a cluster size of {0} is not supported; use a power of two from 16 KiB to 64 MiB")]
    ClusterSize(u64),
    #[error("the base is too small for a pool; give it {0} bytes, or use smaller clusters")]
    BaseTooSmall(u64),
    #[error("a volume's name needs 1 to 255 bytes and no control character; choose another")]
    BadName,
    #[error("the pool already has a volume {0:?}; choose another name")]
    NameTaken(String),
    #[error("the pool has no volume {0:?}; list its volumes to see their names")]
    NoSuchVolume(String),
    #[error("a volume cannot have {size} bytes; use a multiple of {block}, up to {most}")]
    #[non_exhaustive]
    BadSize { size: u64, block: u32, most: u64 },
    #[error("volume {name:?} has {size} bytes, and shrinking would lose data; ask for no less")]
    #[non_exhaustive]
    Shrinks { name: String, size: u64 },
    #[error("the pool is {0} bytes short for that; grow its base, or delete or discard something")]
    NoSpace(u64),
    #[error(
        "the storage under the pool cannot allocate the {0} bytes that thick volumes need; free \
         some space there"
    )]
    BaseFull(u64),
    #[error("the pool has {0} volumes and snapshots, which is the limit; delete some")]
    TooManyVolumes(usize),
    #[error("volume {0:?} is in use; stop or detach what uses it first")]
    InUse(String),
    #[error("{0:?} is not a snapshot; take one of it, and use that")]
    NotSnapshot(String),
    #[error("{0:?} is a snapshot, which never changes; clone it, and use the clone")]
    IsSnapshot(String),
    #[error("snapshot {snapshot:?} has no history in common with {volume:?}; clone it instead")]
    #[non_exhaustive]
    Unrelated { volume: String, snapshot: String },
    #[error("volume {name:?} is damaged: {damage}; delete it, and restore it from a backup")]
    Damaged { name: String, damage: String },
    #[error("the volume's requests did not end in time; check the storage under the pool")]
    Stalled,
    #[error("the pool cannot store changes: {0}; repair its storage, and it resumes by itself")]
    Failed(IoError),
    #[error(
        "the change is made, but a restart would undo it, since the pool cannot store it yet: {0}; \
         repair its storage, and it is stored by itself"
    )]
    Deferred(IoError),
}

impl Error {
    /// Whether the base is full or out of reach, so that another attempt may succeed unaided.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Io { cause, .. } | Self::Failed(cause) if cause.is_transient())
    }
}
