//! A channel's requests, and the parts of them that are still to be done.

use std::collections::VecDeque;
use std::task::Waker;

use bdev::{IoError, Op, Request};
use slab::Slab;

use super::zeroing::Zeroings;
use crate::geometry::{Geometry, Place, ROW, ROW_BYTES, bytes};
use crate::pmem::window::Window;
use crate::shared::{RowId, Shared, StripeGuard};

/// A data path with this many spans queued is given no more.
pub(super) const BACKLOG: usize = 256;

/// A part of a request, as a range of the array.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub(super) key: usize,
    pub(super) offset: u64,
    pub(super) len: u64,
}

/// A span that is contiguous on its member.
#[derive(Clone, Copy, Debug)]
pub(super) struct Piece {
    pub(super) span: Span,
    pub(super) place: Place,
}

impl Piece {
    #[inline]
    pub(super) fn len(&self) -> usize {
        bytes(self.span.len)
    }

    #[inline]
    pub(super) fn id(&self) -> RowId {
        RowId { group: self.place.group, row: self.place.offset / ROW_BYTES }
    }

    /// The byte range of the piece within its row. The piece must not cross rows.
    pub(super) fn range(&self) -> std::ops::Range<usize> {
        let start = bytes(self.place.offset) % ROW;
        start..start + self.len()
    }
}

/// Limits on what one batch takes.
#[derive(Clone, Copy)]
pub(super) struct BatchLimit {
    pub(super) rows: usize,
    /// Whether the batch takes several pieces of one row.
    pub(super) merges: bool,
    pub(super) needs_lane: bool,
}

#[derive(Default)]
pub(super) struct Spans {
    pub(super) queue: VecDeque<Span>,
    /// Scratch space for the pieces whose rows another transaction has locked.
    deferred: Vec<Span>,
}

impl Spans {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    #[inline]
    pub(super) fn push(&mut self, span: Span) {
        self.queue.push_back(span);
    }

    pub(super) fn fail_all(&mut self, in_flight: &mut InFlight, error: IoError) {
        self.queue.drain(..).for_each(|span| in_flight.finish(span, Err(error)));
    }

    /// Takes the next piece, which ends at the latest at a multiple of `unit`, a power of two.
    #[inline]
    pub(super) fn carve(&mut self, geometry: &Geometry, unit: u64) -> Option<Piece> {
        let first = self.queue.front_mut()?;
        let place = geometry.locate(first.offset);
        let len = first.len.min(place.room).min(unit - (first.offset & (unit - 1)));
        let span = Span { len, ..*first };
        (first.offset, first.len) = (first.offset + len, first.len - len);
        if first.len == 0 {
            self.queue.pop_front();
        }
        Some(Piece { span, place })
    }

    /// Locks the rows of some pieces and moves those to `batch`, which is empty. If there are
    /// spans and none can be had, `waker` is woken when that may have changed.
    #[inline]
    pub(super) fn take_batch(
        &mut self,
        shared: &Shared,
        (guard, limit): (&mut StripeGuard, BatchLimit),
        batch: &mut Vec<Piece>,
        waker: &Waker,
    ) -> bool {
        for is_last in [false, true] {
            let Some(first) = self.queue.front().map(|span| span.offset) else { break };
            if !limit.needs_lane || guard.claim_lane() {
                match limit.merges {
                    true => self.gather_rows(shared, guard, limit.rows, batch),
                    false => self.gather(shared, guard, limit.rows, batch),
                }
                while let Some(span) = self.deferred.pop() {
                    self.queue.push_front(span);
                }
                if !batch.is_empty() {
                    guard.unreserve();
                    return true;
                }
                let place = shared.geometry.locate(first);
                guard.reserve(RowId { group: place.group, row: place.offset / ROW_BYTES });
            }
            if !is_last {
                shared.waiters.add(waker);
            }
        }
        false
    }

    /// Locks up to `rows` and fills `batch` with one piece for each. Pieces whose rows are locked
    /// are skipped, and hold up no others.
    #[inline]
    fn gather(
        &mut self,
        shared: &Shared,
        guard: &mut StripeGuard,
        rows: usize,
        batch: &mut Vec<Piece>,
    ) {
        let mut budget = rows * shared.geometry.needed().clamp(2, 8);
        loop {
            let start = batch.len();
            for _ in 0..(rows - start).min(budget) {
                let Some(piece) = self.carve(&shared.geometry, ROW_BYTES) else { break };
                shared.locks.prefetch(piece.id());
                batch.push(piece);
            }
            let (end, mut kept) = (batch.len(), start);
            for index in start..end {
                let piece = batch[index];
                if guard.try_lock(piece.id()) {
                    batch[kept] = piece;
                    kept += 1;
                } else {
                    self.deferred.push(piece.span);
                }
            }
            batch.truncate(kept);
            budget -= end - start;
            if end == start {
                break;
            }
        }
    }

    /// Like [`gather`](Self::gather), but with any number of pieces for a row. A full batch still
    /// looks at the rest of its last stripe, since a row that gets all its data need not be read.
    fn gather_rows(
        &mut self,
        shared: &Shared,
        guard: &mut StripeGuard,
        rows: usize,
        batch: &mut Vec<Piece>,
    ) {
        let geometry = &shared.geometry;
        let stripe_of = |piece: &Piece| (piece.place.group, piece.place.offset / geometry.stripe);
        while self.deferred.len() < 2 * rows
            && let Some(piece) = self.carve(geometry, ROW_BYTES)
        {
            let is_full = guard.rows().len() == rows;
            if !is_full && guard.try_lock(piece.id()) || guard.rows().contains(&piece.id()) {
                batch.push(piece);
                continue;
            }
            let (span, room) = (piece.span, piece.place.room);
            match self.deferred.last_mut() {
                // The spans of different chunks stay apart, so that their number limits the search.
                Some(last)
                    if (last.key, last.offset + last.len) == (span.key, span.offset)
                        && room != geometry.stripe
                        && geometry.parities() > 0 =>
                {
                    last.len += span.len;
                }
                _ => self.deferred.push(span),
            }
            let ends_stripe = batch.last().map(stripe_of) != Some(stripe_of(&piece));
            if is_full && (ends_stripe || geometry.parities() == 0) {
                break;
            }
        }
    }
}

/// Requests in flight, each with how much of it is left.
pub(super) struct InFlight {
    in_flight: Slab<(Request, u64)>,
    pub(super) done: Vec<Request>,
}

impl InFlight {
    pub(super) fn new(depth: usize) -> Self {
        Self { in_flight: Slab::with_capacity(depth), done: Vec::with_capacity(depth) }
    }

    /// Adds a request, and returns the span that covers it. A flush counts as one byte.
    #[inline]
    pub(super) fn admit(&mut self, request: Request) -> Span {
        let (offset, len) = (request.offset(), request.size().max(1));
        Span { key: self.in_flight.insert((request, len)), offset, len }
    }

    #[inline]
    pub(super) fn request(&self, span: Span) -> &Request {
        &self.in_flight[span.key].0
    }

    /// How much is left of the span's request.
    pub(super) fn left(&mut self, span: Span) -> &mut u64 {
        &mut self.in_flight[span.key].1
    }

    #[inline]
    pub(super) fn window(&self, span: Span) -> Window<'_> {
        let request = self.request(span);
        let data = matches!(request.op(), Op::Read | Op::Write).then(|| request.data());
        Window { data, at: bytes(span.offset - request.offset()), len: bytes(span.len) }
    }

    #[inline]
    pub(super) fn finish(&mut self, span: Span, result: Result<(), IoError>) {
        let (request, left) = &mut self.in_flight[span.key];
        // A transient error must not hide one that another part of the request has met.
        if result.is_err() && !request.result().is_err_and(|earlier| !earlier.is_transient()) {
            request.set_result(result);
        }
        *left -= span.len;
        if *left == 0 {
            self.done.push(self.in_flight.remove(span.key).0);
        }
    }
}

/// The queues that a channel's data paths share.
pub(super) struct Work {
    pub(super) in_flight: InFlight,
    /// Reads that have no path yet, or that the mapped path is serving.
    pub(super) reads: Spans,
    /// Writes that have no path yet, or that the mapped path is serving.
    pub(super) writes: Spans,
    /// Spans for the passthrough path, each of which goes to one member.
    pub(super) forwarded: Spans,
    /// Reads for the stripe workers.
    pub(super) stripe_reads: Spans,
    /// Writes for the stripe workers.
    pub(super) stripe_writes: Spans,
    /// Whole rows to zero, for the stripe workers.
    pub(super) zeroings: Zeroings,
    /// Flushes of an array of replicas, for the stripe workers.
    pub(super) flushes: Spans,
    /// How many stripe workers have a batch.
    pub(super) busy_workers: usize,
    /// How many stripe workers have a batch of writes or flushes.
    pub(super) writing_workers: usize,
    /// The bytes in the batches that are being written through a log with flushes.
    pub(super) logging: u64,
    /// Whether a stripe worker is only retiring earlier transactions. No batch is taken meanwhile,
    /// so that a request remains for which the channel is polled until that is done.
    pub(super) is_retiring: bool,
}

impl Work {
    pub(super) fn new(depth: usize) -> Self {
        let spans = || Spans { queue: VecDeque::with_capacity(depth), deferred: Vec::new() };
        Self {
            in_flight: InFlight::new(depth),
            reads: spans(),
            writes: spans(),
            forwarded: spans(),
            stripe_reads: spans(),
            stripe_writes: spans(),
            zeroings: Zeroings::default(),
            flushes: spans(),
            busy_workers: 0,
            writing_workers: 0,
            logging: 0,
            is_retiring: false,
        }
    }

    #[inline]
    pub(super) fn has_stripe_work(&self) -> bool {
        !(self.stripe_reads.is_empty()
            && self.stripe_writes.is_empty()
            && self.flushes.is_empty()
            && self.zeroings.0.is_empty())
    }

    /// Whether enough writes wait for another batch of up to `rows`. A record and its flush cost
    /// as much as several writes, so a batch is either full or as large as all that are under way.
    pub(super) fn has_batch_to_log(&self, rows: usize) -> bool {
        let (enough, mut waiting) = (self.logging.min((rows * ROW) as u64), 0);
        self.stripe_writes.queue.iter().any(|span| {
            waiting += span.len;
            waiting >= enough
        })
    }

    pub(super) fn is_writing(&self) -> bool {
        self.writing_workers > 0 || !self.stripe_writes.is_empty() || !self.flushes.is_empty()
    }

    /// Whether the slower paths have reached [`BACKLOG`].
    #[inline]
    pub(super) fn is_backlogged(&self) -> bool {
        self.forwarded.queue.len() + self.stripe_reads.queue.len() + self.stripe_writes.queue.len()
            > BACKLOG
    }
}
