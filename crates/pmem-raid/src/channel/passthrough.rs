//! The data path for requests that go to members with no copy and no lock: reads, flushes, and all
//! changes to an array without redundancy.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use bdev::{IoError, Op, Request};
use slab::Slab;

use super::work::{BACKLOG, Span, Work};
use crate::geometry::{bit, bytes, each};
use crate::shared::{CachedView, Failures, LOST, Shared};
use crate::stripe::member_io::MemberChannels;

/// A request is passed on in parts of at most this many bytes.
const MAX_BYTES: u64 = 2 << 20;

/// The least time between two [stamps](Passthrough::stamp) of one channel.
const STAMP_INTERVAL: Duration = Duration::from_millis(1);
/// The tag of a stamp, which belongs to no request.
const NO_SPAN: u64 = u64::MAX;

pub(super) struct Passthrough {
    pub(super) channels: MemberChannels,
    /// The spans in flight on members, by the tags of their requests.
    spans: Slab<Span>,
    /// Flushes in flight, each with its number, or 0 if it has none. Each keeps the last byte of its
    /// request until it may be acknowledged.
    flushes: VecDeque<(Span, u64)>,
    /// Whether requests fail fast. Without redundancy, they wait as long as the member holds them.
    is_redundant: bool,
    /// When the next stamp is due, or `None` if the members have no leases.
    next_stamp: Option<Instant>,
}

impl Passthrough {
    pub(super) fn new(channels: MemberChannels, shared: &Shared) -> Self {
        let is_redundant = shared.geometry.level.is_redundant();
        let next_stamp = shared.state().leasing.as_ref().map(|_| channels.now());
        Self { channels, spans: Slab::new(), flushes: VecDeque::new(), is_redundant, next_stamp }
    }

    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        self.channels.pending() > 0 || !self.flushes.is_empty()
    }

    fn request(&mut self, op: Op, offset: u64, span: Span, parent: &Request) -> Request {
        let mut request = self.channels.request(op, offset, self.spans.insert(span) as u64);
        request.set_fua(parent.is_fua());
        request.set_failfast(self.is_redundant || parent.is_failfast());
        request
    }

    /// Tells the members' leases of writes that go straight to the mappings. An empty write is
    /// enough for a lease to raise its counter.
    #[inline]
    pub(super) fn stamp(&mut self, cached: &CachedView) {
        if self.next_stamp.is_some_and(|next| self.channels.now() >= next) {
            self.submit_stamps(cached);
        }
    }

    #[cold]
    fn submit_stamps(&mut self, cached: &CachedView) {
        self.next_stamp = Some(self.channels.now() + STAMP_INTERVAL);
        self.channels.follow(&cached.view);
        for member in each(cached.view.writable) {
            let op = Op::WriteZeroes { len: 0, unmap: false };
            let mut request = self.channels.request(op, cached.shared.geometry.data_start, NO_SPAN);
            request.set_fua(true);
            self.channels.submit(member, request);
        }
    }

    /// Gives each member its share of a flush, a discard or a write of zeros, in one request.
    fn fan_out(&mut self, span: Span, work: &mut Work, cached: &CachedView) {
        let (geometry, op) = (&cached.shared.geometry, work.in_flight.request(span).op());
        let is_needless = op == Op::Flush && cached.view.is_direct;
        // A mirror that leaves later need not be given again what this flush has covered.
        let is_numbered = op == Op::Flush && self.is_redundant && !is_needless;
        let locks = &cached.shared.locks;
        let number = if is_numbered { locks.next_flush.fetch_add(1, SeqCst) } else { 0 };
        for member in each(if is_needless { 0 } else { cached.view.writable }) {
            let (op, start) = if op == Op::Flush {
                (op, 0)
            } else {
                let start = geometry.share(member, span.offset);
                match (op, geometry.share(member, span.offset + span.len) - start) {
                    (_, 0) => continue,
                    (Op::WriteZeroes { unmap, .. }, len) => (Op::WriteZeroes { len, unmap }, start),
                    (_, len) => (Op::Discard { len }, start),
                }
            };
            *work.in_flight.left(span) += 1;
            let (part, parent) = (Span { len: 1, ..span }, work.in_flight.request(span));
            let request = self.request(op, geometry.data_start + start, part, parent);
            self.channels.submit(member, request);
        }
        match op {
            Op::Flush => self.flushes.push_back((span, number)),
            _ => work.in_flight.finish(span, Ok(())),
        }
    }

    fn start(&mut self, work: &mut Work, cached: &CachedView) {
        let (geometry, view) = (&cached.shared.geometry, &cached.view);
        while let Some(&span) = work.forwarded.queue.front()
            && self.spans.len() + work.stripe_reads.queue.len() < BACKLOG
        {
            let op = work.in_flight.request(span).op();
            if view.is_stopped || !matches!(op, Op::Read | Op::Write) {
                work.forwarded.queue.pop_front();
                match view.is_stopped {
                    true => work.in_flight.finish(span, Err(LOST)),
                    false => self.fan_out(span, work, cached),
                }
            } else if let Some(piece) = work.forwarded.carve(geometry, MAX_BYTES) {
                // A request that has the guest's buffer cannot be abandoned.
                let is_dependable = |&m: &usize| view.quorum.is_none() || view.local & bit(m) != 0;
                let source = cached.source(&piece.place, view.readable).filter(is_dependable);
                let Some(member) = source.filter(|_| !cached.shared.awaits_replay()) else {
                    work.stripe_reads.push(piece.span);
                    continue;
                };
                let (parent, at) =
                    (work.in_flight.request(span), work.in_flight.window(piece.span).at);
                let offset = geometry.data_start + piece.place.offset;
                let mut request = self.request(op, offset, piece.span, parent);
                let viewed = request.data_mut().assign(parent.data(), at..at + piece.len());
                debug_assert!(viewed.is_ok());
                self.channels.submit(member, request);
                cached.count(bit(member));
            }
        }
    }

    pub(super) fn poll(&mut self, work: &mut Work, cached: &mut CachedView, waker: &Waker) {
        self.channels.follow(&cached.view);
        self.start(work, cached);
        let (shared, before) = (&cached.shared, self.spans.len());
        self.channels.poll(|outcome| {
            let Some(span) = self.spans.try_remove(bytes(outcome.tag)) else { return };
            let Err(error) = outcome.result else { return work.in_flight.finish(span, Ok(())) };
            match outcome.op {
                Op::Read if self.is_redundant => work.stripe_reads.push(span),
                op if op == Op::Flush || matches!(error, IoError::WritesLost | IoError::Fenced) => {
                    let mut failures = Failures::new(shared, "a flush");
                    failures.add(&outcome, error);
                    let resolved = failures.resolve();
                    work.in_flight
                        .finish(span, if self.is_redundant { resolved } else { Err(error) });
                }
                _ => work.in_flight.finish(span, Err(error)),
            }
        });
        if self.spans.len() < before && !work.forwarded.is_empty() {
            waker.wake_by_ref();
        }
        while let Some(&(span, number)) = self.flushes.front()
            && *work.in_flight.left(span) == 1
            && let Poll::Ready(result) = poll_flush_result(cached, waker)
        {
            self.flushes.pop_front();
            if number > 0 && result.and(work.in_flight.request(span).result()).is_ok() {
                cached.shared.locks.flushed.fetch_max(number, SeqCst);
            }
            work.in_flight.finish(span, result);
        }
    }
}

/// A member that missed a flush must be known to be out before the flush is acknowledged.
fn poll_flush_result(cached: &mut CachedView, waker: &Waker) -> Poll<Result<(), IoError>> {
    match cached.lost_writes() {
        Some(error) => Poll::Ready(Err(error)),
        None if cached.view.is_unwritten => Poll::Ready(Ok(())),
        None => cached.poll_settled(&[], 0, waker),
    }
}
