//! Asynchronous file I/O that allocates nothing per operation.

mod admission;
mod op;
mod pool;

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::task::Waker;
use std::{fmt, io};

pub use op::FileOp;
use pool::PoolClient;
pub use pool::run_on_io_thread;

use crate::Local;
use crate::reactor::Sink;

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
        // SAFETY: the caller's promise; the file and the sink live until `drop` has waited.
        unsafe {
            match op.entry(self.file.as_raw_fd()).filter(|_| reactor.has_uring()) {
                Some(entry) => {
                    reactor.submit(entry, self.sink, tag);
                    self.in_ring += 1;
                }
                None => self.threads.submit(op, tag),
            }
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
        self.done.reverse();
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
