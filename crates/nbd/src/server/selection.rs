//! What a client has chosen of a server's offer: a disk, a view of it, and metadata contexts.

use super::{Changes, Export, Exports};
use crate::wire::{can, state};

const ALLOCATION: &str = "base:allocation";
const BITMAP: &str = "qemu:dirty-bitmap:";

/// What a connection keeps from its handshake.
pub(super) struct Negotiated {
    pub(super) disk: Selection,
    pub(super) is_structured: bool,
    /// The contexts, in the order of their ids.
    pub(super) contexts: Vec<Context>,
}

/// A snapshot that a disk is compared with.
pub(super) struct Baseline {
    pub(super) name: String,
    /// Without the snapshot, everything counts as changed.
    changes: Option<Changes>,
}

impl Baseline {
    fn find(exports: &dyn Exports, disk: &str, name: &str) -> Option<Self> {
        Some(Self { name: name.into(), changes: Some(exports.changes(disk, name)?) })
    }

    /// The snapshot that had this name and id when the client chose it. It may be gone since.
    pub(super) fn find_again(
        exports: &dyn Exports,
        disk: &str,
        name: String,
        id: Option<u64>,
    ) -> Self {
        Self { changes: exports.changes(disk, &name).filter(|it| it.snapshot_id == id), name }
    }

    pub(super) fn id(&self) -> Option<u64> {
        self.changes.as_ref()?.snapshot_id
    }

    fn has_changed(&self, offset: u64) -> (bool, u64) {
        self.changes.as_ref().map_or((true, u64::MAX), |changes| (changes.at)(offset))
    }
}

/// `qemu-img convert` and `nbdcopy` go by `base:allocation` alone, and skip different things. So
/// each has a view in which what has not changed is what it skips. Reads give the disk's own data in
/// every view, as `nbdcopy` also copies what lies beside a change.
pub(super) enum View {
    Whole,
    /// `NAME/overlay/SNAPSHOT`: what is unchanged is a hole that is not zeros, and so is left to a
    /// backing file.
    Overlay(Baseline),
    /// `NAME/patch/SNAPSHOT`: what is unchanged is said to be zeros, and all the rest is data.
    Patch(Baseline),
}

/// A "Metadata context".
pub(super) enum Context {
    Allocation,
    Bitmap(Baseline),
}

/// A disk, as a client has named it.
pub(super) struct Selection {
    pub(super) export: Export,
    pub(super) view: View,
    /// The disk's own name, without the view.
    pub(super) name: String,
}

impl Selection {
    pub(super) fn find(exports: &dyn Exports, name: &str) -> Option<Self> {
        let whole = || Some((exports.find(name)?, View::Whole, name));
        let part = |word, view: fn(Baseline) -> View| {
            let (name, snapshot) = name.split_once(word)?;
            Some((exports.find(name)?, view(Baseline::find(exports, name, snapshot)?), name))
        };
        let found = whole().or_else(|| part("/overlay/", View::Overlay));
        let (export, view, name) = found.or_else(|| part("/patch/", View::Patch))?;
        Some(Self { export, view, name: name.to_owned() })
    }

    pub(super) fn is_read_only(&self) -> bool {
        !matches!(self.view, View::Whole) || self.export.is_read_only()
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
            Some(snapshot) => Baseline::find(exports, &self.name, snapshot).map(Context::Bitmap),
            None => (name == ALLOCATION).then_some(Context::Allocation),
        }
    }

    /// The flags at `offset`, and the least length of their run.
    pub(super) fn status(&self, context: &Context, offset: u64) -> (u32, u64) {
        let (baseline, if_same) = match (context, &self.view) {
            (Context::Allocation, View::Whole) => return self.export.allocation(offset),
            (Context::Allocation, View::Overlay(baseline)) => (baseline, state::HOLE),
            (Context::Allocation, View::Patch(baseline)) => (baseline, state::HOLE | state::ZERO),
            (Context::Bitmap(baseline), _) => (baseline, 0),
        };
        match (baseline.has_changed(offset), context, &self.view) {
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
