//! The slow data path: a task within a channel that locks rows and reads or writes them through a
//! [`StripeBatch`], one batch after the other.

use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

use bdev::IoError;
use futures_lite::future::yield_now;

use super::work::{BatchLimit, Piece, Span, Work};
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
}

pub(super) struct StripeWorker {
    stripes: StripeBatch,
    work: Rc<RefCell<Work>>,
    work_kind: WorkKind,
    batch: Vec<Piece>,
    flushes: Vec<Span>,
}

impl StripeWorker {
    pub(super) fn new(stripes: StripeBatch, work: &Rc<RefCell<Work>>, work_kind: WorkKind) -> Self {
        Self { stripes, work: work.clone(), work_kind, batch: Vec::new(), flushes: Vec::new() }
    }

    /// Serves batches for as long as the channel lives.
    pub(super) async fn serve(mut self) {
        let mut op = BatchOp::Read;
        loop {
            op = poll_fn(|cx| self.poll_op(op, cx.waker())).await;
            let barrier = self.stripes.cached.view.barrier;
            let result = match (self.stripes.begin(), op) {
                (Ok(()), BatchOp::Read) => self.read().await,
                (Ok(()), BatchOp::Flush) => self.flush().await,
                (Ok(()), _) if self.stripes.shared.replays_writes() => {
                    self.write_through_log().await
                }
                (Ok(()), _) => self.write_to_mirrors().await,
                (stopped, _) => stopped,
            };
            match result {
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
        let wants_rows =
            reads && !work.stripe_reads.is_empty() || writes && !work.stripe_writes.is_empty();
        if !wants_rows {
            stripes.guard.release();
        }
        let mut ops = [(BatchOp::Read, reads), (BatchOp::Write, writes), (BatchOp::Flush, flushes)];
        ops.rotate_left(last as usize + 1);
        for (op, _) in ops.into_iter().filter(|(_, is_allowed)| *is_allowed) {
            let merges = op == BatchOp::Read || stripes.shared.replays_writes();
            let limit =
                BatchLimit { rows: stripes.capacity(), merges, needs_lane: op == BatchOp::Write };
            let (shared, taker, batch) =
                (&stripes.shared, (&mut stripes.guard, limit), &mut self.batch);
            let has_taken = match op {
                BatchOp::Read => work.stripe_reads.take_batch(shared, taker, batch, waker),
                BatchOp::Write => work.stripe_writes.take_batch(shared, taker, batch, waker),
                BatchOp::Flush => {
                    self.flushes.extend(work.flushes.queue.drain(..));
                    !self.flushes.is_empty()
                }
            };
            if has_taken {
                work.busy_workers += 1;
                work.writing_workers += usize::from(op != BatchOp::Read);
                return Poll::Ready(op);
            }
        }
        Poll::Pending
    }

    /// Completes the batch, which was taken under `barrier`. Pieces that replicas may still serve
    /// are queued again.
    fn conclude(&mut self, op: BatchOp, result: Result<(), IoError>, barrier: u64) {
        let (stripes, work) = (&mut self.stripes, &mut *self.work.borrow_mut());
        work.writing_workers -= usize::from(op != BatchOp::Read);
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
            let range =
                self.stripes.memory.content(piece.place.member, self.stripes.index_of(piece.id()));
            in_flight
                .window(piece.span)
                .read_into(&mut self.stripes.memory.buffer[range][piece.range()]);
            durable |= in_flight.request(piece.span).is_fua();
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
        self.take_data();
        self.stripes.commit_change().await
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
