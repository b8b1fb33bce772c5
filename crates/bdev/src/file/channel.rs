//! Issues the requests' system calls, a bounded amount in each poll.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::{fs, io};

use executor::{FileOp, IoQueue};

use super::File;
use super::length::Length;
use super::probe::Medium;
use super::route::Route;
use super::slot::{Bounces, Slot};
use super::steps::{NextStep, Progress, Step};
use super::syncs::{SyncQueue, Syncs};
use crate::{Channel, IoError, Op, Opening, Request};

/// The bytes that one poll has copied, by us or by the kernel on our core, before it gives way to
/// the core's other devices. Every step counts as at least `STEP_COST`.
const BUDGET: usize = 256 << 10;
const STEP_COST: usize = 2 << 10;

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
    /// Whether a write may sync by itself. It could otherwise hear of a failed write-back of the
    /// file's buffered last block, which the next flush has to report.
    writes_durably: bool,
    waker: Waker,
}

impl FileChannel {
    pub(super) fn new(file: &File, opening: &Opening<'_>) -> Self {
        let mut this = Self::on(&file.file, file.medium, &file.length, &file.syncs, opening);
        this.writes_durably = file.realignment.as_ref().is_none_or(|it| it.buffered.is_none());
        this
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
            writes_durably: false,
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
    fn start(&mut self, mut op: FileOp, len: usize, tag: u32) -> usize {
        let slot = self.slots.get_mut(tag as usize);
        let route = match slot.as_ref().is_some_and(|it| it.progress.is_blocking) {
            true => Route::Thread,
            false => Route::of(op, len, self.medium, || self.syncs.forecast(len)),
        };
        if let Some(slot) = slot {
            slot.is_durable = route == Route::Durable && self.writes_durably;
            if let (true, FileOp::Write { offset, buffers }) = (slot.is_durable, op) {
                op = FileOp::WriteDurably { offset, buffers };
            }
        }
        // SAFETY: the buffer list belongs to the slot, whose lists keep their memory mapped. The
        // slot is left alone until `tag` is popped or `io` is dropped.
        unsafe {
            match route {
                Route::Thread => self.io.submit_blocking(op, tag),
                Route::Inline => self.io.run(op, tag),
                Route::Ring | Route::Durable => self.io.submit(op, tag),
                Route::Serial { write_back } => {
                    self.io.submit_serial(op, tag, write_back);
                    return 0;
                }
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
        if let (true, Err(error)) = (slot.is_durable, &outcome) {
            self.syncs.durable_write_failed(error);
        }
        if slot.request.as_ref().is_some_and(|request| request.op() != Op::Read) {
            self.syncs.change_ended(slot.is_durable && outcome.is_ok());
        }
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
