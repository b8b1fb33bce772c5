//! Moving a stripe batch's rows to and from members, adjacent ones in one request.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use bdev::{IoError, Op};

use super::buffer::Buffer;
use super::member_io::{MemberChannels, Outcome, WaitKind};
use super::{StripeBatch, StripeRow};
use crate::geometry::{Mask, ROW, ROW_BYTES, bit, bytes, each};
use crate::shared::{Failures, is_outage};

/// A member is failed once this many of its rows could not be read.
const MAX_READ_ERRORS: u64 = 1024;

/// A request's tag holds a range of row indexes: the start above this bit, and the end below it.
const HALF: u32 = 32;

/// Leaves a hole. Each run of rows gives it its own length.
const UNMAP: Op = Op::WriteZeroes { len: 0, unmap: true };

/// Whether a read's error says nothing about its blocks. Writing them again would then repair nothing,
/// and would fill a file that was cut short up with zeros.
fn is_of_whole_device(error: IoError) -> bool {
    error.is_transient()
        || is_outage(error)
        || matches!(error, IoError::Truncated | IoError::Fenced)
}

impl MemberChannels {
    /// Submits a read or a write of a part of `buffer`. A write is durable.
    pub(crate) fn transfer(
        &mut self,
        member: usize,
        (op, offset): (Op, u64),
        buffer: &Buffer,
        range: Range<usize>,
    ) {
        let mut request = self.request(op, offset, range.start as u64);
        buffer.lend([range], request.data_mut());
        request.set_fua(op == Op::Write);
        self.submit(member, request);
    }

    /// Submits a durable write of zeros.
    pub(crate) fn zero(&mut self, member: usize, offset: u64, len: u64) {
        let mut request = self.request(Op::WriteZeroes { len, unmap: false }, offset, 0);
        request.set_fua(true);
        self.submit(member, request);
    }

    pub(crate) fn flush(&mut self, members: Mask) {
        for member in each(members) {
            let request = self.request(Op::Flush, 0, 0);
            self.submit(member, request);
        }
    }
}

impl StripeBatch {
    /// The first run of rows from index `from` on that `pick` wants on `member`, and that are
    /// adjacent there.
    fn run(
        &self,
        member: usize,
        from: usize,
        pick: impl Fn(&StripeRow) -> Mask,
    ) -> Option<Range<usize>> {
        let wanted = |row: &StripeRow| pick(row) & bit(member) != 0;
        let start = from + self.rows[from..].iter().position(wanted)?;
        let follows = |pair: &&[StripeRow]| {
            let (last, next) = (&pair[0], &pair[1]);
            wanted(next)
                && (next.id.row, last.range.end, next.range.start) == (last.id.row + 1, ROW, 0)
        };
        Some(start..start + 1 + self.rows[start..].windows(2).take_while(follows).count())
    }

    fn submit_run(&mut self, member: usize, op: Op, rows: Range<usize>, durable: bool) {
        let (first, last) = (&self.rows[rows.start], &self.rows[rows.end - 1]);
        let start = match op {
            Op::Read => self.memory.copy(member, rows.start).start,
            _ => self.memory.content(member, rows.start).start,
        };
        let range = start + first.range.start..start + (rows.len() - 1) * ROW + last.range.end;
        let offset = self.geometry().data_start + first.id.row * ROW_BYTES;
        let tag = (rows.start as u64) << HALF | rows.end as u64;
        let op =
            if op == UNMAP { Op::WriteZeroes { len: range.len() as u64, unmap: true } } else { op };
        let mut request = self.channels.request(op, offset + first.range.start as u64, tag);
        if matches!(op, Op::Read | Op::Write) {
            self.memory.buffer.lend([range], request.data_mut());
        }
        request.set_fua(durable);
        self.channels.submit(member, request);
        self.cached.count(bit(member));
    }

    fn submit_runs(&mut self, op: Op, durable: bool, pick: impl Fn(&StripeRow) -> Mask) {
        for member in each(self.rows.iter().fold(0, |any, row| any | pick(row))) {
            let mut from = 0;
            while let Some(rows) = self.run(member, from, &pick) {
                from = rows.end;
                self.submit_run(member, op, rows, durable);
            }
        }
    }

    /// Reads the members that `pick` chooses. A run that fails is read again row by row, to lose no
    /// more than is bad.
    async fn read(&mut self, pick: impl Fn(&StripeRow) -> Mask) -> Result<(), IoError> {
        self.submit_runs(Op::Read, false, pick);
        while self.channels.pending() > 0 {
            let Self { channels, rows, retries, shared, alive, cached, .. } = self;
            let mut failures = Failures::new(shared, "a read");
            let report = |outcome: Outcome<'_>| {
                let run = bytes(outcome.tag >> HALF)..bytes(outcome.tag & ((1 << HALF) - 1));
                let member = bit(outcome.member);
                match outcome.result {
                    Ok(()) => rows[run].iter_mut().for_each(|row| row.read |= member),
                    Err(error) if is_of_whole_device(error) => {
                        failures.add(&outcome, error);
                        *alive &= !member;
                    }
                    Err(_) if run.len() > 1 => retries.push((outcome.member, run)),
                    Err(error) => {
                        rows[run.start].bad |= member;
                        if outcome.device.read_errors.fetch_add(1, Relaxed) >= MAX_READ_ERRORS {
                            let why = format!("too many reads failed, the last with: {error}");
                            shared.take_out(&mut shared.state(), outcome.device, &why);
                        }
                    }
                }
            };
            let abandoned = channels.gather(cached, WaitKind::Reads, report).await;
            let resolved = failures.resolve();
            self.drop_abandoned(abandoned);
            self.retries.retain(|(member, _)| resolved.is_ok() && self.alive & bit(*member) != 0);
            resolved?;
            while let Some((member, run)) = self.retries.pop() {
                run.for_each(|index| self.submit_run(member, Op::Read, index..index + 1, false));
            }
        }
        Ok(())
    }

    /// Reads what each row needs, and reconstructs what cannot be read. Unreadable blocks are
    /// marked to be written again.
    pub(crate) async fn load(&mut self) -> Result<(), IoError> {
        let readable = self.readable();
        self.read(|row| row.need & readable).await?;
        let (readable, group) = (self.readable(), self.geometry().group(0));
        let width = self.memory.width;
        self.read(|row| {
            let rest = group << (row.id.group * width) & readable & !row.read & !row.bad;
            if row.need & !row.read == 0 { 0 } else { rest }
        })
        .await?;
        for index in 0..self.rows.len() {
            let solved = self.solve(index);
            // What is reconstructed from members that disagree is a guess, and must not be stored.
            let repairs = solved && self.rows[index].bad != 0 && self.is_consistent(index);
            let row = &mut self.rows[index];
            (row.is_lost, row.write) = (!solved, if repairs { row.bad } else { 0 });
        }
        Ok(())
    }

    /// Writes each row to the members in its `write` mask that are alive.
    pub(crate) async fn store(&mut self, durable: bool) -> Result<(), IoError> {
        let alive = self.alive;
        if self.find_holes() {
            self.submit_runs(UNMAP, durable, |row| row.unmap & alive);
        }
        self.submit_runs(Op::Write, durable, |row| row.write & !row.unmap & alive);
        let stored = self.complete("a write").await;
        for row in &self.rows {
            self.shared.replicas.iter().for_each(|it| it.miss(row.id.row, row.write & !self.alive));
            for member in each(row.bad & row.write & self.alive) {
                self.channels.device(member).map(|device| device.repaired.fetch_add(1, Relaxed));
            }
        }
        stored
    }

    /// If all that `member` is to get is zeros, writes them as a hole.
    pub(super) fn store_as_hole(&mut self, member: usize) {
        let rows = 0..self.rows.len();
        let is_zero = |index| self.memory.buffer[self.memory.content(member, index)] == [0; ROW];
        if self.run(member, 0, |row| row.write) == Some(rows.clone()) && rows.clone().all(is_zero) {
            self.submit_run(member, UNMAP, rows, false);
            self.rows.iter_mut().for_each(|row| row.write &= !bit(member));
        }
    }

    /// Waits for all that was submitted. A member that fails any of it is taken out of service. If
    /// the array cannot do without it, this returns its error.
    pub(crate) async fn complete(&mut self, what: &str) -> Result<(), IoError> {
        let kind =
            if self.guard.rows().is_empty() { WaitKind::Background } else { WaitKind::Writes };
        self.complete_as(what, kind, None).await
    }

    /// Waits for the flushes that make records durable. Their failure counts as that of a durable
    /// write, since no acknowledged write depends on them.
    pub(super) async fn complete_log_flush(&mut self) -> Result<(), IoError> {
        self.complete_as("a write to its log", WaitKind::Writes, Some(Op::Write)).await
    }

    async fn complete_as(
        &mut self,
        what: &str,
        kind: WaitKind,
        op: Option<Op>,
    ) -> Result<(), IoError> {
        let Self { channels, shared, alive, cached, .. } = self;
        let mut failures = Failures::new(shared, what);
        let report = |outcome: Outcome<'_>| {
            if let Err(error) = outcome.result {
                *alive &= !bit(outcome.member);
                failures.add(&Outcome { op: op.unwrap_or(outcome.op), ..outcome }, error);
            }
        };
        let abandoned = channels.gather(cached, kind, report).await;
        let resolved = failures.resolve();
        self.drop_abandoned(abandoned);
        resolved
    }

    fn drop_abandoned(&mut self, abandoned: Mask) {
        self.alive &= !abandoned;
        if abandoned != 0
            && let Err(error) = self.memory.buffer.relocate()
        {
            self.alive = 0;
            self.shared.stop(&mut self.shared.state(), format!("it has no memory: {error}"));
        }
    }

    pub(crate) async fn flush(&mut self) -> Result<(), IoError> {
        self.channels.flush(self.alive);
        self.complete("a flush").await
    }

    /// Flushes all replicas, and records the flush, so that a replica which leaves later need not
    /// be given the earlier writes again.
    pub(crate) async fn flush_replicas(&mut self, kind: WaitKind) -> Result<(), IoError> {
        let number = self.shared.locks.next_flush.fetch_add(1, SeqCst);
        self.follow();
        self.channels.flush(self.alive);
        self.complete_as("a flush", kind, None).await?;
        if self.cached.view.writable & !self.alive == 0 {
            self.shared.locks.flushed.fetch_max(number, SeqCst);
        }
        Ok(())
    }
}
