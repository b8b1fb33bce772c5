//! When a queue interrupts its guest.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bdev::Opening;
use executor::{Alarm, Local};

use crate::vhost_user::EventFd;

/// The longest interval between interrupts. A longer one could time a guest's requests out.
const LONGEST_INTERVAL: Duration = Duration::from_secs(1);

/// The least time between one queue's interrupts. Clones share it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Coalescing(Arc<AtomicU64>);

impl Coalescing {
    pub(crate) fn set(&self, interval: Duration) {
        let nanos = interval.min(LONGEST_INTERVAL).as_nanos();
        self.0.store(nanos.try_into().unwrap_or_default(), Relaxed);
    }
}

/// Sends an interrupt at once after a quiet time, and otherwise when the interval is over.
pub(crate) struct Interrupts {
    call: Option<EventFd>,
    coalescing: Coalescing,
    local: Local,
    alarm: Alarm,
    /// When the next interrupt may be sent.
    allowed_at: Instant,
    is_owed: bool,
}

impl Interrupts {
    pub(crate) fn new(
        call: Option<EventFd>,
        coalescing: Coalescing,
        opening: &Opening<'_>,
    ) -> Self {
        let local = opening.local().clone();
        let alarm = Alarm::new(&local, opening.waker());
        Self { call, coalescing, allowed_at: local.now(), local, alarm, is_owed: false }
    }

    #[inline]
    pub(crate) fn raise(&mut self) {
        self.is_owed = true;
    }

    /// Sends the interrupt that is owed, or has the queue woken when it may.
    #[inline]
    pub(crate) fn poll(&mut self) {
        if self.is_owed {
            let now = self.local.now();
            if now < self.allowed_at {
                return self.alarm.set(self.allowed_at);
            }
            self.allowed_at = now + Duration::from_nanos(self.coalescing.0.load(Relaxed));
            self.send();
        }
    }

    fn send(&mut self) {
        self.is_owed = false;
        self.call.iter().for_each(EventFd::signal);
    }
}

impl Drop for Interrupts {
    fn drop(&mut self) {
        if self.is_owed {
            self.send();
        }
    }
}
