//! One queue's use of the pool of threads.

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::fs::{AtFlags, FileType, StatxFlags, makedev, statx};
use rustix::thread::sched_getcpu;

use super::FileOp;
use super::admission::{FileId, FileKey};
use super::pool::{Job, POOL, SPAWN_RETRY, Work};
use super::serial::{Batch, Change};
use crate::{Alarm, Local};

/// What a queue shares with the threads that work for it.
pub(super) struct Shared {
    pub(super) fd: RawFd,
    done: Mutex<Vec<(u32, i32)>>,
    has_grown: Condvar,
    pub(super) waker: Waker,
    backlog: Mutex<Backlog>,
    /// Only the thread that serves the backlog locks this, and it does so first.
    batch: Mutex<Batch>,
}

/// The changes that no thread has taken yet.
struct Backlog {
    changes: VecDeque<Change>,
    /// Whether the pool has a job for them.
    is_served: bool,
    /// Where the queue's executor ran when it made that job.
    cpu: usize,
}

impl Shared {
    pub(super) fn deliver(&self, results: impl IntoIterator<Item = (u32, i32)>) {
        self.done.lock().extend(results);
        self.has_grown.notify_one();
        self.waker.wake_by_ref();
    }

    /// Makes one batch of changes. `finish` ends the job, is told whether to start another, and
    /// says whether it has.
    pub(super) fn serve_backlog(&self, finish: impl FnOnce(bool) -> bool) {
        let mut batch = self.batch.lock();
        batch.fill(&mut self.backlog.lock().changes);
        // SAFETY: the queue keeps the file open until it has every result.
        unsafe { batch.run(self.fd) };
        let mut backlog = self.backlog.lock();
        // On the executor's own CPU, going on would keep it from passing these results on. It
        // starts the next batch when it has done so.
        let goes_on = !backlog.changes.is_empty() && backlog.cpu != sched_getcpu();
        backlog.is_served = finish(goes_on);
        drop(backlog);
        self.deliver(batch.results.drain(..));
    }
}

/// Identifies a file without asking its server, which may hang.
fn identify(file: &File) -> FileId {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    match statx(file, "", flags, StatxFlags::TYPE | StatxFlags::INO) {
        Ok(stat) if FileType::from_raw_mode(stat.stx_mode.into()).is_block_device() => {
            FileId { device: makedev(stat.stx_rdev_major, stat.stx_rdev_minor), inode: 0 }
        }
        Ok(stat) => {
            FileId { device: makedev(stat.stx_dev_major, stat.stx_dev_minor), inode: stat.stx_ino }
        }
        Err(_) => FileId { device: 0, inode: file.as_raw_fd().unsigned_abs().into() },
    }
}

/// One queue's use of the pool. Dropping it waits for its operations.
pub(super) struct PoolClient {
    file: FileKey,
    shared: Arc<Shared>,
    /// The operations whose results have not been reaped.
    pending: usize,
    /// Whether the backlog may have changes.
    has_backlog: bool,
    retry: Alarm,
}

impl PoolClient {
    pub(super) fn new(local: &Local, file: &File, depth: usize, waker: &Waker) -> Self {
        let (id, done) = (identify(file), Mutex::new(Vec::with_capacity(depth)));
        let backlog = Backlog { changes: VecDeque::with_capacity(depth), is_served: false, cpu: 0 };
        let shared = Shared {
            fd: file.as_raw_fd(),
            done,
            has_grown: Condvar::new(),
            waker: waker.clone(),
            backlog: Mutex::new(backlog),
            batch: Mutex::new(Batch::new()),
        };
        Self {
            file: POOL.state.lock().jobs.open(id, depth),
            shared: Arc::new(shared),
            pending: 0,
            has_backlog: false,
            retry: Alarm::new(local, waker),
        }
    }

    /// # Safety
    ///
    /// The file and the operation's buffers stay valid until its tag is reaped or this is drained.
    pub(super) unsafe fn submit(&mut self, op: FileOp, tag: u32) {
        self.pending += 1;
        let work = Work::Op { op, tag, queue: self.shared.clone() };
        POOL.submit(Job { file: self.file, work });
        self.retry_if_short();
    }

    /// Adds a change to the backlog, which waits for [`serve_backlog`](Self::serve_backlog).
    #[inline]
    pub(super) fn push(&mut self, change: Change) {
        self.pending += 1;
        self.has_backlog = true;
        self.shared.backlog.lock().changes.push_back(change);
    }

    pub(super) fn wake(&self) {
        self.shared.waker.wake_by_ref();
    }

    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        self.pending > 0
    }

    /// Whether changes are waiting, or being made.
    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        self.has_backlog
    }

    /// Sees to it that a thread serves the backlog. If the file has used up its share of the
    /// pool, `divert` is first offered each change, and says whether it has taken it. Returns
    /// whether the pool got a new job.
    pub(super) fn serve_backlog(&mut self, mut divert: impl FnMut(&Change) -> bool) -> bool {
        let mut backlog = self.shared.backlog.lock();
        self.has_backlog = backlog.is_served || !backlog.changes.is_empty();
        if backlog.is_served || !self.has_backlog {
            return false;
        }
        let mut state = POOL.state.lock();
        if !state.jobs.admits(self.file) {
            let before = backlog.changes.len();
            MutexGuard::unlocked(&mut state, || backlog.changes.retain(|change| !divert(change)));
            self.pending -= before - backlog.changes.len();
            if backlog.changes.is_empty() {
                return false;
            }
        }
        (backlog.is_served, backlog.cpu) = (true, sched_getcpu());
        drop(backlog);
        state
            .jobs
            .submit(self.file, Job { file: self.file, work: Work::Batch(self.shared.clone()) });
        POOL.dispatch(state);
        self.retry_if_short();
        true
    }

    /// Appends the results that have come.
    #[inline]
    pub(super) fn reap(&mut self, into: &mut Vec<(u32, i32)>) {
        if self.pending > 0 {
            let mut done = self.shared.done.lock();
            self.pending -= done.len();
            into.append(&mut done);
            drop(done);
            self.retry_if_short();
        }
    }

    fn retry_if_short(&mut self) {
        if POOL.is_short.load(Relaxed) && self.pending > 0 {
            POOL.dispatch(POOL.state.lock());
            self.retry.set(Instant::now() + SPAWN_RETRY);
        }
    }

    /// Waits until every operation has ended. The caller blocks in any case, so if the pool is
    /// short of threads, the caller runs its own operations.
    pub(super) fn drain(&mut self) {
        loop {
            let before = self.shared.done.lock().len();
            if before == self.pending {
                return;
            }
            self.serve_backlog(|_| false);
            if !self.run_one_here()
                && let mut done = self.shared.done.lock()
                && done.len() == before
            {
                self.shared.has_grown.wait_for(&mut done, SPAWN_RETRY);
            }
        }
    }

    fn run_one_here(&self) -> bool {
        let mut state = POOL.state.lock();
        let is_own = |job: &Job| job.queue().is_some_and(|it| Arc::ptr_eq(it, &self.shared));
        let own = state.jobs.admitted.iter().position(is_own);
        let own = own.filter(|_| POOL.is_short.load(Relaxed));
        let job = own.and_then(|index| state.jobs.admitted.remove(index));
        POOL.dispatch(state);
        let Some(job) = job else { return false };
        POOL.run(job, false);
        POOL.dispatch(POOL.state.lock());
        true
    }
}

impl Drop for PoolClient {
    fn drop(&mut self) {
        self.drain();
        POOL.state.lock().jobs.close(self.file);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::{Executor, IoQueue, PollMode};

    #[test]
    fn a_write_takes_the_ring_while_hung_calls_hold_all_of_the_files_threads() {
        let mut executor = Executor::new(PollMode::Adaptive).unwrap();
        if executor.local().handle().io_uring_error().is_some() {
            return;
        }
        let file = Arc::new(tempfile::tempfile().unwrap());
        let gate = Arc::new(Mutex::new(()));
        let mut queue = IoQueue::new(executor.local(), file.clone(), 1, Waker::noop());
        // This user of the file is never closed, since its jobs may outlast the test.
        let (key, closed) = (POOL.state.lock().jobs.open(identify(&file), 0), gate.lock());
        while POOL.state.lock().jobs.admits(key) {
            let gate = gate.clone();
            POOL.submit(Job { file: key, work: Work::Call(Box::new(move || drop(gate.lock()))) });
        }

        let bytes = vec![7_u8; 4].leak();
        let buffers = vec![libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: 4 }].leak();
        // SAFETY: the buffer lives for ever.
        unsafe { queue.submit_serial(FileOp::Write { offset: 0, buffers }, 5, false) };
        let (tag, result) = loop {
            queue.end_poll();
            executor.turn();
            if let Some(ended) = queue.pop() {
                break ended;
            }
        };
        drop(closed);
        let mut read = [0; 4];
        file.read_exact_at(&mut read, 0).unwrap();
        assert_eq!((tag, result.unwrap(), read), (5, 4, [7; 4]));
    }
}
