//! What differs between two volumes, found from their maps alone.
//!
//! A cluster that two maps have is never written in place, so the same cluster is the same data.

use std::sync::Arc;

use bdev::Bdev;

use crate::Volume;
use crate::format::LEAF;

impl Volume {
    /// Whether the two descend from one volume, by snapshots and clones.
    pub fn is_related_to(&self, other: &Self) -> bool {
        let family = |volume: &Self| volume.state.lock().record.family;
        Arc::ptr_eq(self.shared(), other.shared()) && family(self) == family(other)
    }

    /// Whether the bytes at `offset` may differ from those of `snapshot`, and how many bytes at
    /// least have the same answer, which is 0 only at the end. Past its end, the snapshot counts as
    /// zeros.
    ///
    /// The comparison is by whole clusters, reads no data and never blocks. If `snapshot` is
    /// deleted, damaged or not a snapshot of this pool, everything has changed.
    pub fn changed_since(&self, snapshot: &Self, offset: u64) -> (bool, u64) {
        let (geometry, size) = (self.shared().geometry, self.info().size());
        let is_comparable =
            snapshot.info().read_only() && Arc::ptr_eq(self.shared(), snapshot.shared());
        let compare = || {
            let index = geometry.locate(offset).0;
            // Copy the leaf, so that only one lock is held at a time and the leaf gains no owner.
            let old = snapshot.state.usable().ok()?.copy_leaf(index / LEAF);
            let run = self.state.usable().ok()?.compare(&old, index);
            // Check that the snapshot still exists, or its clusters could have been reused
            // meanwhile.
            snapshot.state.usable().ok().map(|_| run)
        };
        match (is_comparable && offset < size).then(compare).flatten() {
            Some((has_changed, end)) => (has_changed, geometry.bytes(end).min(size) - offset),
            None => (true, size.saturating_sub(offset)),
        }
    }
}
