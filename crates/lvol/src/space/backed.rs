//! The free clusters that are allocated in a sparse base, for metadata and for thick volumes.

use std::ops::Range;

use super::{Reservation, Space};

/// Metadata pages that are backed beyond the reservations, since writes reserve without waiting for
/// the base.
const SLACK: u64 = 16;

impl Space {
    /// How many free clusters should be backed for metadata.
    pub(super) fn backing_for_metadata(&self) -> u64 {
        self.set_aside(Reservation { pages: self.reserved.pages + SLACK, clusters: 0 })
    }

    fn lacking(&self, wanted: u64) -> u32 {
        let wanted = u32::try_from(wanted).unwrap_or(u32::MAX).min(self.free_count());
        wanted.saturating_sub(self.backed.count())
    }

    /// How many more clusters should be backed.
    pub(crate) fn unbacked(&self) -> u32 {
        self.lacking(self.backing_for_metadata() + self.reserved.clusters)
    }

    /// How many more clusters should be backed if thick volumes have to do without.
    pub(crate) fn unbacked_metadata(&self) -> u32 {
        self.lacking(self.backing_for_metadata())
    }

    /// How many of the clusters that are promised to thick volumes are not backed.
    pub(crate) fn unbacked_promises(&self) -> u64 {
        u64::from(self.lacking(self.set_aside(self.reserved))).min(self.reserved.clusters)
    }

    /// How many free bytes are not backed.
    pub(crate) fn free_unbacked(&self) -> u64 {
        self.geometry.bytes(self.free.count() + self.lent) + self.vacant_bytes()
    }

    pub(crate) fn backed(&self) -> Vec<Range<u32>> {
        self.backed.iter().collect()
    }

    pub(crate) fn metadata(&self) -> impl Iterator<Item = u32> {
        self.metadata.iter().copied()
    }

    /// Stops counting some clusters as backed, if there are more than needed, and returns them.
    pub(crate) fn take_surplus(&mut self, most: u32) -> Option<Range<u32>> {
        // One more is kept, since the pages for writes in flight come and go.
        let needed = self.backing_for_metadata() + self.reserved.clusters + 1;
        let surplus = self.backed.count().saturating_sub(needed.try_into().ok()?);
        self.backed.take_lowest(surplus.min(most)).inspect(|run| self.free.insert(run.clone()))
    }

    /// Keeps the free clusters of `run` that are not backed from being allocated, until they are
    /// [given back](Self::give_back). They still count as free.
    pub(crate) fn lend(&mut self, run: Range<u32>) -> Vec<Range<u32>> {
        let parts = self.free.remove(run);
        self.lent += parts.iter().map(|part| part.end - part.start).sum::<u32>();
        parts
    }

    /// [Lends](Self::lend) up to `most` of the lowest free clusters that are not backed.
    pub(crate) fn lend_lowest(&mut self, most: u32) -> Option<Range<u32>> {
        self.free.take_lowest(most).inspect(|run| self.lent += run.end - run.start)
    }

    pub(crate) fn give_back(&mut self, run: Range<u32>, is_backed: bool) {
        self.lent -= run.end - run.start;
        if is_backed { &mut self.backed } else { &mut self.free }.insert(run);
    }
}
