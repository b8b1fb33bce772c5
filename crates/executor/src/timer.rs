//! Deadlines, in order.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use crate::Local;

/// Far enough to mean never, and near enough to add to any instant.
const FOREVER: Duration = Duration::from_secs(1 << 32);

/// A deadline, and a number that tells equal ones apart.
type Key = (Instant, u64);

#[derive(Default)]
pub(crate) struct Timers {
    waiting: BTreeMap<Key, Waker>,
    made: u64,
}

impl Timers {
    #[inline]
    pub(crate) fn fire(&mut self, now: Instant) {
        while let Some(first) = self.waiting.first_entry().filter(|first| first.key().0 <= now) {
            first.remove().wake();
        }
    }

    pub(crate) fn time_to_next(&self, now: Instant) -> Option<Duration> {
        self.waiting.keys().next().map(|key| key.0.saturating_duration_since(now))
    }
}

/// The future of [`Local::sleep`].
#[derive(Debug)]
#[must_use = "a future does nothing unless it is awaited"]
pub struct Sleep {
    local: Local,
    key: Key,
}

impl Sleep {
    pub(crate) fn new(local: Local, time: Duration) -> Self {
        let mut timers = local.0.timers.borrow_mut();
        timers.made += 1;
        let key = (Instant::now() + time.min(FOREVER), timers.made);
        drop(timers);
        Self { local, key }
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if Instant::now() >= self.key.0 {
            return Poll::Ready(());
        }
        self.local.0.timers.borrow_mut().waiting.insert(self.key, cx.waker().clone());
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        self.local.0.timers.borrow_mut().waiting.remove(&self.key);
    }
}
