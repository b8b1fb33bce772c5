//! A write to mirrors with caches, under a log of the extents in which they may differ.
//!
//! An extent stays in the lane's header until it makes room for others, so most writes wait for no
//! flush. An extent that is left there needlessly only costs recovery a comparison.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use bdev::{IoError, Op};

use super::{Flush, StripeBatch};
use crate::format::record::Kind;
use crate::geometry::each;

impl StripeBatch {
    /// Writes each row's range to all of its mirrors.
    pub(crate) async fn commit_to_mirrors(&mut self, durable: bool) -> Result<(), IoError> {
        self.declare().await?;
        for row in &mut self.rows {
            row.write = self.shared.geometry.group(row.id.group);
        }
        self.store(durable).await?;
        self.end_intent().await
    }

    /// Makes sure that the lane's header on every member covers the locked rows, which may then be
    /// written in place.
    pub(super) async fn declare(&mut self) -> Result<(), IoError> {
        self.settle().await?;
        if !self.add_extents() {
            self.flush_intended().await?;
            while !self.add_extents() {
                self.guard.lane_state().intents().make_room();
            }
        }
        if self.guard.lane_state().intents().is_wide() {
            self.extend_log().await?;
        }
        // A member that has joined since does not have the header.
        let barrier =
            if self.alive == self.cached.view.writable { self.cached.view.barrier } else { 0 };
        if barrier == 0 || self.guard.lane_state().logged_under.load(Relaxed) != barrier {
            self.write_intents().await?;
            self.guard.lane_state().logged_under.store(barrier, Relaxed);
        }
        self.guard.is_live = true;
        Ok(())
    }

    /// Makes the writes under the lane's extents durable, so that those may be dropped.
    pub(crate) async fn flush_intended(&mut self) -> Result<(), IoError> {
        self.channels.flush(Flush::Intended.of(self.alive));
        self.complete("a flush").await?;
        self.settle().await
    }

    /// Ends what [`declare`](Self::declare) has begun, once the members have answered.
    pub(super) async fn end_intent(&mut self) -> Result<(), IoError> {
        self.guard.lane_state().intents().end_writes(self.shared.locks.next_flush.load(SeqCst));
        self.settle_rows().await
    }

    /// Adds the locked rows' extents to the lane's, and returns whether all of them had room.
    fn add_extents(&self) -> bool {
        let (lane, geometry, rows) = (self.guard.lane_state(), self.geometry(), self.guard.rows());
        // Whatever a replica has not flushed when it leaves is copied to it over the network, and
        // mappings have no flush to save.
        let may_widen = self.shared.replicas.is_none() && !self.cached.view.is_direct;
        let mut intents = lane.intents();
        let fits = intents.add(geometry, rows);
        if !intents.take_change() && fits {
            return true;
        }
        lane.logged_under.store(0, Relaxed);
        if !may_widen || intents.is_wide() || !self.shared.may_extend_log() {
            return fits;
        }
        // Only one lane's lock is held at a time, and none while the state's is taken.
        drop(intents);
        // Each header flushes all that a buffered file has cached, so a lane that is seldom used
        // must not find its extents one by one.
        match self.shared.locks.wide_extents() {
            Some(others) => lane.intents().widen_with(geometry, &others),
            None if lane.intents().widen(geometry) => {}
            None => return fits,
        }
        self.shared.state().manager.wake_by_ref();
        let mut intents = lane.intents();
        let fits = intents.add(geometry, rows);
        intents.take_change();
        fits
    }

    async fn write_intents(&mut self) -> Result<(), IoError> {
        let (record, range) = (self.record(Kind::Intent, 0, 0), self.memory.header(0));
        let header = {
            let intents = self.guard.lane_state().intents();
            record.encode(intents.entries(), &mut self.memory.buffer[range.clone()]);
            self.shared.geometry.header(self.guard.lane(), intents.next)
        };
        for member in each(self.alive) {
            self.channels.transfer(member, (Op::Write, header), &self.memory.buffer, range.clone());
        }
        self.complete("a write to its log").await?;
        self.settle().await?;
        self.guard.lane_state().intents().next ^= 1;
        Ok(())
    }
}
