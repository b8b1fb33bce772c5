//! First writes that follow each other in one batch share a claim.
//!
//! The map is then searched and changed once for all, which is most of what a first write to memory
//! costs. The writes complete together, since the claim is mapped only once all of it is written.

use std::mem;

use bdev::{IoError, Op, Request};

use super::Claimed;
use super::split::{SplitRequests, Stage};
use crate::map::Outcome;

/// A claim that several requests write.
pub(super) struct Merged {
    place: u64,
    in_flight: usize,
    result: Result<(), IoError>,
}

impl SplitRequests {
    /// How many bytes the next requests write in a row from `start` on. It stops counting at `most`.
    #[inline]
    pub(super) fn bytes_following(&self, start: u64, most: u64) -> u64 {
        let mut len = 0;
        for split in self.ready.iter().take(self.credit - 1).map(|&key| &self.splits[key]) {
            let is_next = split.request.op() == Op::Write && split.request.offset() == start + len;
            if len >= most || !is_next || !matches!(split.stage, Stage::Routing(0)) {
                break;
            }
            len += split.request.size();
        }
        len
    }

    /// Shares out a claim of `len` bytes, which begins at byte `at` of the base, among request `key` and
    /// those that [follow](Self::bytes_following) it. `send` gets each part with its request's key.
    pub(super) fn share_claim(
        &mut self,
        mut key: usize,
        (place, mut at, mut len): (u64, u64, u32),
        recoveries: u64,
        mut send: impl FnMut(Request, usize, Claimed),
    ) {
        let mut in_flight = 0;
        loop {
            let split = &mut self.splits[key];
            let Stage::Routing(moved) = split.stage else { break };
            let left = split.request.size() - moved;
            let step = u32::try_from(left).map_or(len, |left| left.min(len));
            let part = self.spare.pop().unwrap_or_default();
            send(split.first_write(part, moved, at, step), key, Claimed::Shared { place });
            (split.parts, self.credit) = (split.parts + 1, self.credit - 1);
            (at, len, in_flight) = (at + u64::from(step), len - step, in_flight + 1);
            if u64::from(step) < left {
                split.stage = Stage::Routing(moved + u64::from(step));
                self.ready.push_front(key);
            } else {
                split.stage = Stage::Routed;
            }
            let Some(next) = (len > 0).then(|| self.ready.pop_front()).flatten() else { break };
            key = next;
            self.splits[key].recoveries = recoveries;
        }
        self.merged.push(Merged { place, in_flight, result: Ok(()) });
    }

    /// Notes that a part of a shared claim has ended. Its request goes on once all have.
    #[inline]
    pub(super) fn shared_part_ended(
        &mut self,
        key: usize,
        place: u64,
        result: Result<(), IoError>,
    ) {
        let Some(found) = self.merged.iter().position(|merged| merged.place == place) else {
            return;
        };
        let merged = &mut self.merged[found];
        (merged.in_flight, merged.result) = (merged.in_flight - 1, merged.result.and(result));
        self.sharing.push((place, key));
        if merged.in_flight > 0 {
            return;
        }
        let result = self.merged.swap_remove(found).result;
        self.ended.push((place, Outcome::of(result.map(|()| None))));
        let mut sharing = mem::take(&mut self.sharing);
        for (_, key) in sharing.extract_if(.., |(other, _)| *other == place) {
            self.count_part(key, result);
        }
        self.sharing = sharing;
    }
}
