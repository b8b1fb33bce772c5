//! Deadlines, in order.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use crate::Local;

/// Far enough to mean never, and near enough to add to any instant.
const FOREVER: Duration = Duration::from_secs(1 << 32);

/// A deadline, and a number that tells equal ones apart.
type Key = (Instant, u64);

/// A sorted list of deadlines. New ones are mostly the latest, and a tree would allocate as they
/// come and go.
#[derive(Default)]
pub(crate) struct Timers {
    waiting: VecDeque<(Key, Waker)>,
    made: u64,
}

impl Timers {
    #[inline]
    pub(crate) fn fire(&mut self, now: Instant) {
        while let Some((_, waker)) = self.waiting.pop_front_if(|(key, _)| key.0 <= now) {
            waker.wake();
        }
    }

    pub(crate) fn time_to_next(&self, now: Instant) -> Option<Duration> {
        self.waiting.front().map(|(key, _)| key.0.saturating_duration_since(now))
    }

    fn key(&mut self, deadline: Instant) -> Key {
        self.made += 1;
        (deadline, self.made)
    }

    fn insert(&mut self, key: Key, waker: &Waker) {
        match self.waiting.binary_search_by_key(&key, |(key, _)| *key) {
            Ok(index) => self.waiting[index].1.clone_from(waker),
            Err(index) => self.waiting.insert(index, (key, waker.clone())),
        }
    }

    fn remove(&mut self, key: Key) {
        if let Ok(index) = self.waiting.binary_search_by_key(&key, |(key, _)| *key) {
            self.waiting.remove(index);
        }
    }
}

/// Wakes a poller at a time that can be set again and again, without allocating.
#[derive(Debug)]
pub struct Alarm {
    local: Local,
    waker: Waker,
    key: Option<Key>,
}

impl Alarm {
    /// An alarm that is not set.
    pub fn new(local: &Local, waker: &Waker) -> Self {
        Self { local: local.clone(), waker: waker.clone(), key: None }
    }

    /// Wakes at `time`, or on the next turn if that has passed, in place of any earlier setting.
    #[inline]
    pub fn set(&mut self, time: Instant) {
        if time <= self.local.now() {
            self.clear();
            self.waker.wake_by_ref();
        } else if self.key.is_none_or(|key| key.0 != time) {
            self.clear();
            let mut timers = self.local.0.timers.borrow_mut();
            let key = *self.key.insert(timers.key(time));
            timers.insert(key, &self.waker);
        }
    }

    /// Takes back the setting.
    #[inline]
    pub fn clear(&mut self) {
        if let Some(key) = self.key.take() {
            self.local.0.timers.borrow_mut().remove(key);
        }
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        self.clear();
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
        let key = local.0.timers.borrow_mut().key(Instant::now() + time.min(FOREVER));
        Self { local, key }
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if Instant::now() >= self.key.0 {
            return Poll::Ready(());
        }
        self.local.0.timers.borrow_mut().insert(self.key, cx.waker());
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        self.local.0.timers.borrow_mut().remove(self.key);
    }
}
