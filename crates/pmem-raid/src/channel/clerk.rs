//! A task within a channel that takes batches of the hard work to its desk, one after the other.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use bdev::IoError;
use futures_lite::future::yield_now;

use super::work::{Appetite, Piece, Work};
use crate::desk::Desk;
use crate::geometry::{ROW, bit};
use crate::shared::LOST;

pub(super) struct Clerk {
    pub(super) desk: Desk,
    pub(super) work: Rc<RefCell<Work>>,
    /// How many of the channel's clerks have a batch.
    pub(super) busy: Rc<Cell<usize>>,
    pub(super) batch: Vec<Piece>,
}

impl Clerk {
    /// Never ends.
    pub(super) async fn serve(mut self) {
        let mut writes = false;
        loop {
            writes = self.take_batch(!writes).await;
            self.busy.set(self.busy.get() + 1);
            let result = match self.desk.begin() {
                Ok(()) if !writes => self.read().await,
                Ok(()) if self.desk.shared.replays_writes() => self.write_through_log().await,
                Ok(()) => self.write_to_mirrors().await,
                stopped => stopped,
            };
            // After an error the array has stopped, and the next start finishes what is logged.
            self.desk.hold.release();
            for piece in self.batch.drain(..) {
                let is_lost = self.desk.lines[self.desk.line_of(piece.id())].is_lost;
                let result = if is_lost { Err(LOST) } else { result };
                self.work.borrow_mut().flights.finish(piece.span, result);
            }
            yield_now().await;
            self.busy.set(self.busy.get() - 1);
        }
    }

    /// Returns whether they are writes.
    async fn take_batch(&mut self, writes_first: bool) -> bool {
        let Self { desk, work, batch, .. } = self;
        poll_fn(|cx| {
            desk.follow();
            let work = &mut *work.borrow_mut();
            if !work.has_hard_work() {
                desk.hold.release();
            }
            for writes in [writes_first, !writes_first] {
                let merges = !writes || desk.shared.replays_writes();
                let appetite = Appetite { rows: desk.capacity(), merges, needs_lane: writes };
                let spans = if writes { &mut work.hard_writes } else { &mut work.hard_reads };
                if spans.take_batch(&desk.shared, (&mut desk.hold, appetite), batch, cx.waker()) {
                    return Poll::Ready(writes);
                }
            }
            Poll::Pending
        })
        .await
    }

    /// The member whose content a piece is, or a mirror of it that can be read.
    fn home(&self, piece: &Piece) -> usize {
        let source =
            self.desk.geometry().source(&piece.place, self.desk.readable(), self.desk.viewer.near);
        source.unwrap_or(piece.place.member)
    }

    async fn read(&mut self) -> Result<(), IoError> {
        for piece in &self.batch {
            let (line, home) = (self.desk.line_of(piece.id()), self.home(piece));
            self.desk.lines[line].need |= bit(home);
        }
        self.desk.load().await;
        for piece in &self.batch {
            let (line, work) = (self.desk.line_of(piece.id()), self.work.borrow());
            let (sheet, window) = (&self.desk.sheet, work.flights.window(piece.span));
            if let Some(data) = window.data.filter(|_| !self.desk.lines[line].is_lost) {
                let content = &sheet.buffer[sheet.content(piece.place.member, line)];
                data.write(window.at, &content[piece.range()])?;
            }
        }
        self.desk.store(true).await;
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
        self.desk.prepare_change().await;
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
