//! A write to mirrors with caches, under a log of the extents in which they may differ.
//!
//! An extent stays in the lane's header until it makes room for others, so most writes wait for no
//! flush. An extent that is left there needlessly only costs recovery a comparison.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use bdev::{IoError, Op};

use super::StripeBatch;
use crate::format::record::{EXTENT, Entry, Kind, MAX_ENTRIES, Record};
use crate::geometry::{MAX_LANE_ROWS, ROW_BYTES, bytes, each};
use crate::shared::{Intents, RowId};

/// The most extents in a lane's header, which bounds what recovery compares after a crash. Half of
/// it makes room for any transaction.
const MAX_EXTENTS: usize = 2 * MAX_LANE_ROWS;
const _: () = assert!(MAX_EXTENTS <= MAX_ENTRIES);

impl StripeBatch {
    /// Writes each row's range to all of its mirrors.
    pub(crate) async fn commit_to_mirrors(&mut self, durable: bool) -> Result<(), IoError> {
        self.settle().await?;
        self.declare().await?;
        for row in &mut self.rows {
            row.write = self.shared.geometry.group(row.id.group);
        }
        self.guard.is_live = true;
        self.store(durable).await?;
        if self.shared.replicas.is_some() {
            let next = self.shared.locks.next_flush.load(SeqCst);
            let extents = &mut self.guard.lane_state().intents().extents;
            let written = extents.iter_mut().filter(|(_, flush)| *flush == Intents::UNFLUSHED);
            written.for_each(|(_, flush)| *flush = next);
        }
        self.settle_rows().await
    }

    fn extent_of(&self, id: RowId) -> Entry {
        let start = id.row * ROW_BYTES / EXTENT * EXTENT;
        let len = EXTENT.min(self.geometry().rows[0] * ROW_BYTES - start);
        Entry::new(start, bytes(len), id.group)
    }

    /// Adds the rows' extents to the lane's, and returns whether all of them had room.
    fn add_extents(&self) -> bool {
        let lane = self.guard.lane_state();
        let mut intents = lane.intents();
        let mut last = None;
        for extent in self.rows.iter().map(|row| self.extent_of(row.id)) {
            if last.replace(extent) == Some(extent) {
            } else if let Some(known) = intents.extents.iter_mut().find(|(it, _)| *it == extent) {
                known.1 = Intents::UNFLUSHED;
            } else if intents.extents.len() == MAX_EXTENTS {
                return false;
            } else {
                intents.extents.push((extent, Intents::UNFLUSHED));
                lane.logged_under.store(0, Relaxed);
            }
        }
        true
    }

    async fn declare(&mut self) -> Result<(), IoError> {
        if !self.add_extents() {
            self.flush().await?;
            self.settle().await?;
            self.guard.lane_state().intents().extents.drain(..MAX_EXTENTS / 2);
            self.guard.lane_state().logged_under.store(0, Relaxed);
            self.add_extents();
        }
        // A member that has joined since does not have the header.
        let barrier =
            if self.alive == self.cached.view.writable { self.cached.view.barrier } else { 0 };
        if barrier != 0 && self.guard.lane_state().logged_under.load(Relaxed) == barrier {
            return Ok(());
        }
        let (transaction, range) = (self.guard.transaction(), self.memory.header(0));
        let record = Record { kind: Kind::Intent, transaction, peers: 0, payload_checksum: 0 };
        let header = {
            let intents = self.guard.lane_state().intents();
            let entries = intents.extents.iter().map(|&(extent, _)| extent);
            record.encode(entries, &mut self.memory.buffer[range.clone()]);
            self.shared.geometry.header(self.guard.lane(), intents.next)
        };
        for member in each(self.alive) {
            self.channels.transfer(member, (Op::Write, header), &self.memory.buffer, range.clone());
        }
        self.complete("a write to its log").await?;
        self.settle().await?;
        self.guard.lane_state().intents().next ^= 1;
        self.guard.lane_state().logged_under.store(barrier, Relaxed);
        Ok(())
    }
}
