//! The parts of discards and writes of zeros that cover whole rows.

use std::collections::VecDeque;
use std::ops::Range;
use std::task::Waker;

use bdev::{IoError, Op, Request};

use super::work::{InFlight, Span, Work};
use crate::geometry::{Geometry, ROW_BYTES};
use crate::shared::{IntentLimits, RowId, Shared, StripeGuard};

/// Some rows of one group that a request zeroes.
#[derive(Clone, Debug)]
pub(super) struct Zeroing {
    key: usize,
    pub(super) group: usize,
    pub(super) rows: Range<u64>,
}

impl Zeroing {
    /// A span that counts for as much of the request as these rows do. Its offset means nothing.
    pub(super) fn span(&self, geometry: &Geometry) -> Span {
        let len = (self.rows.end - self.rows.start) * ROW_BYTES * geometry.needed() as u64;
        Span { key: self.key, offset: 0, len }
    }
}

#[derive(Default)]
pub(super) struct Zeroings(pub(super) VecDeque<Zeroing>);

impl Zeroings {
    pub(super) fn fail_all(&mut self, geometry: &Geometry, all: &mut InFlight, error: IoError) {
        self.0.drain(..).for_each(|zeroing| all.finish(zeroing.span(geometry), Err(error)));
    }

    /// Locks and takes the first rows of the queue. If the very first is locked, `waker` is woken
    /// when that may have changed.
    pub(super) fn take(
        &mut self,
        shared: &Shared,
        guard: &mut StripeGuard,
        waker: &Waker,
    ) -> Option<Zeroing> {
        let first = self.0.front_mut()?;
        // This is 32 MiB of each member, which takes an eighth of the row locks.
        let limits = IntentLimits::get();
        let most = (limits.count as u64 / 4 * limits.narrow / ROW_BYTES).max(2);
        let id = |row| RowId { group: first.group, row };
        let mut lock_first = || {
            let has_lane = guard.claim_lane();
            let is_locked = has_lane && guard.try_lock(id(first.rows.start));
            if has_lane && !is_locked {
                guard.reserve(id(first.rows.start));
            }
            is_locked
        };
        if !lock_first() {
            shared.waiters.add(waker);
            lock_first().then_some(())?;
        }
        guard.unreserve();
        let (start, limit) = (first.rows.start, first.rows.end.min(first.rows.start + most));
        let end = (start + 1..limit).find(|&row| !guard.try_lock(id(row))).unwrap_or(limit);
        let taken = Zeroing { rows: start..end, ..*first };
        first.rows.start = end;
        if first.rows.is_empty() {
            self.0.pop_front();
        }
        Some(taken)
    }
}

impl Work {
    /// Queues a discard or a write of zeros, for an array that passes discards on. What does not
    /// cover whole rows takes the path of a write.
    pub(super) fn admit_zeroing(&mut self, span: Span, geometry: &Geometry) {
        let (start, end) = (span.offset, span.offset + span.len);
        let (whole, rows) = geometry.whole_rows(start..end).unwrap_or((end..end, 0..0));
        for group in geometry.groups().filter(|_| !rows.is_empty()) {
            self.zeroings.0.push_back(Zeroing { key: span.key, group, rows: rows.clone() });
        }
        for rest in [start..whole.start, whole.end..end].into_iter().filter(|it| !it.is_empty()) {
            self.writes.push(Span { offset: rest.start, len: rest.end - rest.start, ..span });
        }
    }
}

/// Whether the members may free the range that `request` changes.
pub(super) fn may_unmap(request: &Request) -> bool {
    matches!(request.op(), Op::Discard { .. } | Op::WriteZeroes { unmap: true, .. })
}
