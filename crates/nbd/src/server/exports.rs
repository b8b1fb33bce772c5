//! What a server offers.

use std::fmt;
use std::sync::Arc;

use bdev::{Bdev, Extent};

use super::WriteCount;
use crate::wire::state;

/// Where a disk differs from one of its snapshots.
pub struct Changes {
    pub(super) at: Box<dyn Fn(u64) -> (bool, u64) + Send + Sync>,
    pub(super) snapshot_id: Option<u64>,
}

impl Changes {
    /// Given an offset, `at` says whether the bytes there have changed, and for at least how many
    /// that holds. `snapshot_id` is the snapshot's [`Bdev::disk_id`], by which the next process
    /// tells it from another that has taken its name.
    pub fn new(
        snapshot_id: Option<u64>,
        at: impl Fn(u64) -> (bool, u64) + Send + Sync + 'static,
    ) -> Self {
        Self { at: Box::new(at), snapshot_id }
    }
}

impl fmt::Debug for Changes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Changes").finish_non_exhaustive()
    }
}

/// The disks of a [`Server`](crate::Server). They are looked up anew for each client, on a thread
/// that all servers share, so no method may wait for storage.
pub trait Exports: Send + Sync + 'static {
    /// The names to list.
    fn names(&self) -> Vec<String>;

    /// The disk that a client means by `name`, which may be empty.
    fn find(&self, name: &str) -> Option<Export>;

    /// The names of what the disk `name` can be compared with.
    fn snapshots(&self, _name: &str) -> Vec<String> {
        Vec::new()
    }

    /// How the disk `name` differs from one of its [snapshots](Self::snapshots).
    fn changes(&self, _name: &str, _snapshot: &str) -> Option<Changes> {
        None
    }
}

/// One disk. By itself, it is what a server offers as its default export.
#[derive(Clone)]
#[must_use]
pub struct Export {
    pub(super) bdev: Arc<dyn Bdev>,
    read_only: bool,
    pub(super) write_count: Option<WriteCount>,
    extents: Option<Arc<dyn Fn(u64) -> Extent + Send + Sync>>,
}

impl Export {
    /// All of `bdev`, for writing too if it allows that.
    pub fn new(bdev: Arc<dyn Bdev>) -> Self {
        Self { bdev, read_only: false, write_count: None, extents: None }
    }

    pub(super) fn is_read_only(&self) -> bool {
        self.read_only || self.bdev.info().read_only()
    }

    /// Refuses changes.
    pub fn read_only(self, read_only: bool) -> Self {
        Self { read_only, ..self }
    }

    /// Counts the disk's unflushed writes, so that a flush can report their loss in a crash.
    pub fn write_count(self, count: WriteCount) -> Self {
        Self { write_count: Some(count), ..self }
    }

    /// Finds holes in place of [`Bdev::extent`], and may block to do so.
    pub fn extents(self, find: impl Fn(u64) -> Extent + Send + Sync + 'static) -> Self {
        Self { extents: Some(Arc::new(find)), ..self }
    }

    /// The flags of `base:allocation` at `offset`, and the least length of their run.
    pub(super) fn allocation(&self, offset: u64) -> (u32, u64) {
        let extent = self.extents.as_ref().map_or_else(|| self.bdev.extent(offset), |f| f(offset));
        (if extent.is_allocated() { 0 } else { state::HOLE | state::ZERO }, extent.size())
    }
}

impl Exports for Export {
    fn names(&self) -> Vec<String> {
        vec![String::new()]
    }

    fn find(&self, name: &str) -> Option<Export> {
        name.is_empty().then(|| self.clone())
    }
}

impl fmt::Debug for Export {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Export").field(&self.bdev).finish()
    }
}
