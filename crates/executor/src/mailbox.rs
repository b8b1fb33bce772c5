//! The part of an executor that other threads reach: wake-ups, jobs and counters.
//!
//! The executor announces sleep under the same lock that senders post under, so either it sees
//! the post or the sender sees the announcement and signals the eventfd. `tests/models` checks
//! that.

use std::cell::Cell;
use std::sync::Arc;
#[cfg(not(loom))]
use std::sync::atomic::AtomicBool;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Wake;
use std::time::Duration;
use std::{fmt, io, mem, ptr};

#[cfg(not(loom))]
use parking_lot::Mutex;

#[cfg(not(loom))]
use crate::eventfd::EventFd;
#[cfg(loom)]
use crate::mailbox::{AtomicBool, EventFd, Mutex};
use crate::{Local, PollMode};

pub(crate) type Job = Box<dyn FnOnce(&Local) + Send>;

/// What was posted since the last turn.
#[derive(Default)]
pub(crate) struct Mail {
    pub(crate) woken: Vec<usize>,
    pub(crate) jobs: Vec<Job>,
}

#[derive(Default)]
struct Inbox {
    mail: Mail,
    sleeping: bool,
    closed: bool,
}

pub(crate) struct Mailbox {
    inbox: Mutex<Inbox>,
    /// Lets a turn skip the lock.
    has_mail: AtomicBool,
    eventfd: EventFd,
    io_uring_error: Option<io::Error>,
    busy_nanos: AtomicU64,
    sleeps: AtomicU64,
}

impl Mailbox {
    pub(crate) fn new(eventfd: EventFd, io_uring_error: Option<io::Error>) -> Self {
        Self {
            inbox: Mutex::default(),
            has_mail: AtomicBool::new(false),
            eventfd,
            io_uring_error,
            busy_nanos: AtomicU64::new(0),
            sleeps: AtomicU64::new(0),
        }
    }

    #[inline]
    pub(crate) fn has_mail(&self) -> bool {
        self.has_mail.load(Ordering::Relaxed)
    }

    /// Swaps the mail for `empty`, so that both sets of vectors keep their capacity.
    pub(crate) fn collect(&self, empty: &mut Mail) {
        let mut inbox = self.inbox.lock();
        self.has_mail.store(false, Ordering::Relaxed);
        mem::swap(&mut inbox.mail, empty);
    }

    /// Calls `block` unless there is mail. Mail that comes meanwhile signals the eventfd.
    pub(crate) fn sleep(&self, block: impl FnOnce()) {
        let mut inbox = self.inbox.lock();
        if self.has_mail() {
            return;
        }
        inbox.sleeping = true;
        drop(inbox);
        self.sleeps.fetch_add(1, Ordering::Relaxed);
        block();
        self.inbox.lock().sleeping = false;
    }

    /// Drops the jobs that were posted and all that will be.
    pub(crate) fn close(&self) {
        self.inbox.lock().closed = true;
        self.collect(&mut Mail::default());
    }

    /// Only the executor's thread calls this, so it needs no locked instruction.
    #[inline]
    pub(crate) fn add_busy(&self, time: Duration) {
        let nanos = u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
        let total = self.busy_nanos.load(Ordering::Relaxed).wrapping_add(nanos);
        self.busy_nanos.store(total, Ordering::Relaxed);
    }

    fn post(&self, add: impl FnOnce(&mut Mail)) {
        let mut inbox = self.inbox.lock();
        if inbox.closed {
            // Unlocked before `add` is dropped, as dropping a job may wake something.
            drop(inbox);
            return;
        }
        add(&mut inbox.mail);
        self.has_mail.store(true, Ordering::Relaxed);
        let is_sleeping = mem::take(&mut inbox.sleeping);
        drop(inbox);
        if is_sleeping {
            self.eventfd.signal();
        }
    }
}

thread_local! {
    /// The signal of the work that is running on this thread, until that wakes itself.
    static RUNNING: Cell<*const Signal> = const { Cell::new(ptr::null()) };
}

/// The waker of one poller or task.
pub(crate) struct Signal {
    slot: usize,
    /// Set while the slot is in the mail, so that it is there once.
    posted: AtomicBool,
    mailbox: Arc<Mailbox>,
}

impl Signal {
    pub(crate) fn new(slot: usize, mailbox: Arc<Mailbox>) -> Self {
        Self { slot, posted: AtomicBool::new(false), mailbox }
    }

    /// Called before the work runs, which then sees all that its wakers did before waking.
    pub(crate) fn acknowledge(&self) {
        self.posted.swap(false, Ordering::AcqRel);
    }

    /// Runs this signal's work, and also returns whether it woke itself. Such a wake-up skips the
    /// mailbox, whose locked instructions would wait for all of the work's stores to drain.
    #[inline]
    pub(crate) fn run<T>(&self, work: impl FnOnce() -> T) -> (T, bool) {
        let outer = RUNNING.replace(self);
        let output = work();
        (output, RUNNING.replace(outer).is_null())
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if RUNNING.get() == Arc::as_ptr(self) {
            RUNNING.set(ptr::null());
        } else if !self.posted.swap(true, Ordering::AcqRel) {
            self.mailbox.post(|mail| mail.woken.push(self.slot));
        }
    }
}

/// Reaches an executor from any thread.
#[derive(Clone)]
pub struct Handle(pub(crate) Arc<Mailbox>);

impl Handle {
    /// Runs `job` on the executor's thread, after the jobs sent before it.
    /// If the executor is gone, or goes first, the job is dropped.
    pub fn send(&self, job: impl FnOnce(&Local) + Send + 'static) {
        let job: Job = Box::new(job);
        self.0.post(|mail| mail.jobs.push(job));
    }

    /// Changes what the executor does with idle pollers.
    pub fn set_mode(&self, mode: PollMode) {
        self.send(move |local| local.set_mode(mode));
    }

    /// Why the executor runs without io_uring, if it does.
    pub fn io_uring_error(&self) -> Option<&io::Error> {
        self.0.io_uring_error.as_ref()
    }

    /// The time spent in turns that did work: neither spinning nor asleep.
    pub fn busy_time(&self) -> Duration {
        Duration::from_nanos(self.0.busy_nanos.load(Ordering::Relaxed))
    }

    /// How often the executor has gone to sleep.
    pub fn sleeps(&self) -> u64 {
        self.0.sleeps.load(Ordering::Relaxed)
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").finish_non_exhaustive()
    }
}
