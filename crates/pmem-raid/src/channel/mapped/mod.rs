//! The data path for members that are mapped (DAX). It copies a batch at a time, straight between
//! the guest and the mappings.
//!
//! | Level | Steps, each ended by one fence |
//! |---|---|
//! | Linear, 0 | Data |
//! | 1, 10 | A header that lists the ranges; data to every mirror |
//! | 5, 6 | Parity without the old data, to the log; its header; data and parity; a blank header |
//!
//! A request that meets a bad page, or a member that is not in sync, goes to the stripe workers.

mod headers;
mod mirrors;
mod parity;
mod plain;

use std::task::{Poll, Waker};
use std::{io, ptr};

use super::work::{BatchLimit, InFlight, Piece, Work};
use crate::Persistence;
use crate::geometry::{Mask, ROW, bit, each};
use crate::kernels::Parity;
use crate::pmem::window::{Page, ZEROS};
use crate::shared::{CachedView, StripeGuard};
use crate::stripe::buffer::Buffer;

/// The pieces in a batch: 128 KiB, so that large requests take turns with the core's other devices.
const BATCH: usize = 32;

pub(super) struct MappedPath {
    guard: StripeGuard,
    /// The writes of the transaction under way.
    batch: Vec<Piece>,
    /// For each write in `batch`, the members that log it.
    loggers: Vec<Mask>,
    /// For each write in `batch` of a parity array, its addresses.
    jobs: Vec<Parity>,
    /// Pieces that need no lock, each with its member.
    plain: Vec<(Piece, usize)>,
    /// The members that the transaction has reached.
    reached: Mask,
    /// Whether a page of a file has faulted during the transaction, so that the stripe workers have
    /// to repeat it.
    has_faulted: bool,
    kept: Buffer,
    spare: Box<Page>,
}

impl MappedPath {
    pub(super) fn new(cached: &CachedView) -> io::Result<Self> {
        Ok(Self {
            guard: StripeGuard::new(&cached.shared),
            batch: Vec::with_capacity(2 * BATCH),
            loggers: Vec::with_capacity(BATCH),
            jobs: Vec::with_capacity(BATCH),
            plain: Vec::with_capacity(BATCH),
            reached: 0,
            has_faulted: false,
            kept: Buffer::new(2 * BATCH * ROW)?,
            spare: Box::new(ZEROS.clone()),
        })
    }

    /// Starts a transaction, unless one is under way. Returns whether it took any pieces.
    #[inline]
    pub(super) fn write(
        &mut self,
        work: &mut Work,
        cached: &mut CachedView,
        waker: &Waker,
    ) -> bool {
        let rows = BATCH.min(cached.shared.geometry.transaction_rows());
        let taker = (&mut self.guard, BatchLimit { rows, merges: false, needs_lane: true });
        if taker.0.is_live || !work.writes.take_batch(&cached.shared, taker, &mut self.batch, waker)
        {
            return false;
        }
        // Only a view that was current after the rows were locked is safe to write under.
        let (is_current, is_parity) = (!cached.refresh(), cached.shared.geometry.parities() > 0);
        self.loggers.clear();
        self.reached = cached.view.writable;
        if !is_current {
            self.batch.drain(..).rev().for_each(|piece| work.writes.queue.push_front(piece.span));
        } else if is_parity {
            self.write_parity(work, cached);
        } else {
            self.write_mirrors(work, cached);
        }
        if !self.guard.is_live {
            self.batch.drain(..).for_each(|piece| work.stripe_writes.push(piece.span));
            self.guard.release();
        }
        self.finish(work, cached, waker);
        true
    }

    /// Releases a lane or a reservation that was held while waiting for rows.
    pub(super) fn rest(&mut self) {
        if !self.guard.is_live {
            self.guard.release();
        }
    }

    /// Ends the transaction under way, if any, as soon as the superblocks allow it.
    #[inline]
    pub(super) fn finish(&mut self, work: &mut Work, cached: &mut CachedView, waker: &Waker) {
        if !self.guard.is_live {
            return;
        }
        if std::mem::take(&mut self.has_faulted) {
            self.guard.abandon();
            self.batch.drain(..).for_each(|piece| work.stripe_writes.push(piece.span));
            return;
        }
        let Poll::Ready(result) = cached.poll_settled(self.guard.rows(), self.reached, waker)
        else {
            return;
        };
        if result.is_ok() && cached.shared.geometry.parities() > 0 {
            self.retire(cached);
            if !self.headers_are_sound(cached) {
                self.fail_members(cached);
                return waker.wake_by_ref();
            }
        }
        match result {
            Ok(()) => self.guard.release(),
            Err(_) => self.guard.abandon(),
        }
        self.batch.drain(..).for_each(|piece| work.in_flight.finish(piece.span, result));
    }

    /// The members with a bad page in the batch's rows or in the lane.
    #[inline]
    fn unsound(&self, cached: &CachedView) -> Mask {
        let (geometry, lane) = (&cached.shared.geometry, self.guard.lane());
        let is_unsound = |&member: &usize| {
            let media = cached.view.media(member);
            let own = |piece: &&Piece| geometry.group(piece.place.group) & bit(member) != 0;
            let is_sound =
                |p: &Piece| media.is_sound(geometry.data_start + p.place.offset, p.len());
            !(media.is_whole()
                || media.is_sound(geometry.header(lane, 0), ROW)
                    && media.is_sound(geometry.payload(lane), geometry.lane_rows * ROW)
                    && self.batch.iter().filter(own).all(is_sound))
        };
        each(self.reached & cached.view.writable).filter(is_unsound).map(bit).sum()
    }

    #[inline]
    fn has_met_bad_page(&self, cached: &CachedView) -> bool {
        self.unsound(cached) != 0
    }

    /// A page that faulted after writing had begun has lost what it was given. In a file the cause
    /// may be a lack of space, which only system calls can tell.
    #[inline]
    fn fail_members(&mut self, cached: &CachedView) {
        for member in each(self.unsound(cached)) {
            if cached.view.media(member).persistence != Persistence::DeviceDax {
                self.has_faulted = true;
            } else if let Some(device) = &cached.view.devices[member] {
                self.reached &= !bit(member);
                cached.shared.fail(device, "a write met a bad block");
            }
        }
    }
}

/// The data to prefetch while the piece before `next` is written.
#[inline]
fn ahead(in_flight: &InFlight, next: Option<&Piece>) -> *const u8 {
    let address = next.map_or(ptr::null_mut(), |next| in_flight.window(next.span).address());
    if address.is_null() { ZEROS.0.as_ptr() } else { address }
}
