//! Blocking file operations on helper threads, for all but the transfers that io_uring takes.
//!
//! Each queue has threads of its own, so a file that hangs holds up no other.

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::thread;
use std::time::Duration;

use super::FileOp;
use crate::affinity;

const MAX_THREADS: usize = 16;
const IDLE_EXIT: Duration = Duration::from_secs(2);

struct Job(FileOp, u32);

// SAFETY: whoever submits an operation keeps its buffers valid, on any thread, until it is done.
unsafe impl Send for Job {}

struct State {
    /// Taken when the pool is dropped, so that idle threads do not keep the file and its locks.
    file: Option<Arc<File>>,
    jobs: VecDeque<Job>,
    done: Vec<(u32, i32)>,
    threads: usize,
    /// Jobs that a thread has taken and not finished.
    running: usize,
}

struct Shared {
    state: Mutex<State>,
    has_jobs: Condvar,
    has_finished: Condvar,
    waker: Waker,
}

pub(super) struct Threads(Arc<Shared>);

impl Threads {
    pub(super) fn new(file: Arc<File>, depth: usize, waker: Waker) -> Self {
        let (jobs, done) = (VecDeque::with_capacity(depth), Vec::with_capacity(depth));
        let state = Mutex::new(State { file: Some(file), jobs, done, threads: 0, running: 0 });
        Self(Arc::new(Shared {
            state,
            has_jobs: Condvar::new(),
            has_finished: Condvar::new(),
            waker,
        }))
    }

    /// # Safety
    ///
    /// The operation's buffers stay valid until its tag is reaped or this pool is dropped.
    pub(super) unsafe fn submit(&self, op: FileOp, tag: u32) {
        let mut state = self.0.lock();
        state.jobs.push_back(Job(op, tag));
        let wanted = (state.jobs.len() + state.running).min(MAX_THREADS);
        if state.threads < wanted {
            let shared = self.0.clone();
            let spawned =
                thread::Builder::new().name("file-io".into()).spawn(move || shared.work());
            state.threads += usize::from(spawned.is_ok());
        }
        if state.threads == 0 {
            // With no thread to be had, blocking this one is better than failing the I/O.
            drop(self.0.run_jobs(state));
        } else {
            drop(state);
            self.0.has_jobs.notify_one();
        }
    }

    /// Waits until every operation has ended.
    pub(super) fn drain(&self) {
        let busy = |state: &mut State| state.running + state.jobs.len() > 0;
        drop(self.0.has_finished.wait_while(self.0.lock(), busy));
    }

    pub(super) fn reap(&self, into: &mut Vec<(u32, i32)>) {
        into.append(&mut self.0.lock().done);
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.drain();
        self.0.lock().file = None;
        self.0.has_jobs.notify_all();
    }
}

impl Shared {
    fn work(&self) {
        // Staying on the polling core's CPU would be slower, and no less right.
        let _ = affinity::unpin();
        let mut state = self.lock();
        loop {
            let idle = |state: &mut State| state.jobs.is_empty() && state.file.is_some();
            let woken = self.has_jobs.wait_timeout_while(self.run_jobs(state), IDLE_EXIT, idle);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
            if state.jobs.is_empty() {
                state.threads -= 1;
                return;
            }
        }
    }

    fn run_jobs<'a>(&'a self, mut state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        while let Some(fd) = state.file.as_deref().map(File::as_raw_fd)
            && let Some(Job(op, tag)) = state.jobs.pop_front()
        {
            state.running += 1;
            drop(state);
            // SAFETY: the pool keeps the file while a job runs, and the submitter its buffers.
            let result = unsafe { op.run_patiently(fd) };
            state = self.lock();
            state.running -= 1;
            state.done.push((tag, result));
            self.waker.wake_by_ref();
        }
        self.has_finished.notify_all();
        state
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
