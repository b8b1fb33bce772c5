//! New clusters, from their first write until every sector is the volume's.
//!
//! A new cluster holds someone else's old data. So it stays out of the map, and only sectors that
//! were written are read from it. Whoever writes others, a channel or the keeper, claims them first.

use std::iter;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bdev::IoError;

use super::{Hint, Leaf, Map, Route, Sectors};
use crate::format::{Geometry, Kind, LEAF};
use crate::journal::{Entry, OPEN, Slot};
use crate::space::Booking;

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
    /// Whether the cluster may still hold other data where a write is dropped.
    is_soiled: bool,
    /// Whether it is wanted for a copy of the old cluster, even if no write comes.
    pub(super) is_copy: bool,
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

    pub(super) fn has_writes(&self) -> bool {
        self.open.iter().any(|fill| !fill.is_copy && !fill.written.is_empty())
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
    /// Whether a base that is full may leave a hole for zeros.
    pub(crate) may_unmap: bool,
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
        let (slot, pages) = (self.take_slot().ok_or(Route::Blocked)?, self.pages_to_map(index));
        let mut space = self.shared.space();
        let cluster = space.allocate(&mut self.booking, pages);
        let is_soiled = cluster.is_some_and(|cluster| space.is_soiled(cluster));
        drop(space);
        let Some(cluster) = cluster else {
            self.shared.journal.release(slot);
            self.is_held = true;
            self.shared.keeper.ring();
            return Err(Route::Full);
        };
        let (volume, range) = (self.record.id, index..index + 1);
        let entry = Entry { sequence: OPEN, volume, range, cluster, content: 0 };
        self.shared.journal.record(slot, &entry);
        self.add_fill(index, cluster, slot, false, is_soiled);
        Ok(())
    }

    pub(super) fn take_slot(&self) -> Option<Slot> {
        let slot = self.shared.journal.take();
        if self.shared.journal.is_crowded() {
            self.shared.keeper.ring();
        }
        slot
    }

    pub(super) fn add_fill(
        &mut self,
        index: u32,
        cluster: u32,
        slot: Slot,
        is_recovered: bool,
        is_soiled: bool,
    ) {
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
        let fill = Fill {
            index,
            cluster,
            serial,
            slot,
            written,
            claimed,
            missing,
            in_flight: 0,
            is_soiled,
            is_copy: false,
        };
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
            if fill.is_soiled {
                self.unflushed.note_unverified(index);
            }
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
        self.set_new(index, cluster, slot);
        self.publish(index, true);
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

    /// Drops a fill that has no claim on it, so that the volume has what it had before.
    pub(super) fn drop_fill(&mut self, index: u32) {
        self.cancel_fill(index);
        self.publish(index, false);
        self.changes.leaves.insert(index / LEAF);
        self.touch();
        self.shared.has_discards.store(true, Ordering::Relaxed);
        if self.record.kind == Kind::Thick {
            let booking = Booking { clusters: self.booking.clusters + 1, ..self.booking };
            self.shared.space().rebook(&mut self.booking, booking);
        }
    }

    /// Drops the chosen fills among those that nothing has reached. Completing one would take
    /// space in a base that may have none, and hold up flushes for the sake of no data.
    fn drop_unwritten(&mut self, is_chosen: impl Fn(&Fill) -> bool) {
        let unwritten = self.fills.open.iter().filter(|it| it.claimed.is_empty() && is_chosen(it));
        for index in Vec::from_iter(unwritten.map(|fill| fill.index)) {
            self.drop_fill(index);
        }
    }

    /// Gives up the copies that were started and have got nowhere.
    pub(crate) fn drop_copies(&mut self) {
        self.drop_unwritten(|fill| fill.is_copy);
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
        let due = self.fills.due;
        self.drop_unwritten(|fill| fill.serial < due && !fill.is_copy);
        let (geometry, mut gaps) = (self.shared.geometry, Vec::new());
        let may_unmap = self.record.kind != Kind::Thick;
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
                    gaps.push(Gap {
                        offset: at(fill.index),
                        len: end - start,
                        from,
                        to,
                        may_unmap,
                    });
                }
                start = end;
            }
        }
        gaps
    }
}
