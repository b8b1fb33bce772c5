//! A bounded pool of threads for ports' periodic work, which may wait for a disk or a driver.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use parking_lot::{Condvar, Mutex, MutexGuard};

type Work = Box<dyn FnMut() -> Option<Duration> + Send>;

/// Runs periodic tasks on at most one thread for each task, up to a bound. Clones share the threads.
#[derive(Clone)]
pub struct Maintenance(Arc<Pool>);

struct Pool {
    name: &'static str,
    max_threads: usize,
    state: Mutex<Schedule>,
    /// Wakes the one idle thread that waits for the next task to be due.
    timer: Condvar,
    /// Wakes the other idle threads.
    idle: Condvar,
    /// Signalled after each run of a task.
    finished: Condvar,
}

#[derive(Default)]
struct Schedule {
    tasks: BTreeMap<u64, Entry>,
    /// The tasks that are not running, by when they are due.
    queue: BTreeSet<(Instant, u64)>,
    next_id: u64,
    threads: usize,
    has_timer: bool,
}

enum Entry {
    Waiting { work: Work, due: Instant },
    Running { is_woken: bool, is_cancelled: bool },
}

/// A task of a [`Maintenance`] pool. Dropping it ends the task, and waits for a run in progress.
pub struct Task(Arc<Handle>);

struct Handle {
    pool: Arc<Pool>,
    id: u64,
}

impl Maintenance {
    /// A pool whose threads have this `name`. It starts none until it has a task.
    pub fn new(name: &'static str, max_threads: usize) -> Self {
        let (state, timer, idle, finished) = Default::default();
        Self(Arc::new(Pool { name, max_threads: max_threads.max(1), state, timer, idle, finished }))
    }

    /// Calls `work` at once, and again after each pause that it returns, until it returns `None`.
    /// Fails only if the pool has no thread and none can be started.
    pub fn add(&self, work: impl FnMut() -> Option<Duration> + Send + 'static) -> io::Result<Task> {
        let mut state = self.0.state.lock();
        if state.threads < self.0.max_threads.min(state.tasks.len() + 1) {
            let pool = self.0.clone();
            match thread::Builder::new().name(self.0.name.into()).spawn(move || pool.serve()) {
                Ok(_) => state.threads += 1,
                Err(error) if state.threads == 0 => return Err(error),
                Err(_) => {}
            }
        }
        let id = state.next_id;
        state.next_id += 1;
        self.0.enqueue(&mut state, id, Box::new(work), Instant::now());
        Ok(Task(Arc::new(Handle { pool: self.0.clone(), id })))
    }
}

impl Pool {
    fn enqueue(&self, state: &mut Schedule, id: u64, work: Work, due: Instant) {
        state.tasks.insert(id, Entry::Waiting { work, due });
        state.queue.insert((due, id));
        if state.queue.first() == Some(&(due, id)) {
            self.timer.notify_one();
        }
    }

    fn serve(&self) {
        let mut state = self.state.lock();
        while state.threads <= state.tasks.len() {
            match state.queue.first().copied() {
                Some((due, id)) if due <= Instant::now() => self.run(&mut state, id),
                _ if state.has_timer => self.idle.wait(&mut state),
                next => {
                    state.has_timer = true;
                    match next {
                        Some((due, _)) => _ = self.timer.wait_until(&mut state, due),
                        None => self.timer.wait(&mut state),
                    }
                    state.has_timer = false;
                }
            }
        }
        state.threads -= 1;
        self.idle.notify_one();
    }

    /// Runs the first task in the queue, which is `id`.
    fn run(&self, state: &mut MutexGuard<'_, Schedule>, id: u64) {
        state.queue.pop_first();
        let running = Entry::Running { is_woken: false, is_cancelled: false };
        let Some(Entry::Waiting { mut work, .. }) = state.tasks.insert(id, running) else { return };
        // The task may hang, so another thread takes over the timer.
        self.idle.notify_one();
        let pause = MutexGuard::unlocked(state, &mut work);
        match (pause, state.tasks.get(&id)) {
            (Some(pause), Some(&Entry::Running { is_woken, is_cancelled: false })) => {
                let pause = if is_woken { Duration::ZERO } else { pause };
                self.enqueue(state, id, work, Instant::now() + pause);
            }
            _ => {
                MutexGuard::unlocked(state, || drop(work));
                state.tasks.remove(&id);
            }
        }
        self.finished.notify_all();
    }
}

impl Task {
    /// A waker that makes the task due at once. It never waits for a run of any task.
    pub fn waker(&self) -> Waker {
        self.0.clone().into()
    }
}

impl Wake for Handle {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let Schedule { tasks, queue, .. } = &mut *self.pool.state.lock();
        match tasks.get_mut(&self.id) {
            Some(Entry::Waiting { due, .. }) => {
                queue.remove(&(*due, self.id));
                *due = Instant::now().min(*due);
                queue.insert((*due, self.id));
                self.pool.timer.notify_one();
            }
            Some(Entry::Running { is_woken, .. }) => *is_woken = true,
            None => {}
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        let Handle { pool, id } = &*self.0;
        let mut state = pool.state.lock();
        while let Some(Entry::Running { is_cancelled, .. }) = state.tasks.get_mut(id) {
            *is_cancelled = true;
            pool.finished.wait(&mut state);
        }
        let entry = state.tasks.remove(id);
        if let Some(Entry::Waiting { due, .. }) = entry {
            state.queue.remove(&(due, *id));
        }
        // The pool may now have a thread too many.
        pool.timer.notify_one();
        drop(state);
    }
}

impl fmt::Debug for Maintenance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Maintenance").field(&self.0.name).finish()
    }
}

impl fmt::Debug for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Task").field(&self.0.id).finish()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::mpsc;

    use super::*;

    const NEVER: Option<Duration> = Some(Duration::from_secs(3600));

    #[test]
    fn many_tasks_share_a_few_threads_which_end_with_the_last_task() {
        let (pool, (ran, runs)) = (Maintenance::new("test", 3), mpsc::channel());
        let add = |_| {
            let ran = ran.clone();
            pool.add(move || ran.send(thread::current().id()).ok().and(NEVER)).unwrap()
        };
        let tasks: Vec<_> = (0..100).map(add).collect();
        assert!(runs.iter().take(100).collect::<HashSet<_>>().len() <= 3);
        assert_eq!(pool.0.state.lock().threads, 3);
        drop((tasks, ran));
        assert_eq!(runs.iter().count(), 0);
        while pool.0.state.lock().threads > 0 {
            thread::yield_now();
        }
    }

    #[test]
    fn a_task_that_hangs_delays_no_other_and_runs_again_if_it_was_woken_meanwhile() {
        let pool = Maintenance::new("test", 2);
        let ((entered, entries), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
        let hang = move || entered.send(()).ok().and_then(|()| released.recv().ok()).and(NEVER);
        let hung = pool.add(hang).unwrap();
        entries.recv().unwrap();
        hung.waker().wake();

        let (ran, runs) = mpsc::channel();
        let other = pool.add(move || ran.send(()).ok().and(NEVER)).unwrap();
        for _ in 0..100 {
            runs.recv().unwrap();
            other.waker().wake();
        }
        release.send(()).unwrap();
        entries.recv().unwrap();
        drop(release);
    }
}
