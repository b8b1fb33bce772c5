//! Zeroing whole rows, for a discard or a write of zeros.
//!
//! Zeros are their own parity and their own mirror, so every member gets the same request, and no
//! data is moved. A discard is passed on as a write of zeros that may unmap: after a plain discard,
//! each member could keep its data or not, and the members would then disagree.

use std::ops::Range;

use bdev::{IoError, Op};

use super::StripeBatch;
use crate::format::record::{Entry, Kind};
use crate::geometry::{Mask, ROW, ROW_BYTES, bit, bytes, each};

impl StripeBatch {
    /// Zeroes `rows` of `group`, which are locked.
    pub(crate) async fn zero_rows(
        &mut self,
        (group, rows): (usize, Range<u64>),
        unmap: bool,
        durable: bool,
    ) -> Result<(), IoError> {
        let len = bytes((rows.end - rows.start) * ROW_BYTES);
        let entry = Entry::new(rows.start * ROW_BYTES, len, unmap.into());
        let members = self.geometry().group(group);
        if !self.shared.replays_writes() {
            self.declare().await?;
            self.store_zeros(entry, members, durable).await?;
            return self.end_intent().await;
        }
        self.extend_log().await?;
        let peers = members & self.alive;
        self.submit_headers(Kind::Zeros, peers, entry);
        self.sync_log(peers).await?;
        self.store_zeros(entry, peers, durable || self.is_direct).await?;
        self.end_logged(peers).await
    }

    /// Lets the next store free the block of `member` in a row, and its mirrors. Parity is freed
    /// only with all of the row's data, since space may be reserved for the rest.
    pub(crate) fn allow_unmapping(&mut self, index: usize, member: usize) {
        let (geometry, row) = (&self.shared.geometry, &mut self.rows[index]);
        row.unmap |= bit(member);
        let members = geometry.group(row.id.group);
        if !self.memory.is_parity || row.unmap | geometry.roles(row.id.row).parity_mask() == members
        {
            row.unmap = members;
        }
    }

    /// Leaves only the blocks of zeros in the rows' `unmap` masks, and returns whether there is any.
    pub(super) fn find_holes(&mut self) -> bool {
        let mut any = false;
        for (index, row) in self.rows.iter_mut().enumerate().filter(|(_, row)| row.unmap != 0) {
            let is_hole = |&member: &usize| {
                row.range == (0..ROW)
                    && self.memory.buffer[self.memory.content(member, index)] == [0; ROW]
            };
            row.unmap = each(row.unmap & row.write).filter(is_hole).map(bit).sum();
            any |= row.unmap != 0;
        }
        any
    }

    /// Does what an entry of a record of zeros says, on those of `members` that are alive.
    pub(crate) async fn store_zeros(
        &mut self,
        entry: Entry,
        members: Mask,
        durable: bool,
    ) -> Result<(), IoError> {
        let op = Op::WriteZeroes { len: entry.len() as u64, unmap: entry.subject() != 0 };
        let offset = self.geometry().data_start + entry.offset();
        for member in each(members & self.alive) {
            let mut request = self.channels.request(op, offset, 0);
            request.set_fua(durable);
            self.channels.submit(member, request);
        }
        self.complete("a write").await
    }
}
