//! A write through the redo log: every member logs the rows that it is to get, then gets them.
//!
//! The record is [retired](super::log) before its rows are unlocked. So live records never overlap, and recovery
//! needs no order among the lanes.

use bdev::{IoError, Op};

use super::StripeBatch;
use crate::format::record::{Entry, Kind};
use crate::geometry::{Mask, ROW, ROW_BYTES, bit, each};

impl StripeBatch {
    /// Loads what is needed to change the touched members of each row.
    pub(crate) async fn prepare_change(&mut self) -> Result<(), IoError> {
        let (readable, geometry) = (self.readable(), &self.shared.geometry);
        for row in &mut self.rows {
            row.need = row.touched & !row.replaced;
            if !self.memory.is_parity {
                continue;
            }
            let parity = geometry.roles(row.id.row).parity_mask();
            if parity & self.alive != 0 {
                let afresh = geometry.all() & !parity & !row.replaced;
                let difference = row.touched | parity & self.alive;
                row.by_difference = row.id.row < self.cached.view.synced
                    && difference & !readable == 0
                    && (difference.count_ones() < afresh.count_ones() || afresh & !readable != 0);
                row.need = if row.by_difference { difference } else { afresh };
            }
        }
        self.load().await?;
        for index in 0..self.rows.len() {
            if self.rows[index].by_difference {
                self.toggle_in_parity(index);
            }
        }
        Ok(())
    }

    /// Writes the rows, whose new data is in the buffer, except those that are lost.
    pub(crate) async fn commit_change(&mut self, durable: bool) -> Result<(), IoError> {
        for index in 0..self.rows.len() {
            let row = &self.rows[index];
            let redundancy = match (row.is_lost, self.memory.is_parity) {
                (true, _) => continue,
                (_, true) => self.geometry().roles(row.id.row).parity_mask(),
                (_, false) => self.geometry().group(row.id.group),
            };
            if row.by_difference {
                self.toggle_in_parity(index);
            } else if self.memory.is_parity {
                self.renew_parity(index);
            }
            self.rows[index].write |= self.rows[index].touched | redundancy;
        }
        self.settle().await?;
        let peers = self.rows.iter().fold(0, |any, row| any | row.write) & self.alive;
        each(peers).for_each(|member| self.log(member, peers));
        self.sync_log(peers).await?;
        self.store(durable || self.is_direct).await?;
        self.end_logged(peers).await
    }

    fn log(&mut self, member: usize, peers: Mask) {
        let (lane, geometry) = (self.guard.lane(), &self.shared.geometry);
        let own = self.rows.iter().enumerate().filter(|(_, row)| row.write & bit(member) != 0);
        let blocks = own.clone().map(|(index, _)| self.memory.content(member, index));
        let mut sum = crc32fast::Hasher::new();
        blocks.clone().for_each(|block| sum.update(&self.memory.buffer[block]));
        let record = self.record(Kind::Redo, peers, sum.finalize());
        let mut payload = self.channels.request(Op::Write, geometry.payload(lane), 0);
        self.memory.buffer.lend(blocks, payload.data_mut());
        payload.set_fua(self.is_direct);
        self.channels.submit(member, payload);

        let entries = own.map(|(_, row)| Entry::new(row.id.row * ROW_BYTES, ROW, 0));
        let range = self.memory.header(member);
        record.encode(entries, &mut self.memory.buffer[range]);
        self.submit_header(member);
    }
}
