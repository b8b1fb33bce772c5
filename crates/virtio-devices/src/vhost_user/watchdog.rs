//! A thread that frees the cores from a write to a full eventfd. Devices on the same
//! [`Cores`](crate::Cores) share one.
//!
//! It scans only for a while after a signal, so it costs an idle daemon nothing.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

use parking_lot::Mutex;

use super::eventfd::Notifier;

/// The longest that a device can hold a core, which it can do once.
const PERIOD: Duration = Duration::from_millis(50);

/// The scans that follow one signal, so that few signals pay for waking the thread.
const SCANS: u32 = 20;

/// The front end can fill the counter again as soon as it is emptied, so that is repeated.
const UNBLOCK_ATTEMPTS: u32 = 100;
const UNBLOCK_PAUSE: Duration = Duration::from_micros(100);

/// The watchdog's thread, which ends when this is dropped.
#[derive(Debug)]
pub(crate) struct Watchdog {
    shared: Arc<Shared>,
    thread: Thread,
}

#[derive(Debug, Default)]
struct Shared {
    watched: Mutex<Vec<Weak<Notifier>>>,
    is_armed: AtomicBool,
    is_stopped: AtomicBool,
}

impl Watchdog {
    pub(super) fn start() -> io::Result<Self> {
        let shared = Arc::<Shared>::default();
        let own = shared.clone();
        let spawned = thread::Builder::new().name("watchdog".into()).spawn(move || own.run());
        let explain = |cause: io::Error| {
            io::Error::new(cause.kind(), format!("cannot start the watchdog thread: {cause}"))
        };
        Ok(Self { shared, thread: spawned.map_err(explain)?.thread().clone() })
    }

    pub(super) fn watch(&self, notifier: &Arc<Notifier>) {
        let mut watched = self.shared.watched.lock();
        if watched.len() == watched.capacity() {
            watched.retain(|other| other.strong_count() > 0);
        }
        watched.push(Arc::downgrade(notifier));
    }

    /// Has the thread scan for a while. Called before each write.
    #[inline]
    pub(super) fn arm(&self) {
        if !self.shared.is_armed.load(SeqCst) && !self.shared.is_armed.swap(true, SeqCst) {
            self.thread.unpark();
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.shared.is_stopped.store(true, SeqCst);
        self.thread.unpark();
    }
}

impl Shared {
    fn run(&self) {
        while !self.is_stopped.load(SeqCst) {
            if !self.is_armed.load(SeqCst) {
                thread::park();
                continue;
            }
            for _ in (0..SCANS).take_while(|_| !self.is_stopped.load(SeqCst)) {
                thread::sleep(PERIOD);
                self.scan();
            }
            self.is_armed.store(false, SeqCst);
            if self.scan() {
                self.is_armed.store(true, SeqCst);
            }
        }
    }

    /// Frees each thread that is blocked in a write. Returns whether any write was under way.
    fn scan(&self) -> bool {
        let watched = self.watched.lock();
        let writing: Vec<_> =
            watched.iter().filter_map(Weak::upgrade).filter(|it| it.is_writing()).collect();
        drop(watched);
        for notifier in writing.iter().filter(|notifier| notifier.is_full()) {
            // A device's own interrupt thread delays no one else, so it gets one attempt a scan.
            for _ in 0..if notifier.use_interrupt_thread() { UNBLOCK_ATTEMPTS } else { 1 } {
                notifier.make_room();
                thread::sleep(UNBLOCK_PAUSE);
                if !notifier.is_writing() {
                    break;
                }
            }
        }
        !writing.is_empty()
    }
}
