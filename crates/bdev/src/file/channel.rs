//! Issues the requests' system calls, a bounded amount in each poll.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::{fs, io};

use executor::{FileOp, IoQueue};

use super::File;
use super::length::Length;
use super::probe::Medium;
use super::slot::{Bounces, Slot};
use super::steps::{NextStep, Progress, Step};
use super::syncs::{SyncQueue, Syncs};
use crate::{Channel, IoError, Op, Opening, Request};

/// The bytes that one poll has copied, by us or by the kernel on our core, before it gives way to
/// the core's other devices. Every step counts as at least `STEP_COST`.
const BUDGET: usize = 256 << 10;
const STEP_COST: usize = 2 << 10;

/// Up to this size, a tmpfs transfer is done at once: io_uring would hand it to another thread.
const MAX_INLINE: usize = 32 << 10;

/// The tag of a sync. Every other tag is a slot's index.
const SYNC: u32 = u32::MAX;

pub(super) struct FileChannel {
    /// Declared first: dropping it waits until the kernel is done with the buffers below.
    io: IoQueue,
    medium: Medium,
    length: Arc<Length>,
    slots: Vec<Slot>,
    free_slots: Vec<u32>,
    /// Slots whose next call is due.
    ready: VecDeque<u32>,
    awaiting_bounce: VecDeque<u32>,
    bounces: Bounces,
    syncs: SyncQueue,
    waker: Waker,
}

impl FileChannel {
    pub(super) fn new(file: &File, opening: &Opening<'_>) -> Self {
        Self::on(&file.file, file.medium, &file.length, &file.syncs, opening)
    }

    /// For a direct file, through `descriptor`, which is open without `O_DIRECT`.
    pub(super) fn buffered(file: &File, descriptor: &Arc<fs::File>, opening: &Opening<'_>) -> Self {
        Self::on(descriptor, file.medium.with_direct(None), &file.length, &file.syncs, opening)
    }

    pub(super) fn on(
        descriptor: &Arc<fs::File>,
        medium: Medium,
        length: &Arc<Length>,
        syncs: &Syncs,
        opening: &Opening<'_>,
    ) -> Self {
        let depth = opening.depth();
        Self {
            io: IoQueue::new(opening.local(), descriptor.clone(), depth, opening.waker()),
            medium,
            length: length.clone(),
            slots: Vec::with_capacity(depth),
            free_slots: Vec::with_capacity(depth),
            ready: VecDeque::with_capacity(depth),
            awaiting_bounce: VecDeque::with_capacity(depth),
            bounces: Bounces::new(),
            syncs: SyncQueue::new(syncs, opening),
            waker: opening.waker().clone(),
        }
    }

    /// A request that ends after this has to come here, to have the file's length checked.
    #[inline]
    pub(super) fn watched(&self) -> u64 {
        self.length.watched()
    }

    /// Does one thing, and returns the bytes that it copied, or `None` if there is nothing to do.
    #[inline]
    fn step(&mut self, done: &mut Vec<Request>) -> Option<usize> {
        let (tag, result) = if let Some((tag, outcome)) = self.io.pop() {
            if tag == SYNC {
                self.sync_ended(outcome);
                return Some(0);
            }
            (tag, self.advance(tag, outcome, done))
        } else if self.syncs.poll(done) {
            return Some(self.start(self.sync_op(), 0, SYNC));
        } else {
            let tag = self.ready.pop_front()?;
            (tag, self.call(tag))
        };
        Some(result.unwrap_or_else(|error| {
            self.examine(error);
            done.extend(self.release(tag, Err(error)));
            0
        }))
    }

    /// A canary sees nothing of what other hosts do to a file.
    fn sync_op(&self) -> FileOp {
        match self.medium.is_local || self.medium.is_device() {
            true => FileOp::Sync,
            false => FileOp::SyncAndCheckLength { least: self.length.known() },
        }
    }

    fn sync_ended(&mut self, outcome: io::Result<usize>) {
        if matches!(outcome, Ok(1)) {
            self.length.mark_cut();
        }
        self.syncs.sync_ended(outcome.map(drop).map_err(Into::into));
    }

    /// Finds out whether a request has failed because the file was cut short.
    #[cold]
    fn examine(&self, error: IoError) {
        match error {
            IoError::Truncated => self.length.mark_cut(),
            // A block device that has shrunk says that it is full. Measuring one never blocks.
            IoError::NoSpace if self.medium.is_device() => drop(self.length.measure()),
            _ => {}
        }
    }

    /// Makes the next call of the request in slot `tag`.
    #[inline]
    fn call(&mut self, tag: u32) -> Result<usize, IoError> {
        let Some((op, len)) = self.slots[tag as usize].next_call(self.medium, &mut self.bounces)?
        else {
            self.awaiting_bounce.push_back(tag);
            return Ok(0);
        };
        Ok(self.start(op, len, tag))
    }

    /// Starts a sync, or the call that slot `tag` has just made up, of `len` bytes. Returns the
    /// bytes that count against the poll's budget.
    #[inline]
    #[allow(unsafe_code)]
    fn start(&mut self, op: FileOp, len: usize, tag: u32) -> usize {
        let is_quick = (1..=MAX_INLINE).contains(&len) || tag == SYNC;
        let is_blocking = self.slots.get(tag as usize).is_some_and(|it| it.progress.is_blocking);
        let is_inline = is_quick && self.medium.is_tmpfs()
            || self.medium.is_local && matches!(op, FileOp::CheckLength { .. });
        let is_write = matches!(op, FileOp::Write { .. });
        let is_serial = match op {
            FileOp::PunchHole { .. } | FileOp::ZeroRange { .. } => self.medium.is_local,
            _ => is_write && self.medium.batches_writes(),
        };
        // SAFETY: the buffer list belongs to the slot, whose lists keep their memory mapped. The
        // slot is left alone until `tag` is popped or `io` is dropped.
        unsafe {
            if is_blocking {
                self.io.submit_blocking(op, tag);
            } else if is_inline {
                self.io.run(op, tag);
            } else if is_serial {
                let write_back =
                    is_write && self.medium.is_local && self.syncs.is_write_back_due(len);
                self.io.submit_serial(op, tag, write_back);
                return 0;
            } else {
                self.io.submit(op, tag);
            }
        }
        if self.medium.direct.is_some() {
            self.io.keep_device_busy();
        }
        len
    }

    /// Takes the outcome of slot `tag`'s call.
    #[inline]
    fn advance(
        &mut self,
        tag: u32,
        mut outcome: io::Result<usize>,
        done: &mut Vec<Request>,
    ) -> Result<usize, IoError> {
        let slot = &mut self.slots[tag as usize];
        let copied = outcome.as_ref().map_or(Ok(0), |&count| slot.deliver(count))?;
        if let (Some(_), Ok(count)) = (slot.length, &mut outcome) {
            *count = slot.pad(*count)?;
        }
        let Some(request) = &slot.request else { return Ok(0) };
        match slot.progress.after(request, outcome)? {
            NextStep::Call(progress) => {
                slot.progress = progress;
                self.ready.push_back(tag);
            }
            NextStep::Sync => {
                self.release(tag, Ok(())).into_iter().for_each(|r| self.syncs.push(r))
            }
            NextStep::Finish => done.extend(self.release(tag, Ok(()))),
        }
        Ok(copied)
    }

    #[inline]
    fn release(&mut self, tag: u32, result: Result<(), IoError>) -> Option<Request> {
        let slot = &mut self.slots[tag as usize];
        let mut request = slot.release(&mut self.bounces)?;
        if slot.length.is_some() && request.op() == Op::Write && result.is_ok() {
            self.length.reach(request.offset() + request.size());
        }
        request.set_result(result);
        self.free_slots.push(tag);
        if self.bounces.has_free() {
            self.ready.extend(self.awaiting_bounce.pop_front());
        }
        Some(request)
    }
}

impl Channel for FileChannel {
    #[inline]
    fn submit(&mut self, request: Request) {
        if request.op() == Op::Flush {
            return self.syncs.push(request);
        }
        let mut progress = Progress::start(request.op(), self.medium.is_device());
        let mut length = None;
        if request.offset() + request.size() > self.length.watched() {
            (progress.step, length) = (Step::CheckLength, Some(self.length.known()));
        }
        let tag = self.free_slots.pop().unwrap_or_else(|| {
            self.slots.push(Slot::new(progress));
            u32::try_from(self.slots.len() - 1).unwrap_or(u32::MAX)
        });
        let slot = &mut self.slots[tag as usize];
        (slot.request, slot.progress, slot.length) = (Some(request), progress, length);
        self.ready.push_back(tag);
    }

    #[inline]
    fn poll(&mut self, done: &mut Vec<Request>) {
        let mut spent = 0;
        while let Some(copied) = self.step(done) {
            spent += copied.max(STEP_COST);
            if spent >= BUDGET {
                self.waker.wake_by_ref();
                break;
            }
        }
        self.io.end_poll();
    }
}

impl Drop for FileChannel {
    /// The file's other channels wait for the end of our sync, and need its result.
    fn drop(&mut self) {
        if self.syncs.is_leading() {
            self.io.drain();
            let sync = std::iter::from_fn(|| self.io.pop()).find(|(tag, _)| *tag == SYNC);
            let outcome = sync.map_or(Err(io::ErrorKind::Other.into()), |(_, outcome)| outcome);
            self.sync_ended(outcome);
        }
    }
}
