//! Commands that take several requests, one after the other.

use std::ops::Range;

use bdev::{IoError, Op, Request};
use guest_mem::{OutOfRange, Scatter};
use virtq::Chain;

use super::respond::Failure;
use super::task::prepare;
use crate::scsi::command::{Check, Kind, MAX_COMPARE, Sense, Work};
use crate::scsi::range_lock::Claim;
use crate::scsi::wire::DATA_OUT_AT;

/// The size of a compound command's own buffer, and so of its requests.
pub(super) const BUFFER: usize = MAX_COMPARE;

/// The smallest block, and so a divisor of every length.
const PIECE: usize = 512;

#[derive(Debug)]
pub(super) struct Compound {
    /// The range lock, for work that must have its bytes to itself.
    pub(super) claim: Option<Claim>,
    pub(super) buffer: Option<Scatter>,
    /// What is left to unmap.
    ranges: Vec<Range<u64>>,
    /// The bytes of the work that are done.
    done: usize,
}

pub(super) fn is_exclusive(kind: Kind) -> bool {
    matches!(kind, Kind::CompareAndWrite | Kind::Or)
}

/// Whether work can start afresh after `failed`, its latest request. A COMPARE AND WRITE that may
/// have written would then miscompare.
pub(super) fn can_repeat(kind: Kind, failed: &Request) -> bool {
    let may_have_written = failed.op() == Op::Write && failed.result() != Err(IoError::NoSpace);
    crate::disk::can_repeat(failed) && !(kind == Kind::CompareAndWrite && may_have_written)
}

pub(super) fn needs_buffer(kind: Kind) -> bool {
    is_exclusive(kind) || matches!(kind, Kind::Fill | Kind::Verify(_) | Kind::WriteAndVerify(_))
}

impl Compound {
    pub(super) fn new(ranges: Vec<Range<u64>>, claim: Option<Claim>) -> Self {
        Self { claim, buffer: None, ranges, done: 0 }
    }

    /// Makes `request` the next one, or returns false if the work is done. `after` is the
    /// operation that has just succeeded in it, if any.
    pub(super) fn step(
        &mut self,
        work: &Work,
        chain: &Chain,
        after: Option<Op>,
        request: &mut Request,
    ) -> Result<bool, Failure> {
        let (sent, last) = (chain.readable(), request.data().len());
        match (work.kind, after) {
            (Kind::FlushAndRead, None) => prepare(request, Kind::Flush, work, chain)?,
            (Kind::FlushAndRead, Some(Op::Flush)) => prepare(request, Kind::Read, work, chain)?,

            (Kind::Unmap, _) => {
                let Some(bytes) = self.ranges.pop() else { return Ok(false) };
                prepare(request, Kind::Discard, &Work { bytes, ..*work }, chain)?;
            }

            (Kind::Fill, None) => {
                self.fill(work, sent)?;
                return self.next(Op::Write, work, request);
            }
            (Kind::Fill, Some(_)) => {
                self.done += last;
                return self.next(Op::Write, work, request);
            }

            (Kind::WriteAndVerify(_), None) => prepare(request, Kind::Write, work, chain)?,
            (Kind::Verify(check) | Kind::WriteAndVerify(check), Some(Op::Read)) => {
                self.compare(check, work, request.data(), sent)?;
                self.done += last;
                return self.next(Op::Read, work, request);
            }

            (Kind::CompareAndWrite, Some(Op::Read)) => {
                self.compare(Check::Data, work, request.data(), sent)?;
                request.data_mut().assign(sent, DATA_OUT_AT + last..DATA_OUT_AT + work.data)?;
                request.prepare(Op::Write, work.bytes.start);
                request.set_fua(work.durable);
            }

            (Kind::Or, Some(Op::Read)) => {
                self.or(request.data(), sent)?;
                return self.next(Op::Write, work, request);
            }
            (Kind::Or, Some(_)) => {
                self.done += last;
                return self.next(Op::Read, work, request);
            }

            (_, None) | (Kind::WriteAndVerify(_), _) => return self.next(Op::Read, work, request),
            (_, Some(_)) => return Ok(false),
        }
        Ok(true)
    }

    /// Has `request` move the next bytes of the work through the buffer, if any are left.
    fn next(&self, op: Op, work: &Work, request: &mut Request) -> Result<bool, Failure> {
        let start = work.bytes.start + self.done as u64;
        let len = usize::try_from(work.bytes.end - start).map_or(BUFFER, |left| left.min(BUFFER));
        request.data_mut().assign(self.buffer()?, 0..len)?;
        request.prepare(op, start);
        request.set_fua(work.durable && op == Op::Write);
        Ok(len > 0)
    }

    fn buffer(&self) -> Result<&Scatter, Failure> {
        self.buffer.as_ref().ok_or(Sense::INTERNAL_FAILURE.into())
    }

    /// The block is copied once, so that every copy of it is the same.
    fn fill(&self, work: &Work, sent: &Scatter) -> Result<(), Failure> {
        let mut block = vec![0; work.data];
        sent.read_into(DATA_OUT_AT, &mut block)?;
        for (at, _) in (0..BUFFER).step_by(work.data).zip(work.bytes.clone().step_by(work.data)) {
            self.buffer()?.write(at, &block)?;
        }
        Ok(())
    }

    fn compare(
        &self,
        check: Check,
        work: &Work,
        stored: &Scatter,
        sent: &Scatter,
    ) -> Result<(), Failure> {
        for at in (0..stored.len()).step_by(PIECE) {
            let offset = match check {
                Check::Nothing => break,
                Check::Data => self.done + at,
                Check::Block => at % work.data,
            };
            let (ours, theirs): ([u8; PIECE], [u8; PIECE]) =
                (stored.read(at)?, sent.read(DATA_OUT_AT + offset)?);
            if ours != theirs {
                let same = ours.iter().zip(theirs).take_while(|&(&a, b)| a == b).count();
                return Err(Sense::miscompare(offset + same).into());
            }
        }
        Ok(())
    }

    fn or(&self, stored: &Scatter, sent: &Scatter) -> Result<(), OutOfRange> {
        for at in (0..stored.len()).step_by(PIECE) {
            let (mut ours, theirs): ([u8; PIECE], [u8; PIECE]) =
                (stored.read(at)?, sent.read(DATA_OUT_AT + self.done + at)?);
            ours.iter_mut().zip(theirs).for_each(|(ours, theirs)| *ours |= theirs);
            stored.write(at, &ours)?;
        }
        Ok(())
    }
}
