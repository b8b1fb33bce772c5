//! Asynchronous file I/O that allocates nothing per operation.

mod admission;
mod client;
mod op;
mod pace;
mod pool;
mod serial;

use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::task::Waker;
use std::{fmt, io, mem};

use client::PoolClient;
pub use op::FileOp;
use pace::Pace;
pub use pool::run_on_io_thread;
use serial::Change;

use crate::Local;
use crate::reactor::{Reactor, Sink};

/// A batch is worth a system call of its own once it is this fraction of what is in flight.
const BATCH_SHARE: usize = 4;

/// Operations on one file, which complete in any order. Dropping it waits for those in flight.
pub struct IoQueue {
    local: Local,
    file: Arc<File>,
    sink: usize,
    in_ring: usize,
    threads: PoolClient,
    done: Vec<(u32, i32)>,
    pace: Pace,
    /// Whether results have come since the last poll ended.
    has_results: bool,
    /// Whether the last poll left the next batch to this one.
    is_deferred: bool,
}

impl IoQueue {
    /// A queue that wakes `waker` when there are results, with room for `depth` of them.
    pub fn new(local: &Local, file: Arc<File>, depth: usize, waker: &Waker) -> Self {
        let sink = Sink { done: Vec::with_capacity(depth), waker: waker.clone() };
        Self {
            sink: local.0.reactor.borrow_mut().sinks.insert(sink),
            local: local.clone(),
            threads: PoolClient::new(local, &file, depth, waker),
            file,
            in_ring: 0,
            pace: Pace::default(),
            has_results: false,
            is_deferred: false,
            done: Vec::with_capacity(depth),
        }
    }

    /// Starts the pool's one permanent thread, if it can. Call this when a file is opened, so that
    /// its operations go on even if the process can start no more threads later.
    pub fn reserve_thread() {
        pool::reserve_thread();
    }

    /// Starts `op`, at the latest on the executor's next turn. `tag` comes back with its result.
    ///
    /// # Safety
    ///
    /// The operation's buffer list and the memory that it names stay valid, and no reference to
    /// that memory is used, until `tag` is popped or the queue is dropped.
    #[inline]
    pub unsafe fn submit(&mut self, op: FileOp, tag: u32) {
        let mut reactor = self.local.0.reactor.borrow_mut();
        self.pace.started(self.local.now());
        // SAFETY: the caller's promise; the file and the sink live until `drop` has waited.
        if unsafe { reactor.submit_op(op, self.file.as_raw_fd(), self.sink, tag) } {
            self.in_ring += 1;
        } else {
            drop(reactor);
            // SAFETY: the caller's promise.
            unsafe { self.submit_blocking(op, tag) };
        }
    }

    /// Like [`submit`](Self::submit), as a blocking call on another thread. This is for an
    /// operation that gave `EAGAIN`, which the ring could give again at once.
    ///
    /// # Safety
    ///
    /// As for [`submit`](Self::submit).
    pub unsafe fn submit_blocking(&mut self, op: FileOp, tag: u32) {
        // SAFETY: the caller's promise; the file lives until `drop` has waited.
        unsafe { self.threads.submit(op, tag) };
        self.local.yield_when_idle();
    }

    /// Like [`submit`](Self::submit), for a change that takes the inode's lock: a buffered write,
    /// a hole or a range of zeros. One thread makes these in batches, from the next
    /// [`end_poll`](Self::end_poll) on. With `write_back`, it also starts the write-back of a write.
    ///
    /// # Safety
    ///
    /// As for [`submit`](Self::submit).
    #[inline]
    pub unsafe fn submit_serial(&mut self, op: FileOp, tag: u32, write_back: bool) {
        self.pace.started(self.local.now());
        // SAFETY: the caller's promise.
        self.threads.push(unsafe { Change::new(op, tag, write_back) });
    }

    /// Starts the next batch of serial changes, and tells the executor if spinning would not pay.
    /// Call this at the end of each poll.
    #[inline]
    pub fn end_poll(&mut self) {
        if self.pace.is_recent(self.local.now()) || self.threads.has_backlog() {
            self.end_active_poll();
        }
    }

    fn end_active_poll(&mut self) {
        let has_results = mem::take(&mut self.has_results);
        if self.threads.has_backlog() {
            // The thread may take this CPU as soon as it is woken, so the caller gets one turn to
            // pass on the results that it has.
            self.is_deferred = has_results && !self.is_deferred;
            if self.is_deferred {
                return self.threads.wake();
            }
            self.start_batch();
        }
        let now = self.local.now();
        // What the kernel has not seen yet may be in the cache, and end at once.
        let is_unsubmitted = self.in_ring > 0 && self.local.0.reactor.borrow_mut().queued() > 0;
        if is_unsubmitted
            || !self.pace.is_recent(now)
            || self.in_ring == 0 && !self.threads.is_busy()
        {
            return;
        }
        self.pace.waits(now);
        let gives_way = match self.threads.has_backlog() {
            true => !self.local.is_about_to_yield(),
            false => self.pace.is_slow(),
        };
        if gives_way {
            self.local.give_way();
        }
    }

    fn start_batch(&mut self) {
        let fd = self.file.as_raw_fd();
        // The ring's own workers are slower, but wait for no other file and no sync.
        let is_started = self.threads.serve_backlog(|change| {
            let mut reactor = self.local.0.reactor.borrow_mut();
            // SAFETY: the promise made to `submit_serial`.
            let is_taken = unsafe { reactor.submit_op(change.op, fd, self.sink, change.tag) };
            self.in_ring += usize::from(is_taken);
            is_taken
        });
        if is_started {
            self.local.yield_when_idle();
        }
    }

    /// Starts what was submitted now, unless the device has plenty to do until the next turn.
    ///
    /// A disk that gets whole batches also completes them whole, and idles between them. Small
    /// batches while few operations are in flight measured a fifth faster.
    #[inline]
    pub fn keep_device_busy(&mut self) {
        let mut reactor = self.local.0.reactor.borrow_mut();
        let in_flight = self.in_ring - reactor.sinks[self.sink].done.len();
        if reactor.queued() * BATCH_SHARE >= in_flight {
            reactor.exchange();
        }
    }

    /// Does `op` before returning, for one that is known to be quick. Its result is queued like
    /// any other, but wakes no one.
    ///
    /// # Safety
    ///
    /// The operation's buffer list and the memory that it names are valid and not borrowed.
    #[inline]
    pub unsafe fn run(&mut self, op: FileOp, tag: u32) {
        // SAFETY: the caller's promise.
        self.done.push((tag, unsafe { op.run(self.file.as_raw_fd()) }));
    }

    /// The tag of a finished operation, and the bytes that it moved.
    #[inline]
    pub fn pop(&mut self) -> Option<(u32, io::Result<usize>)> {
        if self.done.is_empty() {
            self.collect();
        }
        let (tag, result) = self.done.pop()?;
        Some((tag, usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))))
    }

    /// Blocks until every operation's result can be popped.
    pub fn drain(&mut self) {
        let mut reactor = self.local.0.reactor.borrow_mut();
        while reactor.sinks[self.sink].done.len() < self.in_ring {
            reactor.await_completion();
        }
        drop(reactor);
        self.threads.drain();
    }

    /// Refills `done`, which is empty, with the oldest result last.
    #[inline]
    fn collect(&mut self) {
        self.threads.reap(&mut self.done);
        if self.in_ring > 0 {
            let mut reactor = self.local.0.reactor.borrow_mut();
            let reaped = &mut reactor.sinks[self.sink].done;
            self.in_ring -= reaped.len();
            self.done.append(reaped);
        }
        if !self.done.is_empty() {
            self.pace.ended(self.local.now(), self.done.len());
            self.has_results = true;
            self.done.reverse();
        }
    }
}

impl Reactor {
    /// Queues `op` in the ring if that can take it, and says whether it has.
    ///
    /// # Safety
    ///
    /// The file, the sink and the operation's buffers stay valid until the result is in the sink.
    #[inline]
    unsafe fn submit_op(&mut self, op: FileOp, fd: RawFd, sink: usize, tag: u32) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            let entry = op.entry(fd).filter(|_| self.has_uring());
            entry.map(|entry| self.submit(entry, sink, tag)).is_some()
        }
    }
}

impl Drop for IoQueue {
    fn drop(&mut self) {
        self.drain();
        self.local.0.reactor.borrow_mut().sinks.remove(self.sink);
    }
}

impl fmt::Debug for IoQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IoQueue").field("file", &self.file).finish_non_exhaustive()
    }
}
