//! Discards and zeroing, which make holes of whole subclusters.

use std::ops::Range;

use bdev::Op;

use super::{Map, Route};
use crate::format::{Kind, LEAF};

impl Map {
    /// Routes a discard or zeroing that begins with `part` of a cluster, and ends at byte `end` of
    /// the volume.
    pub(super) fn route_erase(&mut self, op: Op, index: u32, part: Range<u32>, end: u64) -> Route {
        let geometry = self.shared.geometry;
        let offset = geometry.bytes(index) + u64::from(part.start);
        let done_to = |sub: u64| Route::Done { len: geometry.offset_of(sub).min(end) - offset };
        let next = self.next_mapped(index);
        if next > index {
            return done_to(geometry.join(next, 0));
        }

        // Nothing can be written to the bytes beyond the volume's end.
        let is_to_end = end == self.record.size;
        let whole_end = if is_to_end { self.clusters() } else { geometry.locate(end).0 };
        let is_last = is_to_end && index + 1 == whole_end;
        let covered = geometry
            .covered(&(part.start..if is_last { geometry.cluster_size() } else { part.end }));
        let touched = geometry.touched(&part);
        // A thick volume keeps its own subclusters, so that it never has to wait for them again.
        let keeps_own =
            self.record.kind == Kind::Thick || matches!(op, Op::WriteZeroes { unmap: false, .. });
        if !keeps_own && part.start == 0 && index < whole_end {
            let indexes = index..whole_end.min((index + 1).next_multiple_of(LEAF));
            let range = geometry.join(indexes.start, 0)..geometry.join(indexes.end, 0);
            let outcome =
                if self.has_claims(indexes) { Err(Route::Wait) } else { self.unmap(range.clone()) };
            return outcome.err().unwrap_or_else(|| done_to(range.end));
        }

        let is_covered = covered.start == touched.start && !covered.is_empty();
        let subs = if is_covered { covered } else { touched.start..touched.start + 1 };
        let (run, is_owned) = self.lookup_owned(index, subs.clone());
        let subs =
            if keeps_own || run.place == 0 { subs.start..subs.start + run.len } else { subs };
        let range = geometry.range_of(index, subs.clone());
        if self.unclaimed(index, &subs) < subs.end - subs.start {
            return Route::Wait;
        }
        let is_whole = subs == (0..geometry.subclusters());
        match op {
            _ if run.place == 0 => done_to(range.end),
            // What is left of a cluster that was mapped whole becomes a piece.
            _ if is_covered
                && !(keeps_own && is_owned)
                && (is_whole || self.get(index) == 0 || self.reserve_pieces(1)) =>
            {
                self.unmap(range.clone()).err().unwrap_or_else(|| done_to(range.end))
            }
            Op::Discard { .. } => done_to(range.end),
            _ => self.route_write(
                index,
                part.start..part.end.min(subs.end * geometry.subcluster_size()),
            ),
        }
    }

    /// Makes holes of subclusters that lie in one leaf, and that are not claimed.
    fn unmap(&mut self, range: Range<u64>) -> Result<(), Route> {
        let slot = self.take_slot()?;
        self.record(slot, range.clone(), 0, None);
        self.clear(range);
        self.cover_pieces();
        self.shared.note_discard();
        Ok(())
    }
}
