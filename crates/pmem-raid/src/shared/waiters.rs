//! The tasks that wait for a row, a lane or a commit. Waiting is rare, so any event wakes them all.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst, fence};
use std::task::Waker;

use parking_lot::Mutex;

#[derive(Debug, Default)]
#[repr(align(128))]
pub(crate) struct Waiters {
    any: AtomicBool,
    wakers: Mutex<Vec<Waker>>,
}

impl Waiters {
    /// Registers a waker. The caller then checks again: either it sees a release, or the release
    /// sees the waker.
    pub(crate) fn add(&self, waker: &Waker) {
        let mut wakers = self.wakers.lock();
        if !wakers.iter().any(|other| other.will_wake(waker)) {
            wakers.push(waker.clone());
        }
        self.any.store(true, SeqCst);
        fence(SeqCst);
    }

    #[inline]
    pub(crate) fn wake(&self) {
        fence(SeqCst);
        if self.any.load(SeqCst) {
            let mut wakers = self.wakers.lock();
            self.any.store(false, SeqCst);
            wakers.drain(..).for_each(Waker::wake);
        }
    }
}
