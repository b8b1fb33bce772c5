//! The path over mapped members: a batch at a time, straight between the guest and the mappings.
//!
//! | Level | Steps, each ended by one fence |
//! |---|---|
//! | Linear, 0 | Data |
//! | 1, 10 | A header that lists the ranges; data to every mirror |
//! | 5, 6 | Parity without the old data, to the log; its header; data and parity; a blank header |
//!
//! Whatever meets a bad page, or a member that is not in sync, goes to the clerks.

#![expect(unsafe_code, reason = "it calls the kernels on mappings and on guests' buffers")]

use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker};
use std::{io, ptr};

use super::work::{Appetite, Flights, Piece, Work};
use crate::desk::buffer::Buffer;
use crate::format::record::{Entry, Kind, Record};
use crate::geometry::{MOST_MEMBERS, Mask, ROW, ROW_BYTES, bit, each};
use crate::kernels::{Fence, Kernels, LINE, Parity, fence, field, prefetch};
use crate::pmem::media::{Page, Window, ZEROS};
use crate::shared::{Hold, Viewer};

/// The pieces in a batch: 128 KiB, so that large requests take turns with the core's other devices.
const BATCH: usize = 32;

pub(super) struct Fused {
    hold: Hold,
    /// The writes of the transaction under way.
    batch: Vec<Piece>,
    /// For each of them, the members that log it, and for a parity array its addresses.
    loggers: Vec<Mask>,
    jobs: Vec<Parity>,
    /// Pieces that need no lock, each with its member.
    plain: Vec<(Piece, usize)>,
    /// The members that the transaction has reached.
    reached: Mask,
    kept: Buffer,
    spare: Box<Page>,
}

impl Fused {
    pub(super) fn new(viewer: &Viewer) -> io::Result<Self> {
        Ok(Self {
            hold: Hold::new(&viewer.shared),
            batch: Vec::with_capacity(2 * BATCH),
            loggers: Vec::with_capacity(BATCH),
            jobs: Vec::with_capacity(BATCH),
            plain: Vec::with_capacity(BATCH),
            reached: 0,
            kept: Buffer::new(2 * BATCH * ROW)?,
            spare: Box::new(ZEROS.clone()),
        })
    }

    #[inline]
    pub(super) fn read(&mut self, work: &mut Work, viewer: &Viewer) {
        let (geometry, view) = (&viewer.shared.geometry, &*viewer.view);
        for _ in 0..BATCH {
            let Some(piece) = work.reads.carve(geometry, ROW_BYTES) else { break };
            match geometry.source(&piece.place, view.readable, viewer.near) {
                Some(member) => self.plain.push((piece, member)),
                None => work.hard_reads.push(piece.span),
            }
        }
        let offset = |piece: &Piece| geometry.data_start + piece.place.offset;
        self.approach_plain(viewer);
        for (index, (piece, member)) in self.plain.iter().enumerate() {
            let (next, its_member) = &self.plain[(index + 2).min(self.plain.len() - 1)];
            let (ahead, media) = (view.media(*its_member).at(offset(next), 0), view.media(*member));
            work.flights.window(piece.span).fill(media, offset(piece), ahead, &mut self.spare);
        }
        self.finish_plain(work, viewer);
    }

    /// For an array without redundancy.
    #[inline]
    pub(super) fn write_plain(&mut self, work: &mut Work, viewer: &Viewer) {
        let geometry = &viewer.shared.geometry;
        for _ in 0..BATCH {
            let Some(piece) = work.writes.carve(geometry, ROW_BYTES) else { break };
            self.plain.push((piece, piece.place.member));
        }
        self.approach_plain(viewer);
        for (index, (piece, member)) in self.plain.iter().enumerate() {
            let ahead = ahead(&work.flights, self.plain.get(index + 1).map(|(next, _)| next));
            let (media, offset) =
                (viewer.view.media(*member), geometry.data_start + piece.place.offset);
            work.flights.window(piece.span).stream(media, offset, ahead, &mut self.spare);
        }
        fence(Fence::Data);
        self.finish_plain(work, viewer);
    }

    #[inline]
    fn approach_plain(&self, viewer: &Viewer) {
        for (piece, member) in &self.plain {
            viewer
                .view
                .media(*member)
                .approach(viewer.shared.geometry.data_start + piece.place.offset);
        }
    }

    #[inline]
    fn finish_plain(&mut self, work: &mut Work, viewer: &Viewer) {
        let start = viewer.shared.geometry.data_start;
        for (piece, member) in self.plain.drain(..) {
            if viewer.view.media(member).is_sound(start + piece.place.offset, piece.len()) {
                viewer.count(bit(member));
                work.flights.finish(piece.span, Ok(()));
            } else {
                work.forwarded.push(piece.span);
            }
        }
    }

    /// Starts a transaction, unless one is under way. Returns whether it took any pieces.
    #[inline]
    pub(super) fn write(&mut self, work: &mut Work, viewer: &mut Viewer, waker: &Waker) -> bool {
        let rows = BATCH.min(viewer.shared.geometry.lane_rows);
        let taker = (&mut self.hold, Appetite { rows, merges: false, needs_lane: true });
        if taker.0.is_live || !work.writes.take_batch(&viewer.shared, taker, &mut self.batch, waker)
        {
            return false;
        }
        // What counts is the view from after the rows were taken.
        let (is_current, is_parity) = (!viewer.refresh(), viewer.shared.geometry.parities() > 0);
        self.loggers.clear();
        self.reached = viewer.view.writable;
        if !is_current {
            self.batch.drain(..).rev().for_each(|piece| work.writes.queue.push_front(piece.span));
        } else if is_parity {
            self.write_parity(work, viewer);
        } else {
            self.write_mirrors(work, viewer);
        }
        if !self.hold.is_live {
            self.batch.drain(..).for_each(|piece| work.hard_writes.push(piece.span));
            self.hold.release();
        }
        self.finish(work, viewer, waker);
        true
    }

    /// Gives up a lane or a reservation that it was holding while it waited for rows.
    pub(super) fn rest(&mut self) {
        if !self.hold.is_live {
            self.hold.release();
        }
    }

    /// Ends the transaction under way, if any, as soon as the superblocks allow it.
    #[inline]
    pub(super) fn finish(&mut self, work: &mut Work, viewer: &mut Viewer, waker: &Waker) {
        if !self.hold.is_live {
            return;
        }
        let Poll::Ready(result) = viewer.poll_settled(self.hold.rows(), self.reached, waker) else {
            return;
        };
        if result.is_ok() && viewer.shared.geometry.parities() > 0 {
            self.retire(viewer);
            if !self.headers_are_sound(viewer) {
                self.fail_members(viewer);
                return waker.wake_by_ref();
            }
        }
        self.hold.release();
        self.batch.drain(..).for_each(|piece| work.flights.finish(piece.span, result));
    }

    fn write_mirrors(&mut self, work: &mut Work, viewer: &Viewer) {
        let (geometry, view) = (&viewer.shared.geometry, &*viewer.view);
        let mirrors = |piece: &Piece| geometry.group(piece.place.group) & view.writable;
        self.loggers.extend(self.batch.iter().map(mirrors));
        for piece in &self.batch {
            let offset = geometry.data_start + piece.place.offset;
            each(mirrors(piece)).for_each(|member| view.media(member).approach(offset));
        }
        if self.has_met_bad_page(viewer) {
            return;
        }
        self.hold.lane_state().logged_under.store(0, Relaxed);
        self.write_headers(Kind::Intent, viewer);
        if !self.headers_are_sound(viewer) {
            return;
        }
        self.hold.is_live = true;
        let mut targets = [ptr::null_mut(); MOST_MEMBERS];
        for (index, piece) in self.batch.iter().enumerate() {
            let (offset, mut count) = (geometry.data_start + piece.place.offset, 0);
            for member in each(self.loggers[index]) {
                targets[count] = view.media(member).at(offset, piece.len());
                count += 1;
            }
            let from = work.flights.window(piece.span).source(&mut self.spare);
            let ahead = ahead(&work.flights, self.batch.get(index + 1));
            // SAFETY: all ranges are mapped and of the piece's length, and start at a sector.
            unsafe { (Kernels::best().spread)(from, &targets[..count], piece.len(), ahead) };
            viewer.count(self.loggers[index]);
        }
        fence(Fence::Data);
        self.fail_members(viewer);
    }

    fn write_parity(&mut self, work: &mut Work, viewer: &Viewer) {
        let kernels = Kernels::best();
        self.plan_parity(work, viewer);
        for job in &self.jobs {
            // As `Media::approach` does.
            [job.old, job.data, job.parity[0], job.parity[1]].into_iter().for_each(prefetch);
        }
        for (index, job) in self.jobs.iter().enumerate() {
            // SAFETY: `plan_parity` took every address from a mapping, for the job's length.
            unsafe { (kernels.log_partial)(job, self.jobs.get(index + 1).unwrap_or(job)) };
        }
        fence(Fence::Payload);
        if self.batch.is_empty() || self.has_met_bad_page(viewer) {
            return;
        }
        self.write_headers(Kind::Partial, viewer);
        if !self.headers_are_sound(viewer) {
            return self.retire(viewer);
        }
        self.hold.is_live = true;
        for (index, (piece, job)) in self.batch.iter().zip(&self.jobs).enumerate() {
            let from = work.flights.window(piece.span).source(&mut self.spare);
            // SAFETY: as above, and the window has that length too.
            unsafe { (kernels.apply)(from, job, ahead(&work.flights, self.batch.get(index + 1))) };
            viewer.count(self.loggers[index] | bit(piece.place.member));
        }
        fence(Fence::Data);
        self.fail_members(viewer);
    }

    /// Keeps the pieces whose data and parity are all in sync, and finds their addresses.
    #[inline]
    fn plan_parity(&mut self, work: &mut Work, viewer: &Viewer) {
        let (geometry, view) = (&viewer.shared.geometry, &*viewer.view);
        let (payload, kept) = (geometry.payload(self.hold.lane()), self.kept.as_mut_ptr());
        let mut logged = [0; MOST_MEMBERS];
        self.jobs.clear();
        self.batch.retain(|piece| {
            let (row, member, len) = (piece.id().row, piece.place.member, piece.len());
            let roles = geometry.roles(row);
            if (roles.parity_mask() | bit(member)) & !view.readable != 0 || row >= view.synced {
                work.hard_writes.push(piece.span);
                return false;
            }
            let at = |member| view.media(member).at(geometry.data_start + piece.place.offset, len);
            let (unit, has_q) = (roles.unit(member), roles.parities == 2);
            let is_pair = roles.units() == 2 && view.readable == geometry.all();
            let old = if is_pair { unit ^ 1 } else { unit };
            let holders = [roles.parity(0), roles.parity(roles.parities - 1)];
            let first_kept = self.jobs.len() * roles.parities;
            self.jobs.push(Parity {
                len,
                has_q,
                data: at(member),
                weight: field::power(unit),
                old: at(roles.data(old)),
                old_weight: field::power(old),
                parity: holders.map(at),
                log: holders.map(|m| view.media(m).at(payload + logged[m] * ROW_BYTES, len)),
                kept: [0, 1].map(|nth| kept.wrapping_add((first_kept + nth) * ROW)),
            });
            each(roles.parity_mask()).for_each(|holder| logged[holder] += 1);
            self.loggers.push(roles.parity_mask());
            true
        });
    }

    /// The members that log the transaction, less those that have left.
    fn peers(&self, viewer: &Viewer) -> Mask {
        self.loggers.iter().fold(0, |any, &those| any | those) & self.reached & viewer.view.writable
    }

    fn write_headers(&mut self, kind: Kind, viewer: &Viewer) {
        let (peers, transaction) = (self.peers(viewer), self.hold.transaction());
        let record = Record { kind, transaction, peers, payload_checksum: 0 };
        let offset = viewer.shared.geometry.header(self.hold.lane(), 0);
        for member in each(peers) {
            let own = self.batch.iter().zip(&self.loggers).filter(|(_, m)| *m & bit(member) != 0);
            let entries = own.map(|(Piece { place, span }, _)| {
                let subject = if kind == Kind::Intent { place.group } else { place.member };
                Entry::new(place.offset, crate::geometry::bytes(span.len), subject)
            });
            let len = record.encode(entries, &mut self.spare.0);
            let (from, to) = (self.spare.0.as_ptr(), viewer.view.media(member).at(offset, len));
            // SAFETY: both have `len` bytes, which is whole lines, and a header starts a page.
            unsafe { (Kernels::best().spread)(from, &[to], len, from) };
        }
        fence(Fence::Header);
    }

    fn retire(&mut self, viewer: &Viewer) {
        let offset = viewer.shared.geometry.header(self.hold.lane(), 0);
        for member in each(self.peers(viewer)) {
            let zeros = Window { data: None, at: 0, len: LINE };
            zeros.stream(viewer.view.media(member), offset, ptr::null(), &mut self.spare);
        }
        fence(Fence::Retirement);
    }

    fn headers_are_sound(&self, viewer: &Viewer) -> bool {
        let offset = viewer.shared.geometry.header(self.hold.lane(), 0);
        each(self.peers(viewer)).all(|member| viewer.view.media(member).is_sound(offset, ROW))
    }

    /// The members with a bad page in the batch's rows or in the lane.
    #[inline]
    fn unsound(&self, viewer: &Viewer) -> Mask {
        let (geometry, lane) = (&viewer.shared.geometry, self.hold.lane());
        let is_unsound = |&member: &usize| {
            let media = viewer.view.media(member);
            let own = |piece: &&Piece| geometry.group(piece.place.group) & bit(member) != 0;
            let is_sound =
                |p: &Piece| media.is_sound(geometry.data_start + p.place.offset, p.len());
            !(media.is_whole()
                || media.is_sound(geometry.header(lane, 0), ROW)
                    && media.is_sound(geometry.payload(lane), geometry.lane_rows * ROW)
                    && self.batch.iter().filter(own).all(is_sound))
        };
        each(self.reached & viewer.view.writable).filter(is_unsound).map(bit).sum()
    }

    #[inline]
    fn has_met_bad_page(&self, viewer: &Viewer) -> bool {
        self.unsound(viewer) != 0
    }

    /// A page that faulted after writing had begun has lost what it was given.
    #[inline]
    fn fail_members(&mut self, viewer: &Viewer) {
        for member in each(self.unsound(viewer)) {
            self.reached &= !bit(member);
            if let Some(device) = &viewer.view.devices[member] {
                viewer.shared.fail(device, "a write met a bad block, or no space");
            }
        }
    }
}

/// The data to prefetch while the piece before `next` is written.
#[inline]
fn ahead(flights: &Flights, next: Option<&Piece>) -> *const u8 {
    let address = next.map_or(ptr::null_mut(), |next| flights.window(next.span).address());
    if address.is_null() { ZEROS.0.as_ptr() } else { address }
}
