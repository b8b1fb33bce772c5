//! Work on whole rows through the members' channels, like md's stripe cache. It does all that the
//! mapped and passthrough paths do not.
//!
//! A [`StripeBatch`] holds some locked rows in memory of its own. Writes, degraded reads, recovery,
//! rebuilds and scrubs are the same few steps on it: load, compute, store.

pub(crate) mod buffer;
mod log;
pub(crate) mod member_io;
mod parity;
mod precopy;
mod reconcile;
mod redo;
mod repair;
mod transfer;
mod write_intent;
mod zero;

use std::future::poll_fn;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bdev::IoError;

use crate::geometry::{Geometry, Mask, Place, ROW, ROW_BYTES, bit};
use crate::shared::{CachedView, Epoch, LOST, Round, RowId, Shared, StripeGuard};
use buffer::Buffer;
pub(crate) use log::Flush;
use member_io::MemberChannels;
pub(crate) use repair::{RepairMode, RepairStats};

/// One row of a stripe batch. Each mask is a set of members.
#[derive(Clone, Debug)]
pub(crate) struct StripeRow {
    pub(crate) id: RowId,
    /// The bytes of the row that are transferred: all, except in a plain write to mirrors.
    pub(crate) range: Range<usize>,
    /// The members whose present content is wanted.
    pub(crate) need: Mask,
    /// The members that were read.
    read: Mask,
    /// The members that could not be read.
    bad: Mask,
    /// The members that get new data.
    pub(crate) touched: Mask,
    /// The members whose whole block is replaced, so that their old data is not needed.
    pub(crate) replaced: Mask,
    /// The members that the next store writes.
    write: Mask,
    /// The members on which the next store leaves a hole, if their whole block is zeros.
    unmap: Mask,
    /// Whether the parity is updated by read-modify-write, and not computed afresh.
    by_difference: bool,
    /// Whether the needed content can be neither read nor reconstructed.
    pub(crate) is_lost: bool,
}

impl StripeRow {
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
            unmap: 0,
            by_difference: false,
            is_lost: false,
        }
    }
}

/// The stripe batch's memory: a column of rows for each member of a group, two more for intermediate
/// results, a row of zeros, and a header for each member. A group of mirrors has its agreed content in column 0.
pub(crate) struct StripeBuffer {
    pub(crate) buffer: Buffer,
    rows: usize,
    width: usize,
    is_parity: bool,
}

impl StripeBuffer {
    fn at(&self, column: usize, index: usize) -> Range<usize> {
        let start = (column * self.rows + index) * ROW;
        start..start + ROW
    }

    /// The bytes into which a row of `member` is read.
    fn copy(&self, member: usize, index: usize) -> Range<usize> {
        self.at(member % self.width, index)
    }

    /// The bytes that hold the content of `member` once it is loaded, and from which it is written.
    pub(crate) fn content(&self, member: usize, index: usize) -> Range<usize> {
        self.at(if self.is_parity { member } else { 0 }, index)
    }

    fn header(&self, member: usize) -> Range<usize> {
        self.at(self.width + 2, 1 + member)
    }

    fn zeros(&self) -> Range<usize> {
        self.at(self.width + 2, 0)
    }
}

pub(crate) struct StripeBatch {
    /// Declared before `guard` and `round`, so that the rows are unlocked only once no I/O is in flight.
    pub(crate) channels: MemberChannels,
    pub(crate) guard: StripeGuard,
    round: Round,
    pub(crate) cached: CachedView,
    pub(crate) shared: Arc<Shared>,
    pub(crate) memory: StripeBuffer,
    /// The locked rows, in order.
    pub(crate) rows: Vec<StripeRow>,
    /// The members in service when the work began, less those that have failed it since.
    pub(crate) alive: Mask,
    /// The epoch in which the work began.
    epoch: Epoch,
    /// Whether the work began on mappings, to which a write is durable at no cost.
    is_direct: bool,
    /// The reads that are to be tried again: a member, and a range of indexes into `rows`.
    retries: Vec<(usize, Range<usize>)>,
}

impl StripeBatch {
    pub(crate) fn new(
        cached: &CachedView,
        channels: MemberChannels,
        rows: usize,
    ) -> io::Result<Self> {
        let geometry = &cached.shared.geometry;
        let (width, is_parity) = (geometry.width(), geometry.parities() > 0);
        let buffer = Buffer::new(((width + 2) * rows + 1 + geometry.members()) * ROW)?;
        Ok(Self {
            channels: channels.for_replicas(cached.shared.replicas.is_some()),
            guard: StripeGuard::new(&cached.shared),
            round: Round::new(&cached.shared),
            cached: cached.clone(),
            shared: cached.shared.clone(),
            memory: StripeBuffer { buffer, rows, width, is_parity },
            rows: Vec::with_capacity(rows),
            alive: 0,
            epoch: Epoch::default(),
            is_direct: false,
            retries: Vec::new(),
        })
    }

    pub(crate) fn geometry(&self) -> &Geometry {
        &self.shared.geometry
    }

    /// The most rows that the batch takes.
    pub(crate) fn capacity(&self) -> usize {
        self.memory.rows
    }

    /// Takes the current view, and closes the channels of devices that have left.
    pub(crate) fn follow(&mut self) {
        self.cached.refresh();
        self.channels.follow(&self.cached.view);
        self.alive = self.cached.view.writable;
    }

    /// Starts work on the locked rows, under a view that is taken after they were locked.
    pub(crate) fn begin(&mut self) -> Result<(), IoError> {
        self.begin_part(0..self.guard.rows().len())
    }

    /// Like [`begin`](Self::begin), but with only these of the locked rows in the buffer.
    pub(crate) fn begin_part(&mut self, part: Range<usize>) -> Result<(), IoError> {
        self.follow();
        (self.epoch, self.is_direct) = (self.cached.epoch(), self.cached.view.is_direct);
        self.rows.clear();
        self.rows.extend(self.guard.rows()[part].iter().map(|&id| StripeRow::new(id)));
        self.rows.sort_unstable_by_key(|row| row.id);
        if self.cached.view.is_stopped { Err(LOST) } else { Ok(()) }
    }

    /// The index in `rows` of a locked row.
    pub(crate) fn index_of(&self, id: RowId) -> usize {
        self.rows.partition_point(|row| row.id < id)
    }

    pub(crate) fn readable(&self) -> Mask {
        self.cached.view.readable & self.alive
    }

    /// The mirror that a row is best read from, as a set that may be empty.
    fn best_copy(&self, id: RowId) -> Mask {
        let place = Place { group: id.group, member: 0, offset: id.row * ROW_BYTES, room: 0 };
        self.cached.source(&place, self.readable()).map_or(0, bit)
    }

    /// Waits until the superblocks record every member that has left.
    pub(crate) async fn settle(&mut self) -> Result<(), IoError> {
        poll_fn(|cx| self.cached.poll_settled(&[], self.alive, cx.waker())).await?;
        self.alive &= self.cached.view.writable;
        Ok(())
    }

    /// Waits until the superblocks record every member that has left, and the locked rows that it
    /// missed.
    pub(crate) async fn settle_rows(&mut self) -> Result<(), IoError> {
        poll_fn(|cx| self.cached.poll_settled(self.guard.rows(), self.alive, cx.waker())).await?;
        self.settle().await
    }
}
