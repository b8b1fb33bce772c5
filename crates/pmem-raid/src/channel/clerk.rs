//! A task within a channel that takes batches of the hard work to its desk, one after the other.

use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

use bdev::IoError;
use futures_lite::future::yield_now;

use super::work::{Appetite, Piece, Span, Work};
use crate::desk::Desk;
use crate::desk::ports::Stake;
use crate::geometry::{ROW, bit};
use crate::shared::{AGAIN, LOST};

/// What a clerk takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Duty {
    Any,
    Read,
    Write,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Job {
    Read,
    Write,
    Flush,
}

pub(super) struct Clerk {
    desk: Desk,
    work: Rc<RefCell<Work>>,
    duty: Duty,
    batch: Vec<Piece>,
    flushes: Vec<Span>,
}

impl Clerk {
    pub(super) fn new(desk: Desk, work: &Rc<RefCell<Work>>, duty: Duty) -> Self {
        Self { desk, work: work.clone(), duty, batch: Vec::new(), flushes: Vec::new() }
    }

    /// Never ends.
    pub(super) async fn serve(mut self) {
        let mut job = Job::Read;
        loop {
            job = poll_fn(|cx| self.poll_job(job, cx.waker())).await;
            let gate = self.desk.viewer.view.gate;
            let result = match (self.desk.begin(), job) {
                (Ok(()), Job::Read) => self.read().await,
                (Ok(()), Job::Flush) => self.flush().await,
                (Ok(()), _) if self.desk.shared.replays_writes() => self.write_through_log().await,
                (Ok(()), _) => self.write_to_mirrors().await,
                (stopped, _) => stopped,
            };
            match result {
                Ok(()) | Err(AGAIN) => self.desk.hold.release(),
                Err(_) => self.desk.hold.abandon(),
            }
            self.conclude(job, result, gate);
            yield_now().await;
            self.work.borrow_mut().busy_clerks -= 1;
        }
    }

    /// Takes a batch, if possible of another kind than the `last`.
    fn poll_job(&mut self, last: Job, waker: &Waker) -> Poll<Job> {
        let (desk, work) = (&mut self.desk, &mut *self.work.borrow_mut());
        desk.follow();
        let view = &desk.viewer.view;
        let reads = self.duty != Duty::Write && (!view.is_cut_off || view.is_stopped);
        let writes = self.duty != Duty::Read && (view.has_quorum || view.is_stopped);
        let flushes = writes || self.duty == Duty::Write && view.is_dormant;
        let wants_rows =
            reads && !work.hard_reads.is_empty() || writes && !work.hard_writes.is_empty();
        if !wants_rows {
            desk.hold.release();
        }
        let mut jobs = [(Job::Read, reads), (Job::Write, writes), (Job::Flush, flushes)];
        jobs.rotate_left(last as usize + 1);
        for (job, _) in jobs.into_iter().filter(|(_, is_allowed)| *is_allowed) {
            let merges = job == Job::Read || desk.shared.replays_writes();
            let appetite =
                Appetite { rows: desk.capacity(), merges, needs_lane: job == Job::Write };
            let (shared, taker, batch) =
                (&desk.shared, (&mut desk.hold, appetite), &mut self.batch);
            let has_taken = match job {
                Job::Read => work.hard_reads.take_batch(shared, taker, batch, waker),
                Job::Write => work.hard_writes.take_batch(shared, taker, batch, waker),
                Job::Flush => {
                    self.flushes.extend(work.flushes.queue.drain(..));
                    !self.flushes.is_empty()
                }
            };
            if has_taken {
                work.busy_clerks += 1;
                work.writing_clerks += usize::from(job != Job::Read);
                return Poll::Ready(job);
            }
        }
        Poll::Pending
    }

    /// Finishes the batch, which was taken under `gate`, or puts back what replicas may yet do.
    fn conclude(&mut self, job: Job, result: Result<(), IoError>, gate: u64) {
        let (desk, work) = (&mut self.desk, &mut *self.work.borrow_mut());
        work.writing_clerks -= usize::from(job != Job::Read);
        let has_hope = desk.shared.replicas.is_some() && {
            desk.viewer.refresh();
            desk.viewer.view.gate != gate
        };
        let pieces = self.batch.drain(..).map(|piece| {
            match (desk.lines[desk.line_of(piece.id())].is_lost, has_hope) {
                (false, _) => (piece.span, result),
                (true, true) => (piece.span, Err(AGAIN)),
                (true, false) => (piece.span, Err(LOST)),
            }
        });
        for (span, result) in pieces.chain(self.flushes.drain(..).map(|span| (span, result))) {
            match (result, job) {
                (Err(AGAIN), Job::Read) => work.hard_reads.push(span),
                (Err(AGAIN), Job::Write) => work.hard_writes.push(span),
                (Err(AGAIN), Job::Flush) => work.flushes.push(span),
                _ => work.flights.finish(span, result),
            }
        }
    }

    /// The member whose content a piece is, or a mirror of it that can be read.
    fn home(&self, piece: &Piece) -> usize {
        self.desk.viewer.source(&piece.place, self.desk.readable()).unwrap_or(piece.place.member)
    }

    /// With nothing written in this run, those that are there have all that a flush is owed.
    async fn flush(&mut self) -> Result<(), IoError> {
        let mut result = self.desk.flush_replicas(Stake::Writes).await;
        if result.is_ok() && !self.desk.viewer.view.is_dormant {
            result = self.desk.settle().await;
        }
        self.desk.viewer.lost_writes().map_or(result, Err)
    }

    async fn read(&mut self) -> Result<(), IoError> {
        for piece in &self.batch {
            let (line, home) = (self.desk.line_of(piece.id()), self.home(piece));
            self.desk.lines[line].need |= bit(home);
        }
        self.desk.load().await?;
        for piece in &self.batch {
            let (line, work) = (self.desk.line_of(piece.id()), self.work.borrow());
            let (sheet, window) = (&self.desk.sheet, work.flights.window(piece.span));
            if let Some(data) = window.data.filter(|_| !self.desk.lines[line].is_lost) {
                let content = &sheet.buffer[sheet.content(piece.place.member, line)];
                data.write(window.at, &content[piece.range()])?;
            }
        }
        // A repair that fails leaves a row as unreadable as it was.
        let _ = self.desk.store(true).await;
        Ok(())
    }

    /// Copies the guest's data, once, and returns whether any of it is to be durable.
    fn take_data(&mut self) -> bool {
        let (flights, mut durable) = (&self.work.borrow().flights, false);
        for piece in &self.batch {
            let range = self.desk.sheet.content(piece.place.member, self.desk.line_of(piece.id()));
            flights.window(piece.span).read_into(&mut self.desk.sheet.buffer[range][piece.range()]);
            durable |= flights.request(piece.span).is_durable();
        }
        durable
    }

    async fn write_through_log(&mut self) -> Result<(), IoError> {
        for piece in &self.batch {
            let (line, home) = (self.desk.line_of(piece.id()), self.home(piece));
            let line = &mut self.desk.lines[line];
            line.touched |= bit(home);
            line.replaced |= if piece.len() == ROW { bit(home) } else { 0 };
        }
        self.desk.prepare_change().await?;
        self.take_data();
        self.desk.commit_change().await
    }

    async fn write_to_mirrors(&mut self) -> Result<(), IoError> {
        for piece in &self.batch {
            let line = self.desk.line_of(piece.id());
            self.desk.lines[line].range = piece.range();
        }
        let durable = self.take_data();
        self.desk.commit_to_mirrors(durable).await
    }
}
