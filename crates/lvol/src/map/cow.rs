//! COW (copy-on-write) clusters: newly allocated clusters, from their first write until every
//! sector holds the volume's data.
//!
//! A new cluster holds someone else's old data. So it stays out of the map, and only sectors that
//! were written are read from it. Whoever writes other sectors, a channel or the commit thread,
//! claims them first.

use std::iter;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bdev::IoError;

use super::{Hint, Leaf, Map, Route, Sectors};
use crate::format::{Geometry, Kind, LEAF};
use crate::journal::{Entry, OPEN, Slot};
use crate::space::Reservation;

pub(super) struct CowCluster {
    index: u32,
    pub(super) cluster: u32,
    /// Rises with each COW cluster of the volume.
    serial: u64,
    slot: Slot,
    pub(super) written: Sectors,
    /// The sectors that are written or being written.
    pub(super) claimed: Sectors,
    /// The bytes that are not written yet.
    missing: u32,
    /// The missing bytes that are being written.
    pub(super) in_flight: u32,
    /// Whether the cluster may still hold other data where a write is dropped.
    is_unzeroed: bool,
    /// Whether an inflate wants the old cluster copied, even if no write comes.
    pub(super) is_copy: bool,
}

#[derive(Default)]
pub(super) struct CowClusters {
    /// The COW clusters, oldest first.
    open: Vec<CowCluster>,
    spare: Vec<[Sectors; 2]>,
    pub(super) next_serial: u64,
    /// The commit thread is to complete the COW clusters with a lower serial.
    pub(super) due: u64,
    /// Why the commit thread last failed to complete a COW cluster.
    pub(super) error: Option<IoError>,
}

impl CowClusters {
    pub(super) fn indexes(&self) -> impl Iterator<Item = u32> {
        self.open.iter().map(|cow| cow.index)
    }

    #[inline]
    pub(super) fn find(&self, index: u32) -> Option<&CowCluster> {
        self.open.iter().rfind(|cow| cow.index == index)
    }

    #[inline]
    pub(super) fn find_mut(&mut self, index: u32) -> Option<&mut CowCluster> {
        self.open.iter_mut().rfind(|cow| cow.index == index)
    }

    pub(super) fn has_writes(&self) -> bool {
        self.open.iter().any(|cow| !cow.is_copy && !cow.written.is_empty())
    }

    pub(super) fn any_before(&self, serial: u64) -> bool {
        self.open.first().is_some_and(|cow| cow.serial < serial)
    }

    fn remove(&mut self, index: u32) -> Option<(u32, Slot)> {
        let cow = self.open.remove(self.open.iter().rposition(|cow| cow.index == index)?);
        self.spare.push([cow.written, cow.claimed]);
        Some((cow.cluster, cow.slot))
    }
}

impl CowCluster {
    #[inline]
    pub(super) fn claim(&mut self, range: Range<u32>) {
        self.in_flight += range.end - range.start;
        self.claimed.set(range, true, |_, _| {});
    }
}

/// Sectors that the commit thread has claimed, to fill them with the volume's old data.
pub(crate) struct Gap {
    /// The gap's offset in the volume.
    pub(crate) offset: u64,
    pub(crate) len: u32,
    /// The offset of the old data in the pool, or `None` if the volume had zeros.
    pub(crate) from: Option<u64>,
    /// The gap's offset in the pool.
    pub(crate) to: u64,
    /// Whether a base that is full may leave a hole for zeros.
    pub(crate) may_unmap: bool,
}

/// How many COW clusters a volume may have before the commit thread completes the oldest. At four
/// times as many, writes wait, which bounds the work that a flush can find.
fn cow_limit(geometry: Geometry) -> usize {
    ((16 << 20) / geometry.cluster_size()).clamp(4, 32) as usize
}

impl Map {
    /// Allocates a COW cluster for the volume's cluster `index`, or says why it cannot.
    pub(crate) fn start_cow(&mut self, index: u32) -> Result<(), Route> {
        let (count, allowed) = (self.cows.open.len(), cow_limit(self.shared.geometry));
        if count >= allowed {
            self.cows.due = self.cows.due.max(self.cows.open[count - allowed].serial + 1);
            self.shared.commit_thread.notify();
        }
        if count >= 4 * allowed {
            return Err(self.cows.error.map_or(Route::Wait, Route::Fail));
        }
        let (slot, pages) = (self.take_slot().ok_or(Route::Blocked)?, self.pages_to_map(index));
        let mut space = self.shared.space();
        let cluster = space.allocate(&mut self.reservation, pages);
        let is_unzeroed = cluster.is_some_and(|cluster| space.is_unzeroed(cluster));
        drop(space);
        let Some(cluster) = cluster else {
            self.shared.journal.release(slot);
            self.is_held = true;
            self.shared.commit_thread.notify();
            return Err(Route::Full);
        };
        let (volume, range) = (self.record.id, index..index + 1);
        let entry = Entry { sequence: OPEN, volume, range, cluster, content: 0 };
        self.shared.journal.record(slot, &entry);
        self.add_cow(index, cluster, slot, false, is_unzeroed);
        Ok(())
    }

    pub(super) fn take_slot(&self) -> Option<Slot> {
        let slot = self.shared.journal.take();
        if self.shared.journal.is_crowded() {
            self.shared.commit_thread.notify();
        }
        slot
    }

    pub(super) fn add_cow(
        &mut self,
        index: u32,
        cluster: u32,
        slot: Slot,
        is_recovered: bool,
        is_unzeroed: bool,
    ) {
        let geometry = self.shared.geometry;
        let new = || [Sectors::new(geometry), Sectors::new(geometry)];
        let mut sets = self.cows.spare.pop().unwrap_or_else(new);
        for set in &mut sets {
            set.load(iter::repeat(0));
            if is_recovered {
                set.load(self.shared.journal.written(slot));
            }
        }
        let [written, claimed] = sets;
        let (missing, serial) = (written.lacking(geometry.cluster_size()), self.cows.next_serial);
        self.cows.next_serial += 1;
        let cow = CowCluster {
            index,
            cluster,
            serial,
            slot,
            written,
            claimed,
            missing,
            in_flight: 0,
            is_unzeroed,
            is_copy: false,
        };
        self.cows.open.push(cow);
        self.leaves.entry(index / LEAF).or_insert_with(|| Arc::new(Leaf::empty()));
        self.hint(index, Hint::IN_COW);
        self.mark_dirty();
        if missing == 0 {
            self.install(index);
        }
    }

    /// Ends a claim on `len` bytes at `offset`. Unless they were written, the bytes are unclaimed
    /// again.
    #[inline]
    pub(crate) fn end_claim(&mut self, offset: u64, len: u32, is_written: bool) {
        let (index, start) = self.shared.geometry.locate(offset);
        let due = self.cows.due;
        let Some(cow) = self.cows.find_mut(index) else { return };
        cow.in_flight -= len;
        if is_written {
            let (journal, slot) = (&self.shared.journal, cow.slot);
            cow.written.set(start..start + len, true, |i, word| journal.set_written(slot, i, word));
            cow.missing -= len;
            if cow.is_unzeroed {
                self.unflushed.note_unverified(index);
            }
        } else {
            cow.claimed.set(start..start + len, false, |_, _| {});
        }
        if cow.serial < due && cow.in_flight == 0 {
            self.shared.commit_thread.notify();
        }
        if cow.missing == 0 {
            self.install(index);
        }
    }

    fn install(&mut self, index: u32) {
        let Some((cluster, slot)) = self.cows.remove(index) else { return };
        self.record.sequence += 1;
        self.shared.journal.set_sequence(slot, self.record.sequence);
        self.changes.slots.push(slot);
        self.set_new(index, cluster, slot);
        self.publish(index, true);
    }

    /// Drops a COW cluster that has no claim on it, if there is one, since its cluster is unmapped.
    pub(super) fn cancel_cow(&mut self, index: u32) {
        if let Some((cluster, slot)) = self.cows.remove(index) {
            self.shared.journal.release(slot);
            self.changes.retired.clusters.push(cluster);
            // A flush may have waited for it.
            self.shared.commit_thread.notify();
        }
    }

    /// Drops a COW cluster that has no claim on it, so that the volume has what it had before.
    pub(super) fn drop_cow(&mut self, index: u32) {
        self.cancel_cow(index);
        self.publish(index, false);
        self.changes.leaves.insert(index / LEAF);
        self.touch();
        self.shared.has_discards.store(true, Ordering::Relaxed);
        if self.record.kind == Kind::Thick {
            let reservation =
                Reservation { clusters: self.reservation.clusters + 1, ..self.reservation };
            self.shared.space().update_reservation(&mut self.reservation, reservation);
        }
    }

    /// Drops those of the chosen COW clusters that no write has reached. Completing one would take
    /// space in a base that may have none, and hold up flushes for no data.
    fn drop_unwritten(&mut self, is_chosen: impl Fn(&CowCluster) -> bool) {
        let unwritten = self.cows.open.iter().filter(|it| it.claimed.is_empty() && is_chosen(it));
        for index in Vec::from_iter(unwritten.map(|cow| cow.index)) {
            self.drop_cow(index);
        }
    }

    /// Drops the COW clusters that an inflate started and that nothing was copied to.
    pub(crate) fn drop_copies(&mut self) {
        self.drop_unwritten(|cow| cow.is_copy);
    }

    /// Drops all COW clusters, but leaves them in the journal until a commit has dropped the
    /// volume.
    pub(super) fn abandon_cows(&mut self) {
        for cow in self.cows.open.drain(..) {
            self.changes.slots.push(cow.slot);
            self.changes.retired.clusters.push(cow.cluster);
        }
    }

    /// Claims what is missing of the oldest COW clusters that are due.
    pub(crate) fn claim_gaps(&mut self) -> Vec<Gap> {
        let due = self.cows.due;
        self.drop_unwritten(|cow| cow.serial < due && !cow.is_copy);
        let (geometry, mut gaps) = (self.shared.geometry, Vec::new());
        let may_unmap = self.record.kind != Kind::Thick;
        let mut quota = cow_limit(geometry);
        for cow in self.cows.open.iter_mut().take_while(|cow| cow.serial < self.cows.due) {
            if cow.missing == cow.in_flight || quota == 0 {
                continue;
            }
            quota -= 1;
            let old = self.leaves.get(&(cow.index / LEAF)).map_or(0, |leaf| leaf.get(cow.index));
            let mut start = 0;
            while start < geometry.cluster_size() {
                let (is_claimed, end) = cow.claimed.run(start..geometry.cluster_size());
                if !is_claimed {
                    cow.claim(start..end);
                    let at = |cluster: u32| geometry.bytes(cluster) + u64::from(start);
                    let (from, to) = ((old != 0).then(|| at(old)), at(cow.cluster));
                    gaps.push(Gap { offset: at(cow.index), len: end - start, from, to, may_unmap });
                }
                start = end;
            }
        }
        gaps
    }
}
