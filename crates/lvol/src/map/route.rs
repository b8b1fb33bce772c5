//! Where the next part of a request goes, when the table cannot say.

use std::ops::Range;

use bdev::{IoError, Op};

use super::copies::Purpose;
use super::{Condition, Hint, Map, Mark};
use crate::format::{Kind, Mask};

/// What becomes of the first bytes of a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// The bytes go to the base.
    Base {
        at: u64,
        len: u32,
    },
    /// The bytes go to a new place in the base, and the map must be told how the write ended.
    Claim {
        place: u64,
        len: u32,
        wants_checksum: bool,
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
        let route = match op {
            Op::Read => return self.route_read(index, part, is_verified),
            Op::Write if self.is_written_as_version_1(index) => {
                let at = geometry.bytes(self.get(index)) + u64::from(start);
                return Route::Base { at, len: part.end - start };
            }
            Op::Write => self.admit_change().map(|()| self.route_write(index, part)),
            _ => self.admit_change().map(|()| self.route_erase(op, index, part, offset + len)),
        };
        let (Ok(route) | Err(route)) = route;
        if route == Route::Full {
            self.is_held = true;
            self.shared.space().is_wanted = true;
            self.shared.commit_thread.notify();
        }
        route
    }

    /// Whether a write can leave a pool of version 1 as that, while an upgrade may yet fail. What
    /// stands on a volume, such as another pool, writes as it opens.
    #[inline]
    fn is_written_as_version_1(&self, index: u32) -> bool {
        self.shared.health.awaits_upgrade()
            && self.record.content == 0
            && self.condition == Condition::Sound
            && !self.shared.health.is_suspended()
            && self.owns(index)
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

    #[inline]
    fn route_read(&self, index: u32, part: Range<u32>, is_verified: bool) -> Route {
        let subs = self.shared.geometry.touched(&part);
        let run = self.lookup(index, subs.clone());
        if run.place != 0
            && self.unflushed.has_unverified(index, Mask::of(subs.start..subs.start + run.len))
        {
            match (self.shared.health.is_suspended(), is_verified) {
                (true, _) => return Route::Wait,
                (false, false) => return Route::Verify(self.mark()),
                (false, true) => {}
            }
        }
        let (at, len) = self.bytes_of(run.place, run.len, &part);
        if run.place == 0 { Route::Done { len: len.into() } } else { Route::Base { at, len } }
    }

    /// Where `part` of a cluster begins in the base, and how many of its bytes lie there, if the
    /// first `count` subclusters that it touches are at `place`.
    #[inline]
    fn bytes_of(&self, place: u64, count: u32, part: &Range<u32>) -> (u64, u32) {
        let (geometry, size) = (self.shared.geometry, self.shared.geometry.subcluster_size());
        let skip = part.start & (size - 1);
        (
            geometry.offset_of(place) + u64::from(skip),
            (count * size - skip).min(part.end - part.start),
        )
    }

    #[inline]
    pub(super) fn route_write(&mut self, index: u32, part: Range<u32>) -> Route {
        let geometry = self.shared.geometry;
        let Range { start, end: touched_end } = geometry.touched(&part);
        let end = start + self.unclaimed(index, &(start..touched_end));
        if end == start {
            return Route::Wait;
        }
        let (run, is_owned) = self.lookup_owned(index, start..end);
        if is_owned {
            let (at, len) = self.bytes_of(run.place, run.len, &part);
            let admitted = self.admit_overwrite(&(run.place..run.place + u64::from(run.len)));
            return admitted.map_or_else(
                |refusal| refusal,
                |()| {
                    self.publish_writable(index);
                    Route::Base { at, len }
                },
            );
        }

        let covered = geometry.covered(&part);
        let route = match covered.start == start && !covered.is_empty() {
            true => {
                let (mut unowned, limit) = (start + run.len, end.min(covered.end));
                while unowned < limit
                    && let (next, false) = self.lookup_owned(index, unowned..limit)
                {
                    unowned += next.len;
                }
                self.route_claim(index, start..unowned.min(limit), touched_end - start)
            }
            false => self.copy_for_write(index, start, run.place),
        };
        match route {
            Route::Full if self.record.kind == Kind::Thick => {
                self.complete_home(index, Purpose::Write)
            }
            route => route,
        }
    }

    #[inline]
    fn route_claim(&mut self, index: u32, subs: Range<u32>, wanted: u32) -> Route {
        let size = self.shared.geometry.subcluster_size();
        match self.claim(index, subs, wanted) {
            Ok(claim) => {
                let (place, len) = (claim.place, (claim.subs.end - claim.subs.start) * size);
                Route::Claim { place, len, wants_checksum: self.wants_checksum(len) }
            }
            Err(refusal) => refusal,
        }
    }

    /// Lets writes go straight to a cluster that the volume owns whole, if nothing needs to hear of
    /// them.
    #[inline]
    fn publish_writable(&self, index: u32) {
        let (geometry, cluster) = (self.shared.geometry, self.get(index));
        if let Some(table) = &self.table
            && cluster != 0
            && !self.unflushed.is_unverified(index)
            && !self.has_claims(index..index + 1)
            && !self.pending.is_checksummed(&geometry.range_of(cluster, 0..geometry.subclusters()))
            && self.owns(index)
        {
            table.set(index, Hint::writable(cluster));
        }
    }
}
