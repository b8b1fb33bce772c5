//! The slow data path: a task within a channel that locks rows and reads or writes them through a
//! [`StripeBatch`], one batch after the other.

use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

use bdev::IoError;
use futures_lite::future::yield_now;

use super::work::{BatchLimit, Piece, Span, Work};
use super::zeroing::{Zeroing, may_unmap};
use crate::geometry::{ROW, bit};
use crate::shared::{AGAIN, LOST};
use crate::stripe::StripeBatch;
use crate::stripe::member_io::WaitKind;

/// Which requests a stripe worker takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WorkKind {
    Any,
    Read,
    Write,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum BatchOp {
    Read,
    Write,
    Flush,
    Zero,
    /// Retires earlier transactions, which may hold the rows or the lanes that requests wait for.
    Retire,
}

pub(super) struct StripeWorker {
    stripes: StripeBatch,
    work: Rc<RefCell<Work>>,
    work_kind: WorkKind,
    batch: Vec<Piece>,
    flushes: Vec<Span>,
    zeroing: Option<Zeroing>,
    /// This worker's share of [`Work::logging`].
    logging: u64,
}

impl StripeWorker {
    pub(super) fn new(stripes: StripeBatch, work: &Rc<RefCell<Work>>, work_kind: WorkKind) -> Self {
        let (batch, flushes) = (Vec::new(), Vec::new());
        Self { stripes, work: work.clone(), work_kind, batch, flushes, zeroing: None, logging: 0 }
    }

    /// Serves batches for as long as the channel lives.
    pub(super) async fn serve(mut self) {
        let mut op = BatchOp::Read;
        loop {
            op = poll_fn(|cx| self.poll_op(op, cx.waker())).await;
            let barrier = self.stripes.cached.view.barrier;
            let buffered = if op == BatchOp::Zero { 0 } else { self.stripes.guard.rows().len() };
            let result = match (self.stripes.begin_part(0..buffered), op) {
                (_, BatchOp::Retire) => self.retire().await,
                (Ok(()), BatchOp::Zero) => self.zero().await,
                (Ok(()), BatchOp::Read) => self.read().await,
                (Ok(()), BatchOp::Flush) => self.flush().await,
                (Ok(()), _) if self.stripes.shared.replays_writes() => {
                    self.write_through_log().await
                }
                (Ok(()), _) => self.write_to_mirrors().await,
                (stopped, _) => stopped,
            };
            match result {
                // The row that the guard has reserved may have become free just now.
                _ if op == BatchOp::Retire => {}
                Ok(()) | Err(AGAIN) => self.stripes.guard.release(),
                Err(_) => self.stripes.guard.abandon(),
            }
            self.conclude(op, result, barrier);
            yield_now().await;
            self.work.borrow_mut().busy_workers -= 1;
        }
    }

    /// Takes a batch, if possible of another kind than `last`.
    fn poll_op(&mut self, last: BatchOp, waker: &Waker) -> Poll<BatchOp> {
        let (stripes, work) = (&mut self.stripes, &mut *self.work.borrow_mut());
        stripes.follow();
        let view = &stripes.cached.view;
        let reads = self.work_kind != WorkKind::Write && (!view.is_cut_off || view.is_stopped);
        let writes = self.work_kind != WorkKind::Read && (view.has_quorum || view.is_stopped);
        let flushes = writes || self.work_kind == WorkKind::Write && view.is_unwritten;
        if work.is_retiring {
            return Poll::Pending;
        }
        let has_writes = !work.stripe_writes.is_empty() || !work.zeroings.0.is_empty();
        let wants_rows = reads && !work.stripe_reads.is_empty() || writes && has_writes;
        if !wants_rows {
            stripes.guard.release();
        }
        let mut ops = [
            (BatchOp::Read, reads),
            (BatchOp::Write, writes),
            (BatchOp::Flush, flushes),
            (BatchOp::Zero, writes),
        ];
        ops.rotate_left((last as usize + 1) % 4);
        for (op, _) in ops.into_iter().filter(|(_, is_allowed)| *is_allowed) {
            let merges = op == BatchOp::Read || stripes.shared.replays_writes();
            let limit =
                BatchLimit { rows: stripes.capacity(), merges, needs_lane: op == BatchOp::Write };
            let (shared, taker, batch) =
                (&stripes.shared, (&mut stripes.guard, limit), &mut self.batch);
            let has_taken = match op {
                BatchOp::Read => work.stripe_reads.take_batch(shared, taker, batch, waker),
                BatchOp::Write if !work.has_batch_to_log(limit.rows) => false,
                BatchOp::Write => work.stripe_writes.take_batch(shared, taker, batch, waker),
                BatchOp::Flush => {
                    self.flushes.extend(work.flushes.queue.drain(..));
                    !self.flushes.is_empty()
                }
                BatchOp::Zero | BatchOp::Retire => {
                    self.zeroing = work.zeroings.take(shared, taker.0, waker);
                    self.zeroing.is_some()
                }
            };
            if has_taken {
                if op == BatchOp::Write && merges && !stripes.cached.view.is_direct {
                    self.logging = self.batch.iter().map(|piece| piece.span.len).sum();
                    work.logging += self.logging;
                }
                work.busy_workers += 1;
                work.writing_workers += usize::from(op != BatchOp::Read);
                return Poll::Ready(op);
            }
        }
        // While other workers write, their flushes retire earlier transactions.
        if wants_rows && work.writing_workers == 0 && stripes.shared.unretired.any() {
            work.busy_workers += 1;
            work.writing_workers += 1;
            work.is_retiring = true;
            return Poll::Ready(BatchOp::Retire);
        }
        Poll::Pending
    }

    /// Completes the batch, which was taken under `barrier`. Pieces that replicas may still serve
    /// are queued again.
    fn conclude(&mut self, op: BatchOp, result: Result<(), IoError>, barrier: u64) {
        let (stripes, work) = (&mut self.stripes, &mut *self.work.borrow_mut());
        work.writing_workers -= usize::from(op != BatchOp::Read);
        work.logging -= std::mem::take(&mut self.logging);
        if let Some(zeroing) = self.zeroing.take() {
            work.in_flight.finish(zeroing.span(stripes.geometry()), result);
        }
        let may_retry = stripes.shared.replicas.is_some() && {
            stripes.cached.refresh();
            stripes.cached.view.barrier != barrier
        };
        let pieces = self.batch.drain(..).map(|piece| {
            match (stripes.rows[stripes.index_of(piece.id())].is_lost, may_retry) {
                (false, _) => (piece.span, result),
                (true, true) => (piece.span, Err(AGAIN)),
                (true, false) => (piece.span, Err(LOST)),
            }
        });
        for (span, result) in pieces.chain(self.flushes.drain(..).map(|span| (span, result))) {
            match (result, op) {
                (Err(AGAIN), BatchOp::Read) => work.stripe_reads.push(span),
                (Err(AGAIN), BatchOp::Write) => work.stripe_writes.push(span),
                (Err(AGAIN), BatchOp::Flush) => work.flushes.push(span),
                _ => work.in_flight.finish(span, result),
            }
        }
    }

    /// The member that holds a piece, or a readable mirror of that member.
    fn home(&self, piece: &Piece) -> usize {
        self.stripes
            .cached
            .source(&piece.place, self.stripes.readable())
            .unwrap_or(piece.place.member)
    }

    /// Flushes the replicas. If nothing was written in this run, the flush needs no quorum.
    async fn flush(&mut self) -> Result<(), IoError> {
        let mut result = self.stripes.flush_replicas(WaitKind::Writes).await;
        if result.is_ok() && !self.stripes.cached.view.is_unwritten {
            result = self.stripes.settle().await;
        }
        self.stripes.cached.lost_writes().map_or(result, Err)
    }

    async fn retire(&mut self) -> Result<(), IoError> {
        self.stripes.advance_retirement().await;
        self.work.borrow_mut().is_retiring = false;
        Ok(())
    }

    async fn zero(&mut self) -> Result<(), IoError> {
        let Some(zeroing) = self.zeroing.clone() else { return Ok(()) };
        let (unmap, durable) = {
            let work = self.work.borrow();
            let request = work.in_flight.request(zeroing.span(self.stripes.geometry()));
            (may_unmap(request), request.is_fua())
        };
        self.stripes.zero_rows((zeroing.group, zeroing.rows), unmap, durable).await
    }

    async fn read(&mut self) -> Result<(), IoError> {
        for piece in &self.batch {
            let (index, home) = (self.stripes.index_of(piece.id()), self.home(piece));
            self.stripes.rows[index].need |= bit(home);
        }
        self.stripes.load().await?;
        for piece in &self.batch {
            let (index, work) = (self.stripes.index_of(piece.id()), self.work.borrow());
            let (memory, window) = (&self.stripes.memory, work.in_flight.window(piece.span));
            if let Some(data) = window.data.filter(|_| !self.stripes.rows[index].is_lost) {
                let content = &memory.buffer[memory.content(piece.place.member, index)];
                data.write(window.at, &content[piece.range()])?;
            }
        }
        // A repair that fails leaves a row as unreadable as it was.
        let _ = self.stripes.store(true).await;
        Ok(())
    }

    /// Copies the guest's data, once, and returns whether any of it is to be durable.
    fn take_data(&mut self) -> bool {
        let (in_flight, mut durable) = (&self.work.borrow().in_flight, false);
        for piece in &self.batch {
            let (index, member) = (self.stripes.index_of(piece.id()), piece.place.member);
            let range = self.stripes.memory.content(member, index);
            in_flight
                .window(piece.span)
                .read_into(&mut self.stripes.memory.buffer[range][piece.range()]);
            let request = in_flight.request(piece.span);
            durable |= request.is_fua();
            if may_unmap(request) && self.stripes.shared.passes_discards {
                self.stripes.allow_unmapping(index, member);
            }
        }
        durable
    }

    async fn write_through_log(&mut self) -> Result<(), IoError> {
        for piece in &self.batch {
            let (index, home) = (self.stripes.index_of(piece.id()), self.home(piece));
            let row = &mut self.stripes.rows[index];
            row.touched |= bit(home);
            row.replaced |= if piece.len() == ROW { bit(home) } else { 0 };
        }
        self.stripes.prepare_change().await?;
        let durable = self.take_data();
        self.stripes.commit_change(durable).await
    }

    async fn write_to_mirrors(&mut self) -> Result<(), IoError> {
        for piece in &self.batch {
            let index = self.stripes.index_of(piece.id());
            self.stripes.rows[index].range = piece.range();
        }
        let durable = self.take_data();
        self.stripes.commit_to_mirrors(durable).await
    }
}
