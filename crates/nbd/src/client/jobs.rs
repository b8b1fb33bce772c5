//! A channel's requests, each cut into the pieces that the server takes.

use std::collections::VecDeque;
use std::time::Instant;

use bdev::{IoError, Op, Request};
use slab::Slab;

use super::handshake::ExportParams;
use super::link::{Link, Outcome, Owner, PIECE, Piece};
use crate::wire::{MAX_PAYLOAD, Order, can, command, flag};

/// The most data that a channel has on the wire, which bounds its mailbox.
const WINDOW: usize = 4 << 20;

struct Job {
    request: Request,
    /// The bytes that have been sent, and the furthest that have ever been answered.
    sent: u64,
    reached: u64,
    /// How many pieces of the request are on the wire.
    pieces: u32,
    is_queued: bool,
    /// Whether a flush is still to be sent, once all else is answered.
    owes_flush: bool,
    /// The first flush that can stand for this request's, once that has waited for another.
    covered_by: Option<u64>,
    was_lost: bool,
    /// When the request last made progress.
    since: Instant,
}

impl Job {
    /// The next piece of the request, or `None` if the server needs none.
    #[inline]
    fn next(&self, params: ExportParams, block: u32) -> Option<Order> {
        let (command, flags, most) = match self.request.op() {
            Op::Read => (command::READ, 0, PIECE),
            Op::Discard { .. } if params.has(can::TRIM) => (command::TRIM, 0, MAX_PAYLOAD),
            Op::WriteZeroes { unmap, .. } if params.has(can::WRITE_ZEROES) => {
                (command::WRITE_ZEROES, if unmap { 0 } else { flag::NO_HOLE }, MAX_PAYLOAD)
            }
            Op::Write | Op::WriteZeroes { .. } => (command::WRITE, 0, PIECE),
            _ => return None,
        };
        let most = most.min(params.most) & !(block - 1);
        let len = u32::try_from(self.request.size() - self.sent).map_or(most, |len| len.min(most));
        let is_forced = self.request.is_fua() && command != command::READ && params.has(can::FUA);
        let flags = if is_forced { flags | flag::FUA } else { flags };
        (len > 0).then(|| Order { command, flags, offset: self.request.offset() + self.sent, len })
    }

    /// Where a piece lies in the request's data.
    #[inline]
    fn place(&self, order: Order) -> usize {
        usize::try_from(order.offset - self.request.offset()).unwrap_or(usize::MAX)
    }

    /// A request that only waits its turn is making progress as long as the server is.
    #[inline]
    fn last_progress(&self, link: &Link) -> Instant {
        match &link.trouble {
            Some((_, since)) => self.since.min(*since),
            None if self.pieces == 0 && !self.was_lost => self.since.max(link.last_reply),
            None => self.since,
        }
    }
}

pub(super) struct Jobs {
    all: Slab<Job>,
    /// The jobs with something to send.
    queue: VecDeque<usize>,
    /// The bytes of data on the wire.
    load: usize,
    block: u32,
}

impl Jobs {
    pub(super) fn new(depth: usize, block: u32) -> Self {
        let (all, queue) = (Slab::with_capacity(depth), VecDeque::with_capacity(depth));
        Self { all, queue, load: 0, block }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    #[inline]
    pub(super) fn has_unsent(&self) -> bool {
        !self.queue.is_empty()
    }

    #[inline]
    pub(super) fn add(&mut self, request: Request, now: Instant) {
        self.queue.push_back(self.all.insert(Job {
            owes_flush: request.op() == Op::Flush,
            request,
            sent: 0,
            reached: 0,
            pieces: 0,
            is_queued: true,
            covered_by: None,
            was_lost: false,
            since: now,
        }));
    }

    /// Fails every request. The link must have taken over the pieces that are on the wire.
    pub(super) fn fail_all(&mut self, error: IoError, done: &mut Vec<Request>) {
        self.queue.clear();
        self.load = 0;
        for Job { mut request, .. } in self.all.drain() {
            request.set_result(Err(error));
            done.push(request);
        }
    }

    /// Gives the link as many pieces as it takes.
    #[inline]
    pub(super) fn send(&mut self, link: &mut Link, channel: usize, done: &mut Vec<Request>) {
        let Some(params) = link.connection.as_ref().map(|it| it.params) else { return };
        let mut put_off = 0;
        while let Some(&key) = self.queue.front().filter(|_| put_off < self.queue.len()) {
            let job = &mut self.all[key];
            job.owes_flush &=
                !job.covered_by.is_some_and(|it| link.history.unflushed.has_flushed(it));
            if let Some(error) = link.lack_of_space().filter(|_| job.request.op() != Op::Read) {
                job.request.set_result(Err(error));
            }
            let order = match job.next(params, self.block) {
                _ if job.request.result().is_err() => None,
                None if job.owes_flush && job.pieces == 0 && params.has(can::FLUSH) => {
                    Some(Order::FLUSH)
                }
                order => order,
            };
            let Some(order) = order else {
                self.queue.pop_front();
                job.is_queued = false;
                if job.pieces == 0 {
                    done.push(self.all.remove(key).request);
                }
                continue;
            };
            if order.command == command::FLUSH && link.is_flushing {
                // All that wait share the next flush, and hold up nothing else meanwhile.
                job.covered_by.get_or_insert(link.history.unflushed.next_flush());
                self.queue.rotate_left(1);
                put_off += 1;
                continue;
            }
            let fill = |payload: &mut [u8]| {
                let is_data = job.request.op() == Op::Write && !payload.is_empty();
                if !is_data || job.request.data().read_into(job.place(order), payload).is_err() {
                    payload.fill(0);
                }
            };
            let piece = Piece { job: key, order };
            if self.load >= WINDOW || !link.send(Owner::Channel(channel), piece, fill) {
                return;
            }
            job.since = job.last_progress(link);
            job.owes_flush = job.request.is_fua()
                && !matches!(order.command, command::READ | command::FLUSH)
                && order.flags & flag::FUA == 0;
            (job.sent, job.pieces) = (job.sent + u64::from(order.len), job.pieces + 1);
            self.load += order.payload() + order.yields();
        }
    }

    /// Takes the end of a piece, with the data if it was a read that succeeded.
    #[inline]
    pub(super) fn settle(
        &mut self,
        (Piece { job: key, order }, outcome, data): (Piece, Outcome, &[u8]),
        now: Instant,
        done: &mut Vec<Request>,
    ) {
        let job = &mut self.all[key];
        job.pieces -= 1;
        self.load -= order.payload() + order.yields();
        let is_flush = order.command == command::FLUSH;
        match outcome {
            None if is_flush => (job.owes_flush, job.was_lost) = (true, true),
            None => (job.sent, job.was_lost) = (0, true),
            Some(Err(error)) => job.request.set_result(Err(error)),
            Some(Ok(())) if is_flush => {}
            Some(Ok(())) => {
                let place = job.place(order);
                if !data.is_empty() && job.request.data().write(place, data).is_err() {
                    job.request.set_result(Err(IoError::OutOfRange));
                }
                let end = place as u64 + u64::from(order.len);
                if end > job.reached {
                    (job.reached, job.since) = (end, now);
                }
            }
        }
        if job.is_queued {
            return;
        }
        if outcome.is_none() || job.pieces == 0 && job.owes_flush {
            job.is_queued = true;
            self.queue.push_back(key);
        } else if job.pieces == 0 {
            done.push(self.all.remove(key).request);
        }
    }

    /// When the request that has waited longest last made progress.
    pub(super) fn oldest(&self, link: &Link) -> Option<Instant> {
        self.all.iter().map(|(_, job)| job.last_progress(link)).min()
    }

    /// Fails the requests that have timed out by `now`, and returns when the next one will.
    /// `limit` gives both time and error, from when a request last got any further. There is no
    /// connection, so all are queued.
    pub(super) fn expire(
        &mut self,
        link: &Link,
        now: Instant,
        limit: impl Fn(&Request, Instant) -> (Instant, IoError),
        done: &mut Vec<Request>,
    ) -> Option<Instant> {
        let mut next = None;
        self.queue.retain(|&key| {
            let job = &self.all[key];
            let (deadline, error) = limit(&job.request, job.last_progress(link));
            let is_late = job.pieces == 0 && deadline <= now;
            if is_late {
                let mut request = self.all.remove(key).request;
                request.set_result(Err(error));
                done.push(request);
            } else {
                next = Some(deadline.min(next.unwrap_or(deadline)));
            }
            !is_late
        });
        next
    }
}
