//! Requests that span clusters, find a hole, allocate, unmap or wait for a commit.

use std::collections::VecDeque;

use bdev::{IoError, Op, Request};
use guest_mem::Scatter;
use slab::Slab;

use super::bounce::Bounce;
use super::completion::{Flushing, finish};
use super::merge::Merged;
use super::{ChannelGuard, Claimed, InFlight};
use crate::epoch::Participant;
use crate::format::Kind;
use crate::map::{Hint, Mark, Outcome, Route};

/// The work that one poll may do, counted in bytes zeroed. Every step counts as at least
/// `STEP_COST`.
const BUDGET: u32 = 256 << 10;
const STEP_COST: u32 = 2 << 10;

pub(super) enum Stage {
    /// This many bytes of the request are done or sent on.
    Routing(u64),
    /// The request waits for its parts.
    Routed,
    /// The read waits for a flush of the base, and then goes on after this many bytes.
    Verifying(u64, Mark),
    /// The request waits for a commit.
    Flushing(Flushing),
}

pub(super) struct SplitRequest {
    pub(super) request: Request,
    pub(super) stage: Stage,
    pub(super) parts: usize,
    /// Whether the base has been flushed for this read.
    pub(super) is_verified: bool,
    /// How many recoveries the pool had made when the request's first part was routed.
    pub(super) recoveries: u64,
}

impl SplitRequest {
    /// Makes `part` write `len` bytes of the request, from byte `skip` on, to a place that is claimed.
    #[inline]
    pub(super) fn first_write(&self, mut part: Request, skip: u64, at: u64, len: u32) -> Request {
        make_part(&mut part, &self.request, skip, at, len, false);
        // The commit that makes the mapping durable flushes the data as well.
        part.set_fua(false);
        part.set_failfast(self.request.is_failfast());
        part
    }
}

pub(super) struct SplitRequests {
    pub(super) splits: Slab<SplitRequest>,
    pub(super) ready: VecDeque<usize>,
    /// The keys of the requests that go on when the channel is notified.
    waiting: Vec<usize>,
    /// Idle requests, to be used for parts.
    pub(super) spare: Vec<Request>,
    /// How many more parts may be in flight. They are made as they are needed.
    pub(super) credit: usize,
    view: Scatter,
    pub(super) bounce: Bounce,
    pub(super) merged: Vec<Merged>,
    /// The place of each shared claim, with a request whose part of it has ended.
    pub(super) sharing: Vec<(u64, usize)>,
    /// The places of the claims that have ended in this poll, and how.
    pub(super) ended: Vec<(u64, Outcome)>,
    /// The split requests whose last part has ended in this poll.
    pub(super) finished: Vec<usize>,
    pub(super) is_draining: bool,
}

impl SplitRequests {
    pub(super) fn new(depth: usize) -> Self {
        Self {
            splits: Slab::with_capacity(depth),
            ready: VecDeque::with_capacity(depth),
            waiting: Vec::with_capacity(depth),
            spare: Vec::new(),
            credit: depth,
            view: Scatter::with_capacity(32),
            bounce: Bounce::default(),
            merged: Vec::new(),
            sharing: Vec::new(),
            ended: Vec::with_capacity(depth),
            finished: Vec::with_capacity(depth),
            is_draining: false,
        }
    }

    #[inline]
    pub(super) fn add(&mut self, request: Request) {
        let is_flush = request.op() == Op::Flush;
        self.start(
            request,
            if is_flush { Stage::Flushing(Flushing::FLUSH) } else { Stage::Routing(0) },
        );
    }

    #[inline]
    pub(super) fn start(&mut self, request: Request, stage: Stage) {
        let split = SplitRequest { request, stage, parts: 0, is_verified: false, recoveries: 0 };
        self.ready.push_back(self.splits.insert(split));
    }

    pub(super) fn hurry(&mut self) {
        self.is_draining = true;
        self.ready.extend(self.waiting.drain(..));
    }

    #[inline]
    pub(super) fn is_due(&mut self, participant: &Participant) -> bool {
        if !self.waiting.is_empty() && participant.was_notified() {
            self.ready.extend(self.waiting.drain(..));
        }
        self.can_advance()
    }

    #[inline]
    pub(super) fn can_advance(&self) -> bool {
        !self.ready.is_empty() && self.credit > 0
    }

    /// Takes split requests a step further in turn, and appends parts to `to_base`. The map is locked only if
    /// one of them needs it, and then once for all.
    pub(super) fn advance(
        &mut self,
        guard: &mut ChannelGuard,
        to_base: &mut Vec<Request>,
        done: &mut Vec<Request>,
    ) {
        let ChannelGuard { in_flight, pin, table, geometry, volume } = guard;
        let (mut map, mut spent) = (None, 0);
        pin.enter();
        while spent < BUDGET
            && self.credit > 0
            && let Some(key) = self.ready.pop_front()
        {
            spent += STEP_COST;
            let split = &mut self.splits[key];
            let moved = match &mut split.stage {
                Stage::Routing(moved) => *moved,
                Stage::Routed | Stage::Verifying(..) => continue,
                Stage::Flushing(flushing) => {
                    let map = map.get_or_insert_with(|| volume.state.lock());
                    if let Some(outcome) = flushing.outcome(map, volume, self.is_draining) {
                        split.request.set_result(outcome);
                        finish(self.splits.remove(key).request, volume, self.is_draining, done);
                    } else {
                        map.await_change(pin.participant());
                        self.waiting.push(key);
                    }
                    continue;
                }
            };

            if moved == 0 {
                split.recoveries = volume.shared().health.recoveries();
            }
            let (op, left) = (split.request.op(), split.request.size() - moved);
            let offset = split.request.offset() + moved;
            let (index, start) = geometry.locate(offset);
            let room = geometry.cluster_size() - start;
            let len = u32::try_from(left).map_or(room, |left| left.min(room));
            let (hint, is_verified) = (table.get(index), split.is_verified);
            let route = match (op, hint.cluster(op == Op::Read)) {
                (Op::Read | Op::Write, Some(cluster)) => {
                    let at = geometry.bytes(cluster) + u64::from(start);
                    Route::Base { at, len }
                }
                (Op::Read, None) if hint == Hint::HOLE => Route::Done { len: len.into() },
                _ => {
                    let map = map.get_or_insert_with(|| volume.state.lock());
                    // The log takes a checksum of each write by itself.
                    let can_merge = op == Op::Write && !map.is_loggable();
                    let most = if can_merge { (room - len).into() } else { 0 };
                    map.route(
                        op,
                        offset,
                        left + self.bytes_following(offset + left, most),
                        is_verified,
                    )
                }
            };

            let route = match route {
                Route::Blocked => volume.shared().health.failure().map_or(route, Route::Fail),
                Route::Base { at, len: all } => Route::Base { at, len: all.min(len) },
                _ => route,
            };
            let mut pass = |mut part: Request, split, claim| {
                let sent = InFlight::Part { split, claim, epoch_slot: pin.hold() };
                part.set_tag(in_flight.insert(sent) as u64);
                to_base.push(part);
            };
            if let Route::Claim { place, len: all, .. } = route
                && all > len
            {
                let claim = (place, geometry.offset_of(place), all);
                let recoveries = volume.shared().health.recoveries();
                self.share_claim(key, claim, recoveries, |part, key, claim| {
                    pass(part, key, Some(claim))
                });
                continue;
            }
            let split = &mut self.splits[key];
            let mut send = |mut part: Request, split: &mut SplitRequest, claim| {
                part.set_failfast(split.request.is_failfast());
                pass(part, key, claim);
                split.parts += 1;
                self.credit -= 1;
            };
            let step = match route {
                Route::Claim { place, len, wants_checksum } => {
                    let part = self.spare.pop().unwrap_or_default();
                    let mut part = split.first_write(part, moved, geometry.offset_of(place), len);
                    let wants_checksum = wants_checksum && op == Op::Write;
                    let checksum = wants_checksum.then(|| self.bounce.take(&mut part)).flatten();
                    spent += checksum.map_or(0, |_| len);
                    send(part, split, Some(Claimed::Own { place, checksum }));
                    len.into()
                }
                Route::Base { at, len } => {
                    let mut part = self.spare.pop().unwrap_or_default();
                    let may_unmap = map.as_ref().is_some_and(|it| it.record.kind != Kind::Thick);
                    make_part(&mut part, &split.request, moved, at, len, may_unmap);
                    send(part, split, None);
                    len.into()
                }
                Route::Verify(mark) => {
                    let mut flush = self.spare.pop().unwrap_or_default();
                    flush.prepare(Op::Flush, 0);
                    send(flush, split, None);
                    split.stage = Stage::Verifying(moved, mark);
                    continue;
                }
                Route::Done { len } if op == Op::Read => {
                    map = None;
                    let len = u32::try_from(len).map_or(BUDGET, |len| len.min(BUDGET));
                    view(&mut self.view, &split.request, moved, len);
                    self.view.zero();
                    spent += len;
                    len.into()
                }
                Route::Done { len } => {
                    // A step over many clusters may have unmapped a whole leaf, so it costs more.
                    spent += if len > room.into() { BUDGET / 8 } else { STEP_COST };
                    len
                }
                Route::Full if self.is_draining || split.request.is_failfast() => {
                    // This write is no longer held. Other held writes set `is_held` again when they
                    // retry.
                    map.iter_mut().for_each(|map| map.notify());
                    split.request.set_result(Err(IoError::NoSpace));
                    left
                }
                Route::Fail(error) => {
                    split.request.set_result(Err(error));
                    left
                }
                Route::Wait | Route::Blocked | Route::Full => {
                    map.iter_mut().for_each(|map| map.await_change(pin.participant()));
                    self.waiting.push(key);
                    continue;
                }
            };
            if step < left && split.request.result().is_ok() {
                split.stage = Stage::Routing(moved + step);
                // A transfer keeps its turn, so that the base sees it in order.
                match route {
                    Route::Base { .. } | Route::Claim { .. } if self.credit > 0 => {
                        self.ready.push_front(key)
                    }
                    _ => self.ready.push_back(key),
                }
            } else {
                split.stage = Stage::Routed;
                self.conclude_if_done(key, volume, done);
            }
        }
    }
}

/// Makes `part` do `len` bytes of `whole`, from byte `skip` on, at offset `at` of the base. A
/// thick volume's zeros must keep their space there, which `may_unmap` decides.
#[inline]
fn make_part(part: &mut Request, whole: &Request, skip: u64, at: u64, len: u32, may_unmap: bool) {
    let op = match whole.op() {
        Op::WriteZeroes { unmap, .. } => {
            Op::WriteZeroes { len: len.into(), unmap: unmap && may_unmap }
        }
        transfer => {
            view(part.data_mut(), whole, skip, len);
            transfer
        }
    };
    part.prepare(op, at);
    part.set_fua(whole.is_fua());
}

#[inline]
#[expect(clippy::cast_possible_truncation, reason = "`skip` lies within the request's data")]
fn view(list: &mut Scatter, whole: &Request, skip: u64, len: u32) {
    let outcome = list.assign(whole.data(), skip as usize..skip as usize + len as usize);
    debug_assert!(outcome.is_ok());
}
