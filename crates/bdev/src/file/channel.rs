//! Issues each request's system calls, through bounce buffers where direct I/O needs them.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use executor::{FileOp, IoQueue};
use guest_mem::Scatter;

use super::Store;
use super::steps::{Progress, Step, Then};
use crate::{Channel, IoError, Op, Opening, Request};

/// The most that one call moves. The kernel copies cached data on our core, so this bounds how
/// long one call keeps the core from its other devices.
const MAX_TRANSFER: usize = 1 << 20;

/// The most buffers that one call takes.
const MAX_BUFFERS: usize = libc::UIO_MAXIOV as usize;

/// Up to this size, a tmpfs transfer is done at once: io_uring would hand it to another thread.
const MAX_INLINE: u64 = 32 << 10;

/// Bounce buffers are made when first needed, and take memory only as far as they are used.
const BOUNCE_SIZE: usize = 128 << 10;
const MAX_BOUNCES: usize = 32;

/// A request in flight.
struct Slot {
    request: Option<Request>,
    progress: Progress,
    bounce: Option<Scatter>,
    /// The buffers of the current call, where they are not simply the request's.
    part: Scatter,
}

pub(super) struct FileChannel {
    /// Declared first: dropping it waits until the kernel is done with the buffers below.
    io: IoQueue,
    store: Arc<Store>,
    slots: Vec<Slot>,
    free_slots: Vec<u32>,
    free_bounces: Vec<Scatter>,
    bounces_made: usize,
    awaiting_bounce: VecDeque<u32>,
    finished: Vec<Request>,
}

impl FileChannel {
    pub(super) fn new(store: Arc<Store>, opening: &Opening<'_>) -> Self {
        let depth = opening.depth();
        Self {
            io: IoQueue::new(opening.local(), store.file.clone(), depth, opening.waker()),
            store,
            slots: Vec::with_capacity(depth),
            free_slots: Vec::with_capacity(depth),
            free_bounces: Vec::with_capacity(MAX_BOUNCES),
            bounces_made: 0,
            awaiting_bounce: VecDeque::with_capacity(depth),
            finished: Vec::with_capacity(depth),
        }
    }

    /// Makes the next call of the request in slot `tag`.
    #[inline]
    #[allow(unsafe_code)]
    fn call(&mut self, tag: u32) {
        let (op, inline) = match self.prepare(tag) {
            Ok(Some(call)) => call,
            Ok(None) => return self.awaiting_bounce.push_back(tag),
            Err(error) => return self.finish(tag, Err(error)),
        };
        // SAFETY: the buffer list is on the heap and belongs to the slot, whose lists keep their
        // memory mapped. The slot is left alone until `tag` is popped or `io` is dropped.
        unsafe { if inline { self.io.run(op, tag) } else { self.io.submit(op, tag) } }
        if self.store.medium.direct.is_some() {
            self.io.keep_device_busy();
        }
    }

    /// The next call and whether to make it at once, or `None` if no bounce buffer is free.
    #[inline]
    fn prepare(&mut self, tag: u32) -> Result<Option<(FileOp, bool)>, IoError> {
        let slot = &mut self.slots[tag as usize];
        let Some(request) = &slot.request else { return Ok(None) };
        let Progress { step, moved } = slot.progress;
        let (offset, len) = (request.offset().wrapping_add(moved), request.size() - moved);
        let allocate =
            |mode| FileOp::Allocate { offset, len, mode: mode | libc::FALLOC_FL_KEEP_SIZE };
        let is_tmpfs = self.store.medium.is_tmpfs();
        match step {
            Step::Sync => return Ok(Some((FileOp::Sync, is_tmpfs))),
            Step::DiscardBlocks => return Ok(Some((FileOp::Discard { offset, len }, false))),
            Step::PunchHole => return Ok(Some((allocate(libc::FALLOC_FL_PUNCH_HOLE), false))),
            Step::ZeroRange => return Ok(Some((allocate(libc::FALLOC_FL_ZERO_RANGE), false))),
            Step::Transfer | Step::WriteZeros => {}
        }

        let left = usize::try_from(len).unwrap_or(usize::MAX);
        let mut source = request.data();
        if step == Step::Transfer && (moved > 0 || left > MAX_TRANSFER) {
            let skip = source.len() - left;
            slot.part.assign(source, skip..skip + left.min(MAX_TRANSFER))?;
            source = &slot.part;
        }
        let as_it_is = step == Step::Transfer
            && slot.bounce.is_none()
            && source.as_iovecs().len() <= MAX_BUFFERS
            && (self.store.medium.direct)
                .is_none_or(|align| source.is_aligned(align.memory as usize, align.block as usize));

        let buffers = if as_it_is {
            std::ptr::from_ref(source.as_iovecs())
        } else {
            if slot.bounce.is_none() {
                slot.bounce = self.free_bounces.pop();
            }
            if slot.bounce.is_none() && self.bounces_made < MAX_BOUNCES {
                slot.bounce = Some(Scatter::allocate(BOUNCE_SIZE)?);
                self.bounces_made += 1;
            }
            let Some(bounce) = &slot.bounce else { return Ok(None) };
            let len = left.min(BOUNCE_SIZE);
            if request.op() == Op::Write {
                let skip = request.data().len() - left;
                slot.part.assign(request.data(), skip..skip + len)?;
                bounce.copy_from(&slot.part);
            }
            slot.part.assign(bounce, 0..len)?;
            if step == Step::WriteZeros {
                slot.part.zero();
            }
            std::ptr::from_ref(slot.part.as_iovecs())
        };
        let op = match request.op() {
            Op::Read => FileOp::Read { offset, buffers },
            _ => FileOp::Write { offset, buffers, durable: slot.progress.syncs(request) },
        };
        Ok(Some((op, is_tmpfs && request.size() <= MAX_INLINE)))
    }

    #[inline]
    fn advance(&mut self, tag: u32, outcome: io::Result<usize>) {
        let slot = &mut self.slots[tag as usize];
        let Some(request) = &slot.request else { return };
        if let (Op::Read, Some(bounce), &Ok(count)) = (request.op(), &slot.bounce, &outcome)
            && let Err(error) =
                deliver(bounce, count, request.data(), slot.progress, &mut slot.part)
        {
            return self.finish(tag, Err(error));
        }
        match slot.progress.after(request, outcome) {
            Then::Call(progress) => {
                slot.progress = progress;
                self.call(tag);
            }
            Then::Finish(mut result) => {
                if slot.progress.syncs(request) {
                    result = self.store.judge_sync(slot.progress.step, result);
                }
                self.finish(tag, result);
            }
        }
    }

    #[inline]
    fn finish(&mut self, tag: u32, result: Result<(), IoError>) {
        let slot = &mut self.slots[tag as usize];
        self.free_bounces.extend(slot.bounce.take());
        if let Some(mut request) = slot.request.take() {
            request.set_result(result);
            self.finished.push(request);
            self.free_slots.push(tag);
        }
    }
}

impl Channel for FileChannel {
    #[inline]
    fn submit(&mut self, request: Request) {
        let progress = Progress::start(request.op(), self.store.medium.is_device());
        let tag = self.free_slots.pop().unwrap_or_else(|| {
            self.slots.push(Slot { request: None, progress, bounce: None, part: Scatter::new() });
            u32::try_from(self.slots.len() - 1).unwrap_or(u32::MAX)
        });
        let slot = &mut self.slots[tag as usize];
        (slot.request, slot.progress) = (Some(request), progress);
        self.call(tag);
    }

    #[inline]
    fn poll(&mut self, done: &mut Vec<Request>) {
        while let Some((tag, outcome)) = self.io.pop() {
            self.advance(tag, outcome);
            while !self.free_bounces.is_empty()
                && let Some(tag) = self.awaiting_bounce.pop_front()
            {
                self.call(tag);
            }
        }
        done.append(&mut self.finished);
    }
}

impl Store {
    /// Remembers a failure to make data durable, and fails every later sync with it.
    fn judge_sync(&self, step: Step, result: Result<(), IoError>) -> Result<(), IoError> {
        match (step, result) {
            (Step::Sync, Ok(())) => self.sync_failure.get().copied().map_or(Ok(()), Err),
            // A durable write also ends in a sync, and may be the one to hear of lost pages.
            (Step::Sync, Err(error)) | (_, Err(error @ IoError::Os(libc::EIO))) => {
                Err(*self.sync_failure.get_or_init(|| error))
            }
            _ => result,
        }
    }
}

/// Copies the `count` bytes that were read into `bounce` to their place in `data`.
fn deliver(
    bounce: &Scatter,
    count: usize,
    data: &Scatter,
    progress: Progress,
    spare: &mut Scatter,
) -> Result<(), IoError> {
    let skip = usize::try_from(progress.moved).map_err(|_| IoError::OutOfRange)?;
    spare.assign(data, skip..skip + count)?;
    spare.copy_from(bounce);
    Ok(())
}
