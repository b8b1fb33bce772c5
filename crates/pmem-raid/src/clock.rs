//! The clock for the timeouts of replicas. Tests can set it.

use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use executor::{Alarm, Local};

pub(crate) fn now() -> Instant {
    #[cfg(test)]
    if let Some(time) = crate::tests::TIME.get() {
        return time;
    }
    Instant::now()
}

/// A timer that wakes the waker that it was made with.
pub(crate) struct Timer(Alarm);

impl Timer {
    pub(crate) fn new(local: &Local, waker: &Waker) -> Self {
        Self(Alarm::new(local, waker))
    }

    pub(crate) fn set(&mut self, time: Instant) {
        #[cfg(test)]
        if crate::tests::TIME.get().is_some() {
            return;
        }
        self.0.set(time);
    }

    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }

    pub(crate) fn poll_until(&mut self, time: Instant) -> Poll<()> {
        if now() >= time {
            return Poll::Ready(());
        }
        self.set(time);
        Poll::Pending
    }

    pub(crate) async fn sleep(&mut self, length: Duration) {
        let end = now() + length;
        poll_fn(|_| self.poll_until(end)).await;
    }
}
