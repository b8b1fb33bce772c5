//! The threads that run blocking file operations: all but the transfers that io_uring takes.
//!
//! Threads are a resource of the process, so there is one pool for all its executors, and
//! [`Admission`] bounds it. Threads start on demand and end when idle, but for the last. If no
//! thread can be started, operations wait for one that exists, and their queues try again on a timer.

use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::fs::{AtFlags, FileType, StatxFlags, makedev, statx};

use super::FileOp;
use super::admission::{Admission, FileId, FileKey};
use crate::{Alarm, Local, affinity};

const IDLE_EXIT: Duration = Duration::from_secs(2);
const SPAWN_RETRY: Duration = Duration::from_millis(20);
const STACK_BYTES: usize = 256 << 10;

static POOL: LazyLock<Pool> = LazyLock::new(Pool::new);

enum Work {
    Op { op: FileOp, fd: RawFd, tag: u32, results: Arc<Results> },
    Call(Box<dyn FnOnce() + Send>),
}

struct Job {
    file: FileKey,
    work: Work,
}

// SAFETY: whoever submits an operation keeps its buffers valid, on any thread, until it is done.
unsafe impl Send for Job {}

/// Where one queue's operations end.
struct Results {
    done: Mutex<Vec<(u32, i32)>>,
    has_grown: Condvar,
    waker: Waker,
}

struct State {
    jobs: Admission<Job>,
    threads: usize,
    /// The threads that are not in a job, those that are starting included.
    free: usize,
    /// When to try again, after a thread could not be started.
    retry_at: Option<Instant>,
}

struct Pool {
    state: Mutex<State>,
    has_jobs: Condvar,
    /// Whether an admitted job lacks a thread because none could be started.
    is_short: AtomicBool,
    /// The share of [`run_on_io_thread`].
    calls: FileKey,
}

impl Pool {
    fn new() -> Self {
        let mut jobs = Admission::new();
        let calls = jobs.open(FileId { device: 0, inode: u64::MAX }, 0);
        let state = Mutex::new(State { jobs, threads: 0, free: 0, retry_at: None });
        Self { state, has_jobs: Condvar::new(), is_short: false.into(), calls }
    }

    fn submit(&'static self, job: Job) {
        let mut state = self.state.lock();
        state.jobs.submit(job.file, job);
        self.dispatch(state);
    }

    /// Wakes a thread for the admitted jobs, and starts more if there are too few.
    fn dispatch(&'static self, mut state: MutexGuard<'_, State>) {
        while state.jobs.admitted.len() > state.free && self.spawn(&mut state) {}
        let is_short = state.jobs.admitted.len() > state.free;
        if self.is_short.load(Relaxed) != is_short {
            self.is_short.store(is_short, Relaxed);
            // A queue that sees the shortage sets its timer.
            state.jobs.admitted.iter().for_each(Job::wake);
        }
        let has_jobs = !state.jobs.admitted.is_empty();
        drop(state);
        if has_jobs {
            self.has_jobs.notify_one();
        }
    }

    fn spawn(&'static self, state: &mut MutexGuard<'_, State>) -> bool {
        if state.retry_at.is_some_and(|time| Instant::now() < time) {
            return false;
        }
        state.threads += 1;
        state.free += 1;
        let builder = thread::Builder::new().name("file-io".into()).stack_size(STACK_BYTES);
        let is_started = MutexGuard::unlocked(state, || builder.spawn(|| self.work()).is_ok());
        state.retry_at = (!is_started).then(|| Instant::now() + SPAWN_RETRY);
        state.threads -= usize::from(!is_started);
        state.free -= usize::from(!is_started);
        is_started
    }

    fn work(&'static self) {
        // Staying on the polling core's CPU would be slower, and no less right.
        let _ = affinity::unpin();
        let mut state = self.state.lock();
        loop {
            if let Some(job) = state.jobs.admitted.pop_front() {
                state.free -= 1;
                self.dispatch(state);
                self.run(job, true);
                state = self.state.lock();
            } else if state.threads == 1 {
                self.has_jobs.wait(&mut state);
            } else if self.has_jobs.wait_for(&mut state, IDLE_EXIT).timed_out()
                && state.jobs.admitted.is_empty()
                && state.threads > 1
            {
                state.threads -= 1;
                state.free -= 1;
                return;
            }
        }
    }

    /// Runs an admitted job. Its share is freed before its result is delivered, since the result
    /// lets the queue close the file.
    fn run(&self, job: Job, is_on_the_pool: bool) {
        let finish = || {
            let mut state = self.state.lock();
            let before = state.jobs.admitted.len();
            state.jobs.finish(job.file);
            state.free += usize::from(is_on_the_pool);
            if self.is_short.load(Relaxed) {
                state.jobs.admitted.range(before..).for_each(Job::wake);
            }
        };
        match job.work {
            Work::Op { op, fd, tag, results } => {
                // SAFETY: the submitter keeps the file and the buffers until it has the result.
                let result = unsafe { op.run_with_retries(fd) };
                finish();
                results.done.lock().push((tag, result));
                results.has_grown.notify_one();
                results.waker.wake_by_ref();
            }
            Work::Call(call) => {
                call();
                finish();
            }
        }
    }
}

impl Job {
    fn results(&self) -> Option<&Arc<Results>> {
        match &self.work {
            Work::Op { results, .. } => Some(results),
            Work::Call(_) => None,
        }
    }

    fn wake(&self) {
        self.results().inspect(|results| results.waker.wake_by_ref());
    }
}

pub(super) fn reserve_thread() {
    let mut state = POOL.state.lock();
    if state.threads == 0 {
        POOL.spawn(&mut state);
    }
}

/// Runs a short blocking `call` on a thread of the file I/O pool, for a caller that could start no
/// thread of its own.
pub fn run_on_io_thread(call: impl FnOnce() + Send + 'static) {
    POOL.submit(Job { file: POOL.calls, work: Work::Call(Box::new(call)) });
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
    fd: RawFd,
    results: Arc<Results>,
    /// The operations whose results have not been reaped.
    pending: usize,
    retry: Alarm,
}

impl PoolClient {
    pub(super) fn new(local: &Local, file: &File, depth: usize, waker: &Waker) -> Self {
        let (id, done) = (identify(file), Mutex::new(Vec::with_capacity(depth)));
        Self {
            file: POOL.state.lock().jobs.open(id, depth),
            fd: file.as_raw_fd(),
            results: Arc::new(Results { done, has_grown: Condvar::new(), waker: waker.clone() }),
            pending: 0,
            retry: Alarm::new(local, waker),
        }
    }

    /// # Safety
    ///
    /// The file and the operation's buffers stay valid until its tag is reaped or this is drained.
    pub(super) unsafe fn submit(&mut self, op: FileOp, tag: u32) {
        self.pending += 1;
        let work = Work::Op { op, fd: self.fd, tag, results: self.results.clone() };
        POOL.submit(Job { file: self.file, work });
        self.retry_if_short();
    }

    /// Appends the results that have come.
    #[inline]
    pub(super) fn reap(&mut self, into: &mut Vec<(u32, i32)>) {
        if self.pending > 0 {
            let mut done = self.results.done.lock();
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
    pub(super) fn drain(&self) {
        let mut done = self.results.done.lock();
        while done.len() < self.pending {
            if !MutexGuard::unlocked(&mut done, || self.run_one_here()) && done.len() < self.pending
            {
                self.results.has_grown.wait_for(&mut done, SPAWN_RETRY);
            }
        }
    }

    fn run_one_here(&self) -> bool {
        let mut state = POOL.state.lock();
        let is_own = |job: &Job| job.results().is_some_and(|it| Arc::ptr_eq(it, &self.results));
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
