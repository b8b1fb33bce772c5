//! Where the next part of a request goes, when the table cannot say.

use std::ops::Range;
use std::sync::atomic::Ordering;

use bdev::{IoError, Op};

use super::{Condition, Hint, Map, Mark};
use crate::format::{Kind, LEAF};
use crate::journal::Entry;

/// What becomes of the first bytes of a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// The bytes go to the base. If `is_claim`, the map must be told how the write ended.
    Base {
        at: u64,
        len: u32,
        is_claim: bool,
    },
    /// The bytes need no I/O: a read finds zeros, and any other operation is done with them.
    Done {
        len: u64,
    },
    /// Try again when notified, which will be soon.
    Wait,
    /// Try again when notified, which may take a commit.
    Blocked,
    /// The bytes may be read once a flush of the base has succeeded.
    Verify(Mark),
    /// Try again when notified, which takes free space.
    Full,
    Fail(IoError),
}

impl Map {
    /// Routes `op` on `len` bytes at `offset`, which are within the volume. `is_verified` says
    /// that the base has been flushed since the request came.
    #[inline]
    pub(crate) fn route(&mut self, op: Op, offset: u64, len: u64, is_verified: bool) -> Route {
        let geometry = self.shared.geometry;
        let (index, start) = geometry.locate(offset);
        let room = geometry.cluster_size() - start;
        let part = start..start + u32::try_from(len).map_or(room, |len| len.min(room));
        if op == Op::Read {
            return self.route_read(index, part, is_verified);
        }
        if let Err(refusal) = self.admit_change() {
            return refusal;
        }
        match op {
            Op::Write => self.route_write(index, part),
            _ => self.route_erase(op, index, part, offset + len),
        }
    }

    #[inline]
    fn admit_change(&mut self) -> Result<(), Route> {
        if self.shared.health.is_suspended() {
            Err(Route::Wait)
        } else if self.condition != Condition::Sound {
            Err(Route::Blocked)
        } else if self.is_sealed {
            self.unseal()
        } else {
            Ok(())
        }
    }

    fn route_read(&self, index: u32, mut part: Range<u32>, is_verified: bool) -> Route {
        let mut cluster = self.get(index);
        if let Some(cow) = self.cows.find(index) {
            let (is_written, end) = cow.written.run(part.clone());
            (cluster, part.end) = (if is_written { cow.cluster } else { cluster }, end);
        }
        if self.unflushed.is_unverified(index) && self.is_new(index, cluster) {
            match (self.shared.health.is_suspended(), is_verified) {
                (true, _) => return Route::Wait,
                (false, false) => return Route::Verify(self.mark()),
                (false, true) => {}
            }
        }
        match cluster {
            0 => Route::Done { len: (part.end - part.start).into() },
            _ => self.to_base(cluster, part, false),
        }
    }

    #[inline]
    fn route_write(&mut self, index: u32, part: Range<u32>) -> Route {
        if self.cows.find(index).is_none() && self.owns(index) {
            self.publish(index, true);
            return self.to_base(self.get(index), part, false);
        }
        if self.cows.find(index).is_none()
            && let Err(refusal) = self.start_cow(index)
        {
            return refusal;
        }
        let Some(cow) = self.cows.find_mut(index) else { return Route::Wait };
        let (end, is_claim) = match cow.claimed.run(part.clone()) {
            (false, end) => (end, true),
            (true, _) => match cow.written.run(part.clone()) {
                (true, end) => (end, false),
                (false, _) => return Route::Wait,
            },
        };
        if is_claim {
            cow.claim(part.start..end);
        }
        cow.is_copy = false;
        let cluster = cow.cluster;
        self.to_base(cluster, part.start..end, is_claim)
    }

    /// Routes a discard or zeroing that ends at byte `end` of the volume.
    fn route_erase(&mut self, op: Op, index: u32, part: Range<u32>, end: u64) -> Route {
        let geometry = self.shared.geometry;
        let offset = geometry.bytes(index) + u64::from(part.start);
        let done_to = |index: u32| Route::Done { len: geometry.bytes(index).min(end) - offset };
        let next = self.next_in_leaf(index);
        if next > index {
            return done_to(next);
        }

        let whole_end =
            if end == self.record.size { self.clusters() } else { geometry.locate(end).0 };
        let is_whole = part.start == 0 && index < whole_end;
        // A thick volume keeps its own clusters, so that it never has to wait for them again.
        let keeps_own =
            self.record.kind == Kind::Thick || matches!(op, Op::WriteZeroes { unmap: false, .. });
        let stays = |index| keeps_own && (self.cows.find(index).is_some() || self.owns(index));
        if is_whole && !stays(index) {
            let limit = whole_end.min((index + 1).next_multiple_of(LEAF));
            let range = index..Self::run_of(index..limit, stays).1;
            return self.unmap(range.clone()).err().unwrap_or_else(|| done_to(range.end));
        }

        let is_in_cow = self.cows.find(index).is_some();
        match op {
            _ if !is_in_cow && self.get(index) == 0 => done_to(index + 1),
            // The base must keep the space too.
            Op::Discard { .. } => done_to(index + 1),
            _ => self.route_write(index, part),
        }
    }

    /// Makes holes of clusters of one leaf.
    fn unmap(&mut self, range: Range<u32>) -> Result<(), Route> {
        let in_cow: Vec<_> = self.cows.indexes().filter(|index| range.contains(index)).collect();
        if in_cow.is_empty() && range.clone().all(|index| self.get(index) == 0) {
            return Ok(());
        }
        if in_cow.iter().filter_map(|&index| self.cows.find(index)).any(|it| it.in_flight > 0) {
            return Err(Route::Wait);
        }
        let slot = self.take_slot().ok_or(Route::Blocked)?;
        self.record.sequence += 1;
        let (sequence, volume) = (self.record.sequence, self.record.id);
        self.shared
            .journal
            .record(slot, &Entry { sequence, volume, range: range.clone(), ..Entry::default() });
        self.changes.slots.push(slot);
        self.changes.leaves.insert(range.start / LEAF);
        self.touch();
        for index in in_cow {
            self.cancel_cow(index);
            self.hint(index, Hint::HOLE);
        }
        self.clear(range);
        self.notify();
        if !self.shared.has_discards.swap(true, Ordering::Relaxed) {
            self.shared.commit_thread.notify();
        }
        Ok(())
    }

    pub(super) fn clear(&mut self, range: Range<u32>) {
        for index in range {
            self.unflushed.forget(index);
            if self.get(index) != 0 {
                self.set(index, 0);
                self.hint(index, Hint::HOLE);
            }
        }
    }

    /// Starts giving the volume its own copy of a cluster, and returns whether it shares one there.
    pub(crate) fn start_copy(&mut self, index: u32) -> Result<bool, Route> {
        let is_shared = self.get(index) != 0 && !self.owns(index);
        if self.shared.health.is_suspended() {
            return Err(Route::Blocked);
        }
        if is_shared && self.cows.find(index).is_none() {
            self.start_cow(index)?;
            self.cows.find_mut(index).into_iter().for_each(|cow| cow.is_copy = true);
        }
        Ok(is_shared)
    }

    #[inline]
    fn to_base(&self, cluster: u32, part: Range<u32>, is_claim: bool) -> Route {
        let at = self.shared.geometry.bytes(cluster) + u64::from(part.start);
        Route::Base { at, len: part.end - part.start, is_claim }
    }
}
