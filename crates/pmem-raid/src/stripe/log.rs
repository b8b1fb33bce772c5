//! Making a record durable before its rows are written, and retiring it afterwards.
//!
//! | Members | Before the write in place | After it |
//! |---|---|---|
//! | Mappings | The record is written | The header is struck, and the rows are unlocked |
//! | Others | The record is written, and one flush also retires earlier ones | The transaction waits as [unretired](crate::shared::Unretired) |

use bdev::{IoError, Op};

use super::StripeBatch;
use crate::format::record::{Entry, Kind, Record};
use crate::geometry::{Mask, each};
use crate::shared::Stage;

/// What a flush makes durable. Tests take each kind out, to show that it is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flush {
    /// A record, before its rows are written.
    Record,
    /// A record's rows, before its header is struck.
    Rows,
    /// The writes to mirrors, before their intent is dropped.
    Intended,
}

impl Flush {
    /// The members that get this flush, of the `members` that need it.
    pub(super) fn of(self, members: Mask) -> Mask {
        #[cfg(test)]
        if crate::tests::TAKEN_OUT_FLUSH.get() == Some(self) {
            return 0;
        }
        members
    }
}

impl StripeBatch {
    /// Waits until the superblocks say that the logs may hold wide intents and records of zeros.
    pub(super) async fn extend_log(&mut self) -> Result<(), IoError> {
        if !self.cached.view.has_extended_log {
            self.shared.set_extended_log(true);
        }
        self.settle().await
    }

    /// This transaction's record.
    pub(super) fn record(&self, kind: Kind, peers: Mask, payload_checksum: u32) -> Record {
        Record { kind, transaction: self.guard.transaction(), peers, payload_checksum }
    }

    /// Submits the header that is in the buffer for `member`.
    pub(super) fn submit_header(&mut self, member: usize) {
        let offset = self.geometry().header(self.guard.lane(), 0);
        self.submit_to_log(member, offset, self.memory.header(member));
    }

    /// Submits a header with one entry to each of `peers`.
    pub(super) fn submit_headers(&mut self, kind: Kind, peers: Mask, entry: Entry) {
        for member in each(peers) {
            let (record, range) = (self.record(kind, peers, 0), self.memory.header(member));
            record.encode([entry].into_iter(), &mut self.memory.buffer[range]);
            self.submit_header(member);
        }
    }

    /// Strikes a header by a plain write, since `WriteZeroes` makes a file change its extents.
    fn submit_strike(&mut self, lane: usize, members: Mask) {
        let offset = self.geometry().header(lane, 0);
        each(members).for_each(|member| self.submit_to_log(member, offset, self.memory.zeros()));
    }

    fn submit_to_log(&mut self, member: usize, offset: u64, range: std::ops::Range<usize>) {
        let mut request = self.channels.request(Op::Write, offset, 0);
        self.memory.buffer.lend([range], request.data_mut());
        request.set_fua(self.is_direct);
        self.channels.submit(member, request);
    }

    /// Waits until the record that was submitted to `peers` is durable. The transaction is live from
    /// here on.
    pub(super) async fn sync_log(&mut self, peers: Mask) -> Result<(), IoError> {
        self.guard.is_live = true;
        if !self.is_direct {
            return self.flush_logs(peers).await;
        }
        self.complete("a write to its log").await?;
        self.settle().await
    }

    /// Retires the transaction, whose members have answered its writes in place, or leaves that to
    /// later ones.
    pub(super) async fn end_logged(&mut self, peers: Mask) -> Result<(), IoError> {
        self.settle_rows().await?;
        if !self.is_direct {
            self.shared.retire_later(&mut self.guard, peers, self.epoch);
            return Ok(());
        }
        self.submit_strike(self.guard.lane(), peers & self.alive);
        self.sync_log(peers).await
    }

    /// Takes each unretired transaction one stage further. One that meets an error goes to the
    /// manager, which reports it.
    pub(crate) async fn advance_retirement(&mut self) {
        self.follow();
        let _ = self.flush_logs(0).await;
    }

    async fn flush_logs(&mut self, peers: Mask) -> Result<(), IoError> {
        let flushed = self.flush_round(peers).await;
        match flushed {
            Ok(()) => self.round.finish(self.cached.epoch(), self.alive),
            Err(_) => self.round.abandon(),
        }
        flushed
    }

    async fn flush_round(&mut self, peers: Mask) -> Result<(), IoError> {
        self.round.take(Stage::Flushed, self.cached.epoch(), self.alive);
        for index in 0.. {
            let Some((lane, members, _)) = self.round.logs().nth(index) else { break };
            self.submit_strike(lane, members);
        }
        self.complete("a write to its log").await?;
        self.round.take(Stage::Written, self.cached.epoch(), self.alive);
        let earlier = self.round.logs().map(|(_, peers, stage)| match stage {
            Stage::Written => Flush::Rows.of(peers),
            // A later write of the rows would flush the struck header itself, but a repair would not.
            Stage::Flushed => peers,
        });
        let members = earlier.fold(Flush::Record.of(peers), |all, more| all | more) & self.alive;
        if members == 0 {
            return Ok(());
        }
        self.channels.flush(members);
        self.complete_log_flush().await?;
        self.settle().await
    }
}
