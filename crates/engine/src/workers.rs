//! The threads on which resources start and stop.
//!
//! A task may hang with its storage. A few threads serve the queue, and more are added only while
//! others are stalled, up to a limit. A thread ends when the queue is empty.

use std::collections::{BTreeMap, VecDeque};
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub(crate) const MAX_THREADS: usize = 256;
const USUAL_THREADS: usize = 8;

/// A task that has run this long no longer counts toward [`USUAL_THREADS`].
const STALL: Duration = Duration::from_millis(100);

/// How often whoever waits for a task calls [`Workers::top_up`].
pub(crate) const TICK: Duration = Duration::from_millis(25);

/// A closure that the first thread to take it runs.
#[derive(Clone)]
pub(crate) struct Task(Arc<Mutex<Option<Work>>>);

type Work = Box<dyn FnOnce() + Send>;

impl Task {
    pub(crate) fn new(work: impl FnOnce() + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(Some(Box::new(work)))))
    }

    /// Returns false if another thread has taken the task.
    pub(crate) fn run(&self) -> bool {
        let work = self.0.lock().take();
        work.map(|work| work()).is_some()
    }

    /// Drops the task, unless a thread has taken it. Returns whether it did.
    pub(crate) fn cancel(&self) -> bool {
        self.0.lock().take().is_some()
    }

    fn is_taken(&self) -> bool {
        self.0.lock().is_none()
    }
}

#[derive(Default)]
struct State {
    queue: VecDeque<Task>,
    /// Each thread, with the time at which it took its task.
    threads: BTreeMap<u64, Instant>,
    /// The threads that have yet to look at the queue.
    unstarted: usize,
    next_thread: u64,
}

/// Clones share the threads.
#[derive(Clone, Default)]
pub(crate) struct Workers(Arc<Mutex<State>>);

impl Workers {
    pub(crate) fn submit(&self, task: Task) {
        self.0.lock().queue.push_back(task);
        self.top_up();
    }

    /// Submits a task that goes before those that wait.
    pub(crate) fn submit_first(&self, task: Task) {
        self.0.lock().queue.push_front(task);
        self.top_up();
    }

    pub(crate) fn has_backlog(&self) -> bool {
        !self.0.lock().queue.is_empty()
    }

    /// Adds threads for the tasks that wait. Returns false if those have none, and none can be had.
    pub(crate) fn top_up(&self) -> bool {
        let mut state = self.0.lock();
        let stalled = state.threads.values().filter(|since| since.elapsed() > STALL).count();
        let most = MAX_THREADS.min(stalled + USUAL_THREADS.max(stalled));
        while state.unstarted < state.queue.len() && state.threads.len() < most {
            let (this, number) = (self.clone(), state.next_thread);
            if thread::Builder::new()
                .name("worker".into())
                .spawn(move || this.work(number))
                .is_err()
            {
                break;
            }
            state.threads.insert(number, Instant::now());
            state.unstarted += 1;
            state.next_thread += 1;
        }
        if state.threads.len() == stalled {
            state.queue.retain(|task| !task.is_taken());
        }
        state.threads.len() > stalled || state.queue.is_empty()
    }

    fn work(&self, number: u64) {
        let mut state = self.0.lock();
        state.unstarted -= 1;
        while let Some(task) = state.queue.pop_front() {
            state.threads.insert(number, Instant::now());
            drop(state);
            task.run();
            state = self.0.lock();
        }
        state.threads.remove(&number);
    }
}

/// Numbered steps that run side by side, each after some others.
///
/// The caller runs a step itself if no other could go on meanwhile, or if no thread can be had.
pub(crate) struct Steps<'a, T> {
    workers: &'a Workers,
    /// For each step, how many others it still waits for, and which wait for it.
    graph: Vec<(usize, Vec<usize>)>,
    ready: VecDeque<usize>,
    submitted: VecDeque<Task>,
    in_flight: usize,
    sender: mpsc::Sender<(usize, thread::Result<T>)>,
    results: mpsc::Receiver<(usize, thread::Result<T>)>,
}

/// What the owner of [`Steps`] is to do next.
pub(crate) enum Next<T> {
    /// Call [`Steps::run`] or [`Steps::skip`] for this step.
    Ready(usize),
    Done(usize, T),
}

impl<'a, T: Send + 'static> Steps<'a, T> {
    /// Each pair in `order` says that its first step ends before its second begins.
    pub(crate) fn new(
        workers: &'a Workers,
        count: usize,
        order: impl IntoIterator<Item = (usize, usize)>,
    ) -> Self {
        let mut graph = vec![(0, Vec::new()); count];
        for (first, second) in order {
            graph[first].1.push(second);
            graph[second].0 += 1;
        }
        let ready = (0..count).filter(|&step| graph[step].0 == 0).collect();
        let (sender, results) = mpsc::channel();
        Self { workers, graph, ready, submitted: VecDeque::new(), in_flight: 0, sender, results }
    }

    pub(crate) fn run(&mut self, step: usize, work: impl FnOnce() -> T + Send + 'static) {
        let sender = self.sender.clone();
        let task = Task::new(move || {
            // The receiver is gone only after a panic.
            let _ = sender.send((step, panic::catch_unwind(AssertUnwindSafe(work))));
        });
        self.in_flight += 1;
        if self.in_flight == 1 && self.ready.is_empty() {
            task.run();
        } else {
            self.submitted.push_back(task.clone());
            self.workers.submit(task);
        }
    }

    pub(crate) fn skip(&mut self, step: usize) {
        for later in std::mem::take(&mut self.graph[step].1) {
            self.graph[later].0 -= 1;
            self.ready.extend((self.graph[later].0 == 0).then_some(later));
        }
    }

    /// Waits if need be. There is nothing more once every step is done or skipped.
    pub(crate) fn next(&mut self) -> Option<Next<T>> {
        if let Some(step) = self.ready.pop_front() {
            return Some(Next::Ready(step));
        }
        while self.in_flight > 0 {
            let mut done = self.results.try_recv().ok();
            if done.is_none() && (self.workers.top_up() || !self.run_one_here()) {
                done = self.results.recv_timeout(TICK).ok();
            }
            if let Some((step, result)) = done {
                self.in_flight -= 1;
                self.skip(step);
                return Some(Next::Done(
                    step,
                    result.unwrap_or_else(|it| panic::resume_unwind(it)),
                ));
            }
        }
        None
    }

    fn run_one_here(&mut self) -> bool {
        std::iter::from_fn(|| self.submitted.pop_front()).any(|task| task.run())
    }
}
