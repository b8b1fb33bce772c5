//! A channel that uses the storage only while the lease is valid, and stamps it as it writes.

use std::io;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use bdev::{Channel, IoError, Op, Opening, Request};
use executor::Local;
use guest_mem::Scatter;
use zerocopy::IntoBytes;

use crate::BLOCK_BYTES;
use crate::shared::{FLUSH_BURST, Shared, WRITE_BURST};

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
    /// Whether the last write had no stamp.
    is_unstamped: bool,
    flushes: usize,
    mark: Option<FlushMark>,
    /// The requests that wait for the lease to be renewed, or are about to fail.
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

/// A counter that is durable once this many more flushes have succeeded, since the last of them
/// was then submitted after it had been written.
struct FlushMark {
    counter: u64,
    flushes: usize,
    since: Instant,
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
            is_unstamped: false,
            flushes: 0,
            mark: None,
            held: Vec::new(),
            is_hurried: false,
        })
    }

    #[inline]
    fn pass(&mut self, request: Request, now: Instant) {
        match request.op() {
            Op::Read => {}
            Op::Flush => return self.pass_flush(request, now),
            _ => self.is_unstamped = now < self.next_stamp || !self.stamp_write(&request, now),
        }
        self.base.submit(request);
    }

    #[cold]
    fn stamp_write(&mut self, write: &Request, now: Instant) -> bool {
        let began = self.begin_stamp(now, WRITE_BURST, write.is_durable());
        let began = began.map(|stamp| stamp.write = Some((write.tag(), write.offset())));
        began.map_err(|later| self.next_stamp = later).is_ok()
    }

    /// A flush that follows writes with no stamp waits for one, and so makes it durable.
    fn pass_flush(&mut self, flush: Request, now: Instant) {
        if self.is_unstamped
            && let Ok(stamp) = self.begin_stamp(now, FLUSH_BURST, false)
        {
            stamp.flush = Some(flush);
            self.is_unstamped = false;
        } else {
            self.begin_flush(now);
            self.base.submit(flush);
        }
    }

    /// Submits a stamp, or returns the time before which there is no need to try again.
    fn begin_stamp(
        &mut self,
        now: Instant,
        burst: u32,
        is_durable: bool,
    ) -> Result<&mut Stamp, Instant> {
        let mut request = self.spare.take().ok_or(now)?;
        let block = match self.shared.begin_stamp(now, burst) {
            Ok(block) => block,
            Err(later) => {
                self.spare = Some(request);
                return Err(later);
            }
        };
        request.prepare(Op::Write, self.shared.offset);
        request.set_durable(is_durable);
        request.set_failfast(true);
        request.data().write(0, block.sealed().as_bytes()).expect("a sector fits in a block");
        self.base.submit(request);
        let (shared, counter) = (self.shared.clone(), block.counter.get());
        Ok(self.stamp.insert(Stamp {
            shared,
            counter,
            is_written: false,
            write: None,
            finished_write: None,
            flush: None,
        }))
    }

    fn begin_flush(&mut self, now: Instant) {
        self.flushes += 1;
        if self.mark.is_none() {
            let counter = self.shared.lock().flushable;
            self.mark = Some(FlushMark { counter, flushes: self.flushes, since: now });
        }
    }

    fn end_flush(&mut self, result: Result<(), IoError>) {
        self.flushes -= 1;
        if let Err(error) = result {
            self.mark = None;
            if !error.is_transient() {
                self.shared.note_lost_writes();
            }
        }
        self.mark.iter_mut().for_each(|mark| mark.flushes -= 1);
        if let Some(mark) = self.mark.take_if(|mark| mark.flushes == 0) {
            self.shared.note_durable(
                mark.counter,
                Some(self.local.now().saturating_duration_since(mark.since)),
            );
        }
    }

    /// Takes the stamp out of what has finished, and keeps its write back until it has.
    #[inline(never)]
    fn sort_out(&mut self, done: &mut Vec<Request>, from: usize) {
        for request in done[from..].iter().filter(|request| request.op() == Op::Flush) {
            self.end_flush(request.result());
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
            if stamp.is_written && request.is_durable() {
                self.shared.note_durable(stamp.counter, None);
            }
            done.extend(stamp.finished_write.take());
            let flush = stamp.flush.take();
            (self.stamp, self.spare) = (None, Some(request));
            if let Some(flush) = flush {
                self.begin_flush(self.local.now());
                self.base.submit(flush);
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
        if !is_valid
            && failure.is_none()
            && !state.waiters.iter().any(|it| it.will_wake(&self.waker))
        {
            state.waiters.push(self.waker.clone());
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
        if self.flushes > 0 || self.stamp.is_some() {
            self.sort_out(done, before);
        }
    }

    fn hurry(&mut self) {
        self.is_hurried = true;
        self.base.hurry();
    }
}
