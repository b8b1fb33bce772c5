//! The threads that run blocking file operations: all but the transfers that io_uring takes.
//!
//! Threads are a resource of the process, so there is one pool for all its executors, and
//! [`Admission`] bounds it. Threads start on demand and end when idle, but for the last. If no
//! thread can be started, operations wait for one that exists, and their queues try again on a timer.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::FileOp;
use super::admission::{Admission, FileId, FileKey};
use super::client::Shared;
use crate::affinity;

const IDLE_EXIT: Duration = Duration::from_secs(2);
pub(super) const SPAWN_RETRY: Duration = Duration::from_millis(20);
const STACK_BYTES: usize = 256 << 10;

pub(super) static POOL: LazyLock<Pool> = LazyLock::new(Pool::new);

pub(super) enum Work {
    Op {
        op: FileOp,
        tag: u32,
        queue: Arc<Shared>,
    },
    /// The next batch of a queue's backlog.
    Batch(Arc<Shared>),
    Call(Box<dyn FnOnce() + Send>),
}

pub(super) struct Job {
    pub(super) file: FileKey,
    pub(super) work: Work,
}

// SAFETY: whoever submits an operation keeps its buffers valid, on any thread, until it is done.
unsafe impl Send for Job {}

pub(super) struct State {
    pub(super) jobs: Admission<Job>,
    threads: usize,
    /// The threads that are not in a job, those that are starting included.
    free: usize,
    /// When to try again, after a thread could not be started.
    retry_at: Option<Instant>,
}

pub(super) struct Pool {
    pub(super) state: Mutex<State>,
    has_jobs: Condvar,
    /// Whether an admitted job lacks a thread because none could be started.
    pub(super) is_short: AtomicBool,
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

    pub(super) fn submit(&'static self, job: Job) {
        let mut state = self.state.lock();
        state.jobs.submit(job.file, job);
        self.dispatch(state);
    }

    /// Wakes a thread for the admitted jobs, and starts more if there are too few.
    pub(super) fn dispatch(&'static self, mut state: MutexGuard<'_, State>) {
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
    pub(super) fn run(&self, job: Job, is_on_the_pool: bool) {
        let finish = |next: Option<Work>| {
            let mut state = self.state.lock();
            let before = state.jobs.admitted.len();
            state.jobs.finish(job.file);
            let next = next.filter(|_| state.jobs.admits(job.file));
            let goes_on = next.is_some();
            if let Some(work) = next {
                state.jobs.submit(job.file, Job { file: job.file, work });
            }
            state.free += usize::from(is_on_the_pool);
            if self.is_short.load(Relaxed) {
                state.jobs.admitted.range(before..).for_each(Job::wake);
            }
            goes_on
        };
        match job.work {
            Work::Op { op, tag, queue } => {
                // SAFETY: the submitter keeps the file and the buffers until it has the result.
                let result = unsafe { op.run_with_retries(queue.fd) };
                finish(None);
                queue.deliver([(tag, result)]);
            }
            Work::Batch(queue) => {
                queue.serve_backlog(|goes_on| finish(goes_on.then(|| Work::Batch(queue.clone()))));
            }
            Work::Call(call) => {
                call();
                finish(None);
            }
        }
    }
}

impl Job {
    pub(super) fn queue(&self) -> Option<&Arc<Shared>> {
        match &self.work {
            Work::Op { queue, .. } | Work::Batch(queue) => Some(queue),
            Work::Call(_) => None,
        }
    }

    fn wake(&self) {
        self.queue().inspect(|queue| queue.waker.wake_by_ref());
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
