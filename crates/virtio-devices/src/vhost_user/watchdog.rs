//! One thread for the process, which frees others from a write to a full eventfd.
//!
//! It looks only for a while after a signal, so it costs an idle daemon nothing.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::eventfd::Notifier;

/// The longest that a device can hold a core, which it can do once.
const PERIOD: Duration = Duration::from_millis(50);

/// The looks that one signal buys, so that few signals pay for waking this thread.
const SCANS: u32 = 20;

/// The front end can race us for the room that we make.
const UNBLOCK_ATTEMPTS: u32 = 100;
const UNBLOCK_PAUSE: Duration = Duration::from_micros(100);

static WATCHED: Mutex<Vec<Weak<Notifier>>> = Mutex::new(Vec::new());
static IS_ARMED: AtomicBool = AtomicBool::new(false);
static THREAD: OnceLock<Thread> = OnceLock::new();

fn watched() -> MutexGuard<'static, Vec<Weak<Notifier>>> {
    WATCHED.lock()
}

pub(super) fn watch(notifier: &Arc<Notifier>) {
    let mut watched = watched();
    if watched.len() == watched.capacity() {
        watched.retain(|other| other.strong_count() > 0);
    }
    watched.push(Arc::downgrade(notifier));
    if THREAD.get().is_none()
        && let Ok(spawned) = thread::Builder::new().name("watchdog".into()).spawn(run)
    {
        THREAD.get_or_init(|| spawned.thread().clone()).unpark();
    }
}

/// Called before each write.
#[inline]
pub(super) fn arm() {
    if !IS_ARMED.load(SeqCst) && !IS_ARMED.swap(true, SeqCst) {
        THREAD.get().inspect(|thread| thread.unpark());
    }
}

fn run() {
    loop {
        while !IS_ARMED.load(SeqCst) {
            thread::park();
        }
        for _ in 0..SCANS {
            thread::sleep(PERIOD);
            scan();
        }
        IS_ARMED.store(false, SeqCst);
        if scan() {
            IS_ARMED.store(true, SeqCst);
        }
    }
}

/// Returns whether any write was under way.
fn scan() -> bool {
    let writing: Vec<_> =
        watched().iter().filter_map(Weak::upgrade).filter(|it| it.is_writing()).collect();
    for notifier in writing.iter().filter(|notifier| notifier.is_full()) {
        // A courier is in no hurry.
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
