//! New clusters, from their first write until every sector is the volume's.
//!
//! A new cluster holds someone else's old data. So it stays out of the map, and only sectors that
//! were written are read from it. Whoever writes others, a channel or the keeper, claims them first.

use std::iter;
use std::ops::Range;
use std::sync::Arc;

use bdev::IoError;

use super::{Condition, Hint, Leaf, Map, Route, Sectors};
use crate::format::{Geometry, LEAF};
use crate::journal::{Entry, OPEN, Slot};

pub(super) struct Fill {
    index: u32,
    pub(super) cluster: u32,
    /// Rises with each fill of the volume.
    serial: u64,
    slot: Slot,
    pub(super) written: Sectors,
    /// Those that are written or being written.
    pub(super) claimed: Sectors,
    /// The bytes not yet written, and those of them that are being written.
    missing: u32,
    pub(super) in_flight: u32,
}

#[derive(Default)]
pub(super) struct Fills {
    /// Oldest first.
    open: Vec<Fill>,
    spare: Vec<[Sectors; 2]>,
    pub(super) next_serial: u64,
    /// The keeper is to complete those with a lower serial.
    pub(super) due: u64,
    /// Why the keeper last failed to.
    pub(super) error: Option<IoError>,
}

impl Fills {
    pub(super) fn indexes(&self) -> impl Iterator<Item = u32> {
        self.open.iter().map(|fill| fill.index)
    }

    #[inline]
    pub(super) fn find(&self, index: u32) -> Option<&Fill> {
        self.open.iter().rfind(|fill| fill.index == index)
    }

    #[inline]
    pub(super) fn find_mut(&mut self, index: u32) -> Option<&mut Fill> {
        self.open.iter_mut().rfind(|fill| fill.index == index)
    }

    pub(super) fn any_before(&self, serial: u64) -> bool {
        self.open.first().is_some_and(|fill| fill.serial < serial)
    }

    fn remove(&mut self, index: u32) -> Option<(u32, Slot)> {
        let fill = self.open.remove(self.open.iter().rposition(|fill| fill.index == index)?);
        self.spare.push([fill.written, fill.claimed]);
        Some((fill.cluster, fill.slot))
    }
}

impl Fill {
    #[inline]
    pub(super) fn claim(&mut self, range: Range<u32>) {
        self.in_flight += range.end - range.start;
        self.claimed.set(range, true, |_, _| {});
    }
}

/// Sectors that the keeper has claimed, to give them what the volume had there.
pub(crate) struct Gap {
    /// In the volume.
    pub(crate) offset: u64,
    pub(crate) len: u32,
    /// In the pool. Without a source, the volume had zeros.
    pub(crate) from: Option<u64>,
    pub(crate) to: u64,
}

/// How many fills a volume may have before the keeper completes the oldest. At four times as many,
/// writes wait, which bounds the work that a flush can find.
fn allowance(geometry: Geometry) -> usize {
    ((16 << 20) / geometry.cluster_size()).clamp(4, 32) as usize
}

impl Map {
    /// Allocates for cluster `index`, or says why not.
    pub(crate) fn start_fill(&mut self, index: u32) -> Result<(), Route> {
        let (count, allowed) = (self.fills.open.len(), allowance(self.shared.geometry));
        if count >= allowed {
            self.fills.due = self.fills.due.max(self.fills.open[count - allowed].serial + 1);
            self.shared.keeper.ring();
        }
        if count >= 4 * allowed {
            return Err(self.fills.error.map_or(Route::Wait, Route::Fail));
        }
        let (slot, pages) = (self.take_slot().ok_or(Route::Wait)?, self.pages_to_map(index));
        let Some(cluster) = self.shared.space().allocate(&mut self.booking, pages) else {
            self.shared.journal.release(slot);
            self.is_held = true;
            self.shared.keeper.ring();
            return Err(Route::Full);
        };
        let (volume, range) = (self.record.id, index..index + 1);
        self.shared.journal.record(slot, &Entry { sequence: OPEN, volume, range, cluster });
        self.add_fill(index, cluster, slot, false);
        Ok(())
    }

    pub(super) fn take_slot(&self) -> Option<Slot> {
        let slot = self.shared.journal.take();
        if self.shared.journal.is_crowded() {
            self.shared.keeper.ring();
        }
        slot
    }

    fn add_fill(&mut self, index: u32, cluster: u32, slot: Slot, is_recovered: bool) {
        let geometry = self.shared.geometry;
        let new = || [Sectors::new(geometry), Sectors::new(geometry)];
        let mut sets = self.fills.spare.pop().unwrap_or_else(new);
        for set in &mut sets {
            set.load(iter::repeat(0));
            if is_recovered {
                set.load(self.shared.journal.written(slot));
            }
        }
        let [written, claimed] = sets;
        let (missing, serial) = (written.lacking(geometry.cluster_size()), self.fills.next_serial);
        self.fills.next_serial += 1;
        let fill = Fill { index, cluster, serial, slot, written, claimed, missing, in_flight: 0 };
        self.fills.open.push(fill);
        self.leaves.entry(index / LEAF).or_insert_with(|| Arc::new(Leaf::empty()));
        self.hint(index, Hint::FILLING);
        self.mark_dirty();
        if missing == 0 {
            self.install(index);
        }
    }

    /// Ends a claim on `len` bytes at `offset`. Unless they were written, they are as before.
    #[inline]
    pub(crate) fn end_claim(&mut self, offset: u64, len: u32, is_written: bool) {
        let (index, start) = self.shared.geometry.locate(offset);
        let due = self.fills.due;
        let Some(fill) = self.fills.find_mut(index) else { return };
        fill.in_flight -= len;
        if is_written {
            let (journal, slot) = (&self.shared.journal, fill.slot);
            fill.written
                .set(start..start + len, true, |i, word| journal.set_written(slot, i, word));
            fill.missing -= len;
        } else {
            fill.claimed.set(start..start + len, false, |_, _| {});
        }
        if fill.serial < due && fill.in_flight == 0 {
            self.shared.keeper.ring();
        }
        if fill.missing == 0 {
            self.install(index);
        }
    }

    fn install(&mut self, index: u32) {
        let Some((cluster, slot)) = self.fills.remove(index) else { return };
        self.record.sequence += 1;
        self.shared.journal.set_sequence(slot, self.record.sequence);
        self.changes.slots.push(slot);
        self.set(index, cluster);
        let hint =
            if self.condition == Condition::Sound { Hint::writable } else { Hint::read_only };
        self.hint(index, hint(cluster));
    }

    /// Drops a fill that has no claim on it, if there is one, since its cluster is unmapped.
    pub(super) fn cancel_fill(&mut self, index: u32) {
        if let Some((cluster, slot)) = self.fills.remove(index) {
            self.shared.journal.release(slot);
            self.changes.retired.clusters.push(cluster);
            // A flush may have waited for it.
            self.shared.keeper.ring();
        }
    }

    /// Drops all fills, but leaves them in the journal until a commit has dropped the volume.
    pub(super) fn abandon_fills(&mut self) {
        for fill in self.fills.open.drain(..) {
            self.changes.slots.push(fill.slot);
            self.changes.retired.clusters.push(fill.cluster);
        }
    }

    /// Claims what is missing of the oldest fills that are due.
    pub(crate) fn claim_gaps(&mut self) -> Vec<Gap> {
        let (geometry, mut gaps) = (self.shared.geometry, Vec::new());
        let mut quota = allowance(geometry);
        for fill in self.fills.open.iter_mut().take_while(|fill| fill.serial < self.fills.due) {
            if fill.missing == fill.in_flight || quota == 0 {
                continue;
            }
            quota -= 1;
            let old = self.leaves.get(&(fill.index / LEAF)).map_or(0, |leaf| leaf.get(fill.index));
            let mut start = 0;
            while start < geometry.cluster_size() {
                let (is_claimed, end) = fill.claimed.run(start..geometry.cluster_size());
                if !is_claimed {
                    fill.claim(start..end);
                    let at = |cluster: u32| geometry.bytes(cluster) + u64::from(start);
                    let (from, to) = ((old != 0).then(|| at(old)), at(fill.cluster));
                    gaps.push(Gap { offset: at(fill.index), len: end - start, from, to });
                }
                start = end;
            }
        }
        gaps
    }

    /// Does again what a process that was killed had done. Returns false if there is no need, or if
    /// the entry makes no sense; its slot is then the caller's.
    pub(crate) fn replay(&mut self, slot: Slot, entry: &Entry) -> bool {
        let Entry { sequence, ref range, cluster, .. } = *entry;
        let is_sound = (sequence == OPEN || sequence < 1 << 63)
            && range.end <= self.clusters()
            && (1..=LEAF as usize).contains(&range.len())
            && self.fills.find(range.start).is_none();
        if sequence <= self.record.sequence || !is_sound {
            return false;
        }
        if cluster != 0 {
            let mut space = self.shared.space();
            if !space.can_hold_data(cluster) || space.count(cluster) > 0 {
                return false;
            }
            space.share(cluster);
        }
        match (sequence, cluster) {
            (OPEN, 0) => return false,
            (OPEN, _) => {
                self.add_fill(range.start, cluster, slot, true);
                return true;
            }
            (_, 0) => self.clear(range.clone()),
            _ => self.set(range.start, cluster),
        }
        self.record.sequence = sequence;
        self.changes.slots.push(slot);
        self.touch();
        true
    }
}
