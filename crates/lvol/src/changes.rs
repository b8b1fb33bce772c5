//! What differs between two volumes, found from their maps alone.
//!
//! A subcluster that two maps have is never written in place, so the same place is the same data.

use std::sync::Arc;

use bdev::Bdev;

use crate::Volume;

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
    /// The comparison is by subclusters, reads no data and never blocks. If `snapshot` is
    /// deleted, damaged or not a snapshot of this pool, everything has changed.
    pub fn changed_since(&self, snapshot: &Self, offset: u64) -> (bool, u64) {
        let (geometry, size) = (self.shared().geometry, self.info().size());
        let is_comparable =
            snapshot.info().read_only() && Arc::ptr_eq(self.shared(), snapshot.shared());
        if !is_comparable || offset >= size {
            return (true, size.saturating_sub(offset));
        }
        let run_at = |volume: &Self, at| volume.state.usable().ok().map(|map| map.run_at(at));
        // The snapshot is asked last. While it exists, none of its places can have been reused.
        geometry.join_runs(offset..size, |at| match (run_at(self, at), run_at(snapshot, at)) {
            (Some((new, new_len)), Some((old, old_len))) => (new != old, new_len.min(old_len)),
            _ => (true, u64::MAX),
        })
    }
}
