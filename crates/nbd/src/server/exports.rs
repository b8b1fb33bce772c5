//! What a server offers, and what a client has chosen of that.

use std::fmt;
use std::sync::Arc;

use bdev::{Bdev, Extent};

use super::WriteCount;
use crate::wire::{can, state};

const ALLOCATION: &str = "base:allocation";
const BITMAP: &str = "qemu:dirty-bitmap:";

/// Where a disk differs from one of its snapshots.
pub struct Changes(pub(super) Box<dyn Fn(u64) -> (bool, u64)>);

impl Changes {
    /// Given an offset, `at` says whether the bytes there have changed, and for at least how many
    /// that holds.
    pub fn new(at: impl Fn(u64) -> (bool, u64) + 'static) -> Self {
        Self(Box::new(at))
    }
}

impl fmt::Debug for Changes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Changes").finish_non_exhaustive()
    }
}

/// The disks of a [`Server`](crate::Server). It is asked anew for each client, on the server's
/// thread.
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

    /// Refuses changes.
    pub fn read_only(self, read_only: bool) -> Self {
        Self { read_only, ..self }
    }

    /// Counts its unflushed writes, so that a flush can report their loss in a crash.
    pub fn write_count(self, count: WriteCount) -> Self {
        Self { write_count: Some(count), ..self }
    }

    /// Finds holes in place of [`Bdev::extent`], and may block to do so.
    pub fn extents(self, find: impl Fn(u64) -> Extent + Send + Sync + 'static) -> Self {
        Self { extents: Some(Arc::new(find)), ..self }
    }

    fn allocation(&self, offset: u64) -> (u32, u64) {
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

/// `qemu-img convert` and `nbdcopy` go by `base:allocation` alone, and skip different things. So
/// each has a view in which what has not changed is what it skips. Reads give the disk's own data in
/// every view, as `nbdcopy` also copies what lies beside a change.
enum View {
    Whole,
    /// `NAME/overlay/SNAPSHOT`: a hole that is not zeros, which is left to a backing file.
    Overlay(Changes),
    /// `NAME/patch/SNAPSHOT`: said to be zeros, while all that has changed is data.
    Patch(Changes),
}

/// A "Metadata context".
pub(super) enum Context {
    Allocation,
    Bitmap(Changes),
}

pub(super) struct Chosen {
    pub(super) export: Export,
    view: View,
    /// The disk's own name.
    name: String,
}

impl Chosen {
    pub(super) fn find(exports: &dyn Exports, name: &str) -> Option<Self> {
        let whole = || Some((exports.find(name)?, View::Whole, name));
        let part = |word, view: fn(Changes) -> View| {
            let (name, snapshot) = name.split_once(word)?;
            Some((
                exports.find(name)?.read_only(true),
                view(exports.changes(name, snapshot)?),
                name,
            ))
        };
        let found = whole().or_else(|| part("/overlay/", View::Overlay));
        let (export, view, name) = found.or_else(|| part("/patch/", View::Patch))?;
        Some(Self { export, view, name: name.to_owned() })
    }

    pub(super) fn is_read_only(&self) -> bool {
        self.export.read_only || self.export.bdev.info().read_only()
    }

    /// A flush covers every channel of a bdev, and so every connection.
    pub(super) fn flags(&self, is_structured: bool) -> u16 {
        let changes = can::FUA | can::TRIM | can::WRITE_ZEROES;
        let access = if self.is_read_only() { can::READ_ONLY } else { changes };
        let whole_reads = if is_structured { can::DF } else { 0 };
        can::HAS_FLAGS | can::FLUSH | can::MULTI_CONN | access | whole_reads
    }

    pub(super) fn context_names(&self, exports: &dyn Exports) -> Vec<String> {
        let bitmaps = exports.snapshots(&self.name).into_iter().map(|it| format!("{BITMAP}{it}"));
        [ALLOCATION.to_owned()].into_iter().chain(bitmaps).collect()
    }

    pub(super) fn context(&self, exports: &dyn Exports, name: &str) -> Option<Context> {
        match name.strip_prefix(BITMAP) {
            Some(snapshot) => exports.changes(&self.name, snapshot).map(Context::Bitmap),
            None => (name == ALLOCATION).then_some(Context::Allocation),
        }
    }

    /// The flags at `offset`, and the least length of their run.
    pub(super) fn status(&self, context: &Context, offset: u64) -> (u32, u64) {
        let (changes, if_same) = match (context, &self.view) {
            (Context::Allocation, View::Whole) => return self.export.allocation(offset),
            (Context::Allocation, View::Overlay(changes)) => (changes, state::HOLE),
            (Context::Allocation, View::Patch(changes)) => (changes, state::HOLE | state::ZERO),
            (Context::Bitmap(changes), _) => (changes, 0),
        };
        match (changes.0(offset), context, &self.view) {
            ((false, len), ..) => (if_same, len),
            ((true, len), Context::Bitmap(_), _) => (state::DIRTY, len),
            ((true, len), _, View::Patch(_)) => (0, len),
            ((true, len), ..) => {
                let (flags, alike) = self.export.allocation(offset);
                (flags, len.min(alike))
            }
        }
    }
}
