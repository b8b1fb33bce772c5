//! A channel that uses the storage only while the lease is valid, and stamps it as it writes.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Waker;
use std::time::{Duration, Instant};

use bdev::{Channel, IoError, Op, Opening, Request};
use executor::{Alarm, Local};
use guest_mem::Scatter;
use zerocopy::IntoBytes;

use crate::BLOCK_BYTES;
use crate::block::Block;
use crate::shared::{FlushStamp, Shared};

/// The longest that a flush waits for the lease block. A heartbeat keeps the block for as long as
/// its server is away, and a flush has to find that out by itself.
const BLOCK_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct LeasedChannel {
    /// Declared first, so that its I/O has ended when `stamp` gives up the block.
    base: Box<dyn Channel>,
    shared: Arc<Shared>,
    local: Local,
    waker: Waker,
    /// The request for stamps, unless one is in flight.
    spare: Option<Request>,
    stamp: Option<Stamp>,
    next_stamp: Instant,
    flushes: Vec<SubmittedFlush>,
    /// When the flushes that wait for the lease block go ahead without a stamp.
    block_deadline: Option<Instant>,
    alarm: Alarm,
    /// The requests that wait for the lease or its block, or are about to fail.
    held: Vec<Request>,
    is_hurried: bool,
}

/// A stamp in flight. The write that it goes with is acknowledged only after it.
struct Stamp {
    shared: Arc<Shared>,
    counter: u64,
    is_written: bool,
    /// The tag and the offset of that write.
    write: Option<(u64, u64)>,
    finished_write: Option<Request>,
    /// The flush that is submitted after it.
    flush: Option<Request>,
}

impl Drop for Stamp {
    fn drop(&mut self) {
        self.shared.end_write(self.is_written.then_some(self.counter));
    }
}

/// A flush that the base is working on.
struct SubmittedFlush {
    tag: u64,
    /// The counter that is durable if the flush succeeds.
    counter: u64,
    start: Instant,
}

impl LeasedChannel {
    pub(crate) fn open(shared: &Arc<Shared>, opening: &Opening<'_>) -> io::Result<Self> {
        let (local, waker) = (opening.local(), opening.waker());
        let mut spare = Request::new();
        *spare.data_mut() = Scatter::allocate(BLOCK_BYTES)?;
        spare.data().zero();
        Ok(Self {
            base: shared.base.open(&Opening::new(local, waker, opening.depth() + 1))?,
            shared: shared.clone(),
            local: local.clone(),
            waker: waker.clone(),
            spare: Some(spare),
            stamp: None,
            next_stamp: local.now(),
            flushes: Vec::with_capacity(opening.depth()),
            block_deadline: None,
            alarm: Alarm::new(local, waker),
            held: Vec::new(),
            is_hurried: false,
        })
    }

    #[inline]
    fn pass(&mut self, request: Request, now: Instant) {
        match request.op() {
            Op::Read => {}
            Op::Flush => return self.pass_flush(request, now),
            _ if now >= self.next_stamp => self.stamp_write(&request, now),
            _ => {}
        }
        self.base.submit(request);
    }

    #[cold]
    fn stamp_write(&mut self, write: &Request, now: Instant) {
        match self.shared.begin_write_stamp(now) {
            Ok(block) => {
                let stamp = self.submit_stamp(block, write.is_fua());
                stamp.write = Some((write.tag(), write.offset()));
            }
            Err(later) => self.next_stamp = later,
        }
    }

    /// A flush that follows writes on any channel waits for a stamp, and so makes it durable.
    fn pass_flush(&mut self, flush: Request, now: Instant) {
        match self.shared.begin_flush_stamp(now, &self.waker) {
            FlushStamp::Write(block) => self.submit_stamp(block, false).flush = Some(flush),
            FlushStamp::Wait if self.may_wait_for_block(now) => self.held.push(flush),
            FlushStamp::Wait | FlushStamp::Skip => self.submit_flush(flush, now),
        }
    }

    fn may_wait_for_block(&mut self, now: Instant) -> bool {
        if self.is_hurried || self.block_deadline.is_some_and(|deadline| now >= deadline) {
            return false;
        }
        self.alarm.set(*self.block_deadline.get_or_insert(now + BLOCK_TIMEOUT));
        true
    }

    fn submit_stamp(&mut self, block: Block, is_durable: bool) -> &mut Stamp {
        let mut request = self.spare.take().expect("the block has one writer at a time");
        request.prepare(Op::Write, self.shared.offset);
        request.set_fua(is_durable);
        request.set_failfast(true);
        request.data().write(0, block.sealed().as_bytes()).expect("a sector fits in a block");
        self.base.submit(request);
        let (shared, counter) = (self.shared.clone(), block.counter.get());
        self.stamp.insert(Stamp {
            shared,
            counter,
            is_written: false,
            write: None,
            finished_write: None,
            flush: None,
        })
    }

    fn submit_flush(&mut self, flush: Request, start: Instant) {
        let counter = self.shared.lock().flushable;
        self.flushes.push(SubmittedFlush { tag: flush.tag(), counter, start });
        self.base.submit(flush);
    }

    /// Of several flushes with one tag, the oldest is taken to have ended, which claims the least.
    fn end_flush(&mut self, flush: &Request) {
        let Some(index) = self.flushes.iter().position(|it| it.tag == flush.tag()) else { return };
        let SubmittedFlush { counter, start, .. } = self.flushes.remove(index);
        let Err(error) = flush.result() else {
            return self.shared.note_durable(counter, Some(start..self.local.now()));
        };
        self.flushes.iter_mut().for_each(|other| other.counter = 0);
        if !error.is_transient() {
            self.shared.note_lost_writes();
        }
    }

    /// Tells the next flush, on whichever channel, that it covers a write.
    #[inline]
    fn note_writes(&self, finished: &[Request]) {
        let is_write = |request: &Request| {
            !matches!(request.op(), Op::Read | Op::Flush) && request.offset() != self.shared.offset
        };
        if !self.shared.has_new_writes.load(Ordering::SeqCst) && finished.iter().any(is_write) {
            self.shared.has_new_writes.store(true, Ordering::SeqCst);
        }
    }

    /// Takes the stamp out of the finished requests, and keeps its write back until then.
    #[inline(never)]
    fn collect_stamp(&mut self, done: &mut Vec<Request>, from: usize) {
        for request in done[from..].iter().filter(|request| request.op() == Op::Flush) {
            self.end_flush(request);
        }
        let Some(stamp) = &mut self.stamp else { return };
        let mut take = |is_it: &dyn Fn(&Request) -> bool| {
            let index = done[from..].iter().position(is_it)?;
            Some(done.remove(from + index))
        };
        if let Some(request) = take(&|it| it.op() == Op::Write && it.offset() == self.shared.offset)
        {
            // A stamp that fails leaves the record as it was, and the write has its own result.
            stamp.is_written = request.result().is_ok();
            if stamp.is_written && request.is_fua() {
                self.shared.note_durable(stamp.counter, None);
            }
            done.extend(stamp.finished_write.take());
            let flush = stamp.flush.take();
            (self.stamp, self.spare) = (None, Some(request));
            if let Some(flush) = flush {
                self.submit_flush(flush, self.local.now());
                self.waker.wake_by_ref();
            }
        } else if stamp.finished_write.is_none() {
            stamp.finished_write = take(&|it| Some((it.tag(), it.offset())) == stamp.write);
        }
    }

    fn covers_block(&self, request: &Request) -> bool {
        let (start, block) = (request.offset(), self.shared.offset);
        start < block + BLOCK_BYTES as u64
            && start.saturating_add(request.size()) > block
            && !matches!(request.op(), Op::Read | Op::Flush)
    }

    #[cold]
    fn release_held(&mut self, done: &mut Vec<Request>) {
        let (shared, now) = (self.shared.clone(), Instant::now());
        let mut state = shared.lock();
        let is_valid = shared.is_valid(now);
        let failure = state.failure.or(self.is_hurried.then_some(IoError::Unavailable));
        if !is_valid && failure.is_none() {
            state.add_waiter(&self.waker);
        }
        drop(state);
        for mut request in std::mem::take(&mut self.held) {
            let error = match failure {
                _ if self.covers_block(&request) => IoError::OutOfRange,
                _ if is_valid => {
                    self.pass(request, now);
                    continue;
                }
                Some(error) => error,
                None => {
                    self.held.push(request);
                    continue;
                }
            };
            request.set_result(Err(error));
            done.push(request);
        }
        if self.held.is_empty() {
            self.block_deadline = None;
            self.alarm.clear();
        }
    }
}

impl Channel for LeasedChannel {
    #[inline]
    fn submit(&mut self, request: Request) {
        let now = self.local.now();
        if self.shared.is_valid(now) && !self.covers_block(&request) {
            self.pass(request, now);
        } else {
            self.held.push(request);
        }
    }

    #[inline]
    fn poll(&mut self, done: &mut Vec<Request>) {
        if !self.held.is_empty() {
            self.release_held(done);
        }
        let before = done.len();
        self.base.poll(done);
        if done.len() > before {
            self.note_writes(&done[before..]);
            if !self.flushes.is_empty() || self.stamp.is_some() {
                self.collect_stamp(done, before);
            }
        }
    }

    fn hurry(&mut self) {
        self.is_hurried = true;
        self.base.hurry();
    }
}
