//! Work on whole rows, through members' channels: all that the fused path does not do.
//!
//! A [`Desk`] holds some locked rows in memory of its own. Writes, degraded reads, recovery,
//! rebuilds and scrubs are the same few steps on it: load, compute, store.

mod algebra;
pub(crate) mod buffer;
mod feed;
mod intents;
mod mend;
pub(crate) mod ports;
mod reconcile;
mod redo;
mod transfer;

use std::future::poll_fn;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bdev::IoError;

use crate::geometry::{Geometry, Mask, Place, ROW, ROW_BYTES, bit};
use crate::shared::{Hold, LOST, RowId, Shared, Viewer};
use buffer::Buffer;
pub(crate) use mend::{Mending, Tally};
use ports::Ports;

/// One row on the desk. Each mask is of members.
#[derive(Clone, Debug)]
pub(crate) struct Line {
    pub(crate) id: RowId,
    /// The bytes of the row that are transferred: all, except in a plain write to mirrors.
    pub(crate) range: Range<usize>,
    /// Those whose present content is wanted.
    pub(crate) need: Mask,
    /// Those that were read, and that could not be.
    read: Mask,
    bad: Mask,
    /// Those that get new data, and that get nothing but new data.
    pub(crate) touched: Mask,
    pub(crate) replaced: Mask,
    write: Mask,
    /// Whether its parity is brought up to date by differences, and not made afresh.
    by_difference: bool,
    /// Whether what is needed can be neither read nor worked out.
    pub(crate) is_lost: bool,
}

impl Line {
    fn new(id: RowId) -> Self {
        Self {
            id,
            range: 0..ROW,
            need: 0,
            read: 0,
            bad: 0,
            touched: 0,
            replaced: 0,
            write: 0,
            by_difference: false,
            is_lost: false,
        }
    }
}

/// The desk's memory: a column of rows for each member of a group, two more for intermediate
/// results, and a header for each member. A group of mirrors has its agreed content in column 0.
pub(crate) struct Sheet {
    pub(crate) buffer: Buffer,
    rows: usize,
    width: usize,
    is_parity: bool,
}

impl Sheet {
    fn at(&self, column: usize, line: usize) -> Range<usize> {
        let start = (column * self.rows + line) * ROW;
        start..start + ROW
    }

    /// Where what is read from `member` goes.
    fn copy(&self, member: usize, line: usize) -> Range<usize> {
        self.at(member % self.width, line)
    }

    /// Where the content of `member` is once it is loaded, and is written from.
    pub(crate) fn content(&self, member: usize, line: usize) -> Range<usize> {
        self.at(if self.is_parity { member } else { 0 }, line)
    }

    fn header(&self, member: usize) -> Range<usize> {
        self.at(self.width + 2, member)
    }
}

pub(crate) struct Desk {
    /// Declared before `hold`, so that its rows are given up only once no I/O is in flight.
    pub(crate) ports: Ports,
    pub(crate) hold: Hold,
    pub(crate) viewer: Viewer,
    pub(crate) shared: Arc<Shared>,
    pub(crate) sheet: Sheet,
    /// Those of the rows held, in order.
    pub(crate) lines: Vec<Line>,
    /// The members in service when the work began, less those that have failed it since.
    pub(crate) alive: Mask,
    /// Room for reads that are to be tried again: a member and its lines.
    retries: Vec<(usize, Range<usize>)>,
}

impl Desk {
    pub(crate) fn new(viewer: &Viewer, ports: Ports, rows: usize) -> io::Result<Self> {
        let geometry = &viewer.shared.geometry;
        let (width, is_parity) = (geometry.width(), geometry.parities() > 0);
        let buffer = Buffer::new(((width + 2) * rows + geometry.members()) * ROW)?;
        Ok(Self {
            ports: ports.for_replicas(viewer.shared.replicas.is_some()),
            hold: Hold::new(&viewer.shared),
            viewer: viewer.clone(),
            shared: viewer.shared.clone(),
            sheet: Sheet { buffer, rows, width, is_parity },
            lines: Vec::with_capacity(rows),
            alive: 0,
            retries: Vec::new(),
        })
    }

    pub(crate) fn geometry(&self) -> &Geometry {
        &self.shared.geometry
    }

    /// The most rows that it takes.
    pub(crate) fn capacity(&self) -> usize {
        self.sheet.rows
    }

    /// Takes up the present view, and lets go of devices that have left.
    pub(crate) fn follow(&mut self) {
        self.viewer.refresh();
        self.ports.follow(&self.viewer.view);
        self.alive = self.viewer.view.writable;
    }

    /// Starts work on the rows held, under the view as it is now that they are.
    pub(crate) fn begin(&mut self) -> Result<(), IoError> {
        self.follow();
        self.lines.clear();
        self.lines.extend(self.hold.rows().iter().map(|&id| Line::new(id)));
        self.lines.sort_unstable_by_key(|line| line.id);
        if self.viewer.view.is_stopped { Err(LOST) } else { Ok(()) }
    }

    /// The line of a row that is held.
    pub(crate) fn line_of(&self, id: RowId) -> usize {
        self.lines.partition_point(|line| line.id < id)
    }

    pub(crate) fn readable(&self) -> Mask {
        self.viewer.view.readable & self.alive
    }

    /// The mirror that a row is best read from, as a set that may be empty.
    fn best_copy(&self, id: RowId) -> Mask {
        let place = Place { group: id.group, member: 0, offset: id.row * ROW_BYTES, room: 0 };
        self.viewer.source(&place, self.readable()).map_or(0, bit)
    }

    /// Waits until the superblocks name whoever has left.
    pub(crate) async fn settle(&mut self) -> Result<(), IoError> {
        poll_fn(|cx| self.viewer.poll_settled(&[], self.alive, cx.waker())).await?;
        self.alive &= self.viewer.view.writable;
        Ok(())
    }

    /// The same, and until they show what such a member has missed of the rows held.
    pub(crate) async fn settle_rows(&mut self) -> Result<(), IoError> {
        poll_fn(|cx| self.viewer.poll_settled(self.hold.rows(), self.alive, cx.waker())).await?;
        self.settle().await
    }
}
