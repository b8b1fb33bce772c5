//! What goes to members as it is, with no copy and no lock: reads, flushes, and all changes to an
//! array without redundancy.

use std::collections::VecDeque;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use bdev::{IoError, Op, Request};
use slab::Slab;

use super::work::{BACKLOG, Span, Work};
use crate::desk::ports::Ports;
use crate::geometry::{bit, bytes, each};
use crate::shared::{Failures, LOST, Shared, Viewer};

/// A request is passed on in parts of at most this many bytes.
const MOST_BYTES: u64 = 2 << 20;

/// The least time between a channel's stamps, and the tag of their requests.
const STAMP_INTERVAL: Duration = Duration::from_millis(1);
const NO_SPAN: u64 = u64::MAX;

pub(super) struct Forwarder {
    pub(super) ports: Ports,
    /// By the tags of the members' requests.
    spans: Slab<Span>,
    /// Each keeps the last byte of its flight until it may be acknowledged.
    flushes: VecDeque<Span>,
    /// Without redundancy, a request waits for its member as long as that lets it.
    is_redundant: bool,
    /// There is none if the members have no leases.
    next_stamp: Option<Instant>,
}

impl Forwarder {
    pub(super) fn new(ports: Ports, shared: &Shared) -> Self {
        let is_redundant = shared.geometry.level.is_redundant();
        let next_stamp = shared.state().leasing.as_ref().map(|_| ports.now());
        Self { ports, spans: Slab::new(), flushes: VecDeque::new(), is_redundant, next_stamp }
    }

    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        self.ports.pending() > 0 || !self.flushes.is_empty()
    }

    fn request(&mut self, op: Op, offset: u64, span: Span, parent: &Request) -> Request {
        let mut request = self.ports.request(op, offset, self.spans.insert(span) as u64);
        request.set_durable(parent.is_durable());
        request.set_failfast(self.is_redundant || parent.is_failfast());
        request
    }

    /// Tells the members' leases of writes that go straight to the mappings. An empty write is
    /// enough for a lease to raise its counter.
    #[inline]
    pub(super) fn stamp(&mut self, viewer: &Viewer) {
        if self.next_stamp.is_some_and(|next| self.ports.now() >= next) {
            self.submit_stamps(viewer);
        }
    }

    #[cold]
    fn submit_stamps(&mut self, viewer: &Viewer) {
        self.next_stamp = Some(self.ports.now() + STAMP_INTERVAL);
        self.ports.follow(&viewer.view);
        for member in each(viewer.view.writable) {
            let op = Op::WriteZeroes { len: 0, unmap: false };
            let mut request = self.ports.request(op, viewer.shared.geometry.data_start, NO_SPAN);
            request.set_durable(true);
            self.ports.submit(member, request);
        }
    }

    /// Gives each member its share of a flush, a discard or a write of zeros, in one request.
    fn fan_out(&mut self, span: Span, work: &mut Work, viewer: &Viewer) {
        let (geometry, op) = (&viewer.shared.geometry, work.flights.request(span).op());
        let is_needless = op == Op::Flush && viewer.view.is_direct;
        for member in each(if is_needless { 0 } else { viewer.view.writable }) {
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
            *work.flights.left(span) += 1;
            let (part, parent) = (Span { len: 1, ..span }, work.flights.request(span));
            let request = self.request(op, geometry.data_start + start, part, parent);
            self.ports.submit(member, request);
        }
        match op {
            Op::Flush => self.flushes.push_back(span),
            _ => work.flights.finish(span, Ok(())),
        }
    }

    fn start(&mut self, work: &mut Work, viewer: &Viewer) {
        let (geometry, view) = (&viewer.shared.geometry, &viewer.view);
        while let Some(&span) = work.forwarded.queue.front()
            && self.spans.len() + work.hard_reads.queue.len() < BACKLOG
        {
            let op = work.flights.request(span).op();
            if view.is_stopped || !matches!(op, Op::Read | Op::Write) {
                work.forwarded.queue.pop_front();
                match view.is_stopped {
                    true => work.flights.finish(span, Err(LOST)),
                    false => self.fan_out(span, work, viewer),
                }
            } else if let Some(piece) = work.forwarded.carve(geometry, MOST_BYTES) {
                // A request that has the guest's buffer cannot be abandoned.
                let is_dependable = |&m: &usize| view.quorum.is_none() || view.local & bit(m) != 0;
                let source = viewer.source(&piece.place, view.readable).filter(is_dependable);
                let Some(member) = source else {
                    work.hard_reads.push(piece.span);
                    continue;
                };
                let (parent, at) = (work.flights.request(span), work.flights.window(piece.span).at);
                let offset = geometry.data_start + piece.place.offset;
                let mut request = self.request(op, offset, piece.span, parent);
                let viewed = request.data_mut().assign(parent.data(), at..at + piece.len());
                debug_assert!(viewed.is_ok());
                self.ports.submit(member, request);
                viewer.count(bit(member));
            }
        }
    }

    pub(super) fn poll(&mut self, work: &mut Work, viewer: &mut Viewer, waker: &Waker) {
        self.ports.follow(&viewer.view);
        self.start(work, viewer);
        let (shared, before) = (&viewer.shared, self.spans.len());
        self.ports.poll(|outcome| {
            let Some(span) = self.spans.try_remove(bytes(outcome.tag)) else { return };
            let Err(error) = outcome.result else { return work.flights.finish(span, Ok(())) };
            match outcome.op {
                Op::Read if self.is_redundant => work.hard_reads.push(span),
                op if op == Op::Flush || matches!(error, IoError::WritesLost | IoError::Fenced) => {
                    let mut failures = Failures::new(shared, "a flush");
                    failures.add(&outcome, error);
                    let resolved = failures.resolve();
                    work.flights
                        .finish(span, if self.is_redundant { resolved } else { Err(error) });
                }
                _ => work.flights.finish(span, Err(error)),
            }
        });
        if self.spans.len() < before && !work.forwarded.is_empty() {
            waker.wake_by_ref();
        }
        while let Some(&span) = self.flushes.front()
            && *work.flights.left(span) == 1
            && let Poll::Ready(result) = verdict(viewer, waker)
        {
            self.flushes.pop_front();
            work.flights.finish(span, result);
        }
    }
}

/// A member that missed a flush must be known to be out before the flush is acknowledged.
fn verdict(viewer: &mut Viewer, waker: &Waker) -> Poll<Result<(), IoError>> {
    match viewer.lost_writes() {
        Some(error) => Poll::Ready(Err(error)),
        None if viewer.view.is_dormant => Poll::Ready(Ok(())),
        None => viewer.poll_settled(&[], 0, waker),
    }
}
