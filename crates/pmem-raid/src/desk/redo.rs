//! A write through the redo log: every member logs the rows that it is to get, then gets them.
//!
//! The record is struck out before its rows are unlocked. So live records never overlap, and
//! recovery needs no order among the lanes.

use bdev::{IoError, Op};

use super::Desk;
use crate::format::record::{Entry, Kind, Record};
use crate::geometry::{Mask, ROW, ROW_BYTES, bit, each};

impl Desk {
    /// Loads what it takes to change the touched members of each line.
    pub(crate) async fn prepare_change(&mut self) -> Result<(), IoError> {
        let (readable, geometry) = (self.readable(), &self.shared.geometry);
        for line in &mut self.lines {
            line.need = line.touched & !line.replaced;
            if !self.sheet.is_parity {
                continue;
            }
            let parity = geometry.roles(line.id.row).parity_mask();
            if parity & self.alive != 0 {
                let afresh = geometry.all() & !parity & !line.replaced;
                let difference = line.touched | parity & self.alive;
                line.by_difference = line.id.row < self.viewer.view.synced
                    && difference & !readable == 0
                    && (difference.count_ones() < afresh.count_ones() || afresh & !readable != 0);
                line.need = if line.by_difference { difference } else { afresh };
            }
        }
        self.load().await?;
        for line in 0..self.lines.len() {
            if self.lines[line].by_difference {
                self.toggle_in_parity(line);
            }
        }
        Ok(())
    }

    /// Writes the lines, whose new data is in place, except those that are lost.
    pub(crate) async fn commit_change(&mut self) -> Result<(), IoError> {
        for index in 0..self.lines.len() {
            let line = &self.lines[index];
            let redundancy = match (line.is_lost, self.sheet.is_parity) {
                (true, _) => continue,
                (_, true) => self.geometry().roles(line.id.row).parity_mask(),
                (_, false) => self.geometry().group(line.id.group),
            };
            if line.by_difference {
                self.toggle_in_parity(index);
            } else if self.sheet.is_parity {
                self.renew_parity(index);
            }
            self.lines[index].write |= self.lines[index].touched | redundancy;
        }
        self.settle().await?;
        let peers = self.lines.iter().fold(0, |any, line| any | line.write) & self.alive;
        self.hold.is_live = true;
        each(peers).for_each(|member| self.log(member, peers));
        self.complete("a write to its log").await?;
        self.settle().await?;

        self.store(true).await?;
        self.settle_rows().await?;

        let header = self.geometry().header(self.hold.lane(), 0);
        for member in each(peers & self.alive) {
            // Not by `WriteZeroes`, which costs a file a change of its extents.
            let range = self.sheet.header(member);
            self.sheet.buffer[range.clone()].fill(0);
            self.ports.transfer(member, (Op::Write, header), &self.sheet.buffer, range);
        }
        self.complete("a write to its log").await?;
        self.settle().await
    }

    fn log(&mut self, member: usize, peers: Mask) {
        let (lane, geometry) = (self.hold.lane(), &self.shared.geometry);
        let own = self.lines.iter().enumerate().filter(|(_, line)| line.write & bit(member) != 0);
        let blocks = own.clone().map(|(index, _)| self.sheet.content(member, index));
        let mut sum = crc32fast::Hasher::new();
        blocks.clone().for_each(|block| sum.update(&self.sheet.buffer[block]));
        let record = Record {
            kind: Kind::Redo,
            transaction: self.hold.transaction(),
            peers,
            payload_checksum: sum.finalize(),
        };
        let mut payload = self.ports.request(Op::Write, geometry.payload(lane), 0);
        self.sheet.buffer.lend(blocks, payload.data_mut());
        payload.set_durable(true);
        self.ports.submit(member, payload);

        let entries = own.map(|(_, line)| Entry::new(line.id.row * ROW_BYTES, ROW, 0));
        let (range, to) = (self.sheet.header(member), geometry.header(lane, 0));
        record.encode(entries, &mut self.sheet.buffer[range.clone()]);
        self.ports.transfer(member, (Op::Write, to), &self.sheet.buffer, range);
    }
}
