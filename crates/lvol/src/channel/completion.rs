//! Completing a request once the base has done its part.

use std::sync::atomic::Ordering;

use bdev::{IoError, Op, Request};

use super::Claimed;
use super::split::{SplitRequest, SplitRequests, Stage};
use crate::Volume;
use crate::map::{Map, Outcome};

/// A flush, or a change that has to be durable, on its way through a commit.
pub(super) struct Flushing {
    ticket: Option<u64>,
    /// For a change, how often the volume had lost writes when it was made.
    losses: Option<u64>,
}

impl Flushing {
    pub(super) const FLUSH: Self = Self { ticket: None, losses: None };

    /// The result of the flush, or `None` while it has to wait. A draining channel has no guest
    /// left to hear of a loss, so the loss stays for the next flush to report.
    pub(super) fn outcome(
        &mut self,
        map: &mut Map,
        volume: &Volume,
        is_draining: bool,
    ) -> Option<Result<(), IoError>> {
        let activity = &volume.state.activity;
        if volume.shared().health.is_suspended() {
            return None;
        }
        let is_lost = match self.losses {
            Some(losses) => losses != activity.losses.load(Ordering::Acquire),
            None => activity.has_loss.load(Ordering::Acquire),
        };
        if !is_lost {
            let ticket = *self.ticket.get_or_insert_with(|| map.ask_flush());
            return map.flush_outcome(ticket);
        }
        if self.losses.is_none() && !is_draining {
            map.forget_loss();
            map.refuse_flushes(IoError::WritesLost);
            map.notify();
        }
        Some(Err(IoError::WritesLost))
    }
}

/// Returns a change or a flush to its user, who holds it if the base had no space.
#[inline]
pub(super) fn finish(
    request: Request,
    volume: &Volume,
    is_draining: bool,
    done: &mut Vec<Request>,
) {
    let activity = &volume.state.activity;
    match request.result() {
        Ok(()) => activity.note_success(&request),
        Err(IoError::NoSpace) if !is_draining && !request.is_failfast() => {
            activity.note_no_space(&request);
        }
        Err(_) => {}
    }
    done.push(request);
}

impl SplitRequests {
    #[inline]
    pub(super) fn part_ended(
        &mut self,
        key: usize,
        claim: Option<Claimed>,
        part: Request,
        volume: &Volume,
    ) {
        let (op, mut result) = (part.op(), part.result());
        self.spare.push(part);
        self.credit += 1;
        match claim {
            Some(Claimed::Shared { place }) => return self.shared_part_ended(key, place, result),
            Some(Claimed::Own { place, checksum }) => {
                self.ended.push((place, Outcome::of(result.map(|()| checksum))));
                checksum.inspect(|_| self.bounce.release());
            }
            None => {}
        }
        let split = &mut self.splits[key];
        if let (Op::Flush, &Stage::Verifying(moved, mark)) = (op, &split.stage) {
            result.unwrap_or_else(|error| volume.shared().flush_failed(error));
            split.is_verified = result.is_ok() && !volume.shared().health.is_suspended();
            if split.is_verified {
                volume.state.lock().verified(mark);
            }
            if result.is_err_and(IoError::is_transient) {
                split.stage = Stage::Routed;
            } else {
                // After a failure, the read finds what the volume is rolled back to.
                (split.stage, result) = (Stage::Routing(moved), Ok(()));
                self.ready.push_back(key);
            }
        }
        self.count_part(key, result);
    }

    #[inline]
    pub(super) fn count_part(&mut self, key: usize, result: Result<(), IoError>) {
        let split = &mut self.splits[key];
        split.parts -= 1;
        split.request.set_result(split.request.result().and(result));
        if let SplitRequest { stage: Stage::Routed, parts: 0, .. } = split {
            self.finished.push(key);
        }
    }

    /// Ends claims before their requests complete, so the map and the journal know of a write
    /// before its user does.
    #[inline]
    pub(super) fn end_parts(&mut self, volume: &Volume, done: &mut Vec<Request>) {
        if !self.ended.is_empty() {
            let mut map = volume.state.lock();
            self.ended.drain(..).for_each(|(place, outcome)| map.end_claim(place, outcome));
            map.claims_ended();
        }
        for number in 0..self.finished.len() {
            self.conclude_if_done(self.finished[number], volume, done);
        }
        self.finished.clear();
    }

    #[inline]
    pub(super) fn conclude_if_done(
        &mut self,
        key: usize,
        volume: &Volume,
        done: &mut Vec<Request>,
    ) {
        let split = &mut self.splits[key];
        let SplitRequest { stage: Stage::Routed, parts: 0, .. } = split else { return };
        if split.recoveries != volume.shared().health.recoveries()
            && split.request.op() != Op::Read
            && split.request.result().is_ok()
        {
            // A recovery may have dropped the request's first parts, and a flush may already have
            // reported that loss. So the request is repeated.
            split.stage = Stage::Routing(0);
            return self.ready.push_back(key);
        }
        let request = self.splits.remove(key).request;
        self.conclude(request, volume, done);
    }

    /// Completes a request whose I/O has ended, unless it must be durable and its mapping is not
    /// yet.
    #[inline]
    pub(super) fn conclude(&mut self, request: Request, volume: &Volume, done: &mut Vec<Request>) {
        if request.op() == Op::Read {
            return done.push(request);
        }
        let (activity, shared) = (&volume.state.activity, volume.shared());
        match request.result() {
            Ok(()) => {
                activity.note_change();
                if volume.state.is_dirty() && (request.is_fua() || shared.journal.is_missing()) {
                    let losses = Some(activity.losses.load(Ordering::Acquire));
                    return self.start(request, Stage::Flushing(Flushing { ticket: None, losses }));
                }
            }
            // The flush within a durable write may have failed. The commit thread's own flush will
            // tell.
            Err(error) if request.is_fua() && !error.is_transient() => _ = shared.ask_commit(),
            Err(_) => {}
        }
        finish(request, volume, self.is_draining, done);
    }

    /// Completes a flush that went straight to the base, unless writes may have been lost.
    #[inline]
    pub(super) fn conclude_flush(
        &mut self,
        request: Request,
        mark: u64,
        volume: &Volume,
        done: &mut Vec<Request>,
    ) {
        let (activity, shared) = (&volume.state.activity, volume.shared());
        let is_failed = request.result().is_err_and(|error| {
            shared.flush_failed(error);
            !error.is_transient()
        });
        if is_failed || shared.health.is_suspended() || activity.has_loss.load(Ordering::Acquire) {
            return self.start(request, Stage::Flushing(Flushing::FLUSH));
        }
        if request.result().is_ok() {
            activity.end_flush(mark);
        }
        finish(request, volume, self.is_draining, done);
    }
}
