//! Polls one of a port's transmit queues, at the rate that the port is allowed.

use std::fmt;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use executor::{Activity, Alarm, Local, Poller, Watch};

use crate::{Ingress, Quota};

/// A queue that is over its rate looks again this soon, in case its limit has been raised.
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// One of a port's transmit queues.
pub trait Source {
    /// Gives `ingress` the frames that wait, within `quota`. Returns whether there were any.
    /// If so, this or [`pause`](Self::pause) is called again soon.
    fn pull(&mut self, ingress: &mut Ingress, quota: Quota, now: Instant) -> bool;

    /// The port is over its rate, so the next [`pull`](Self::pull) may be a while.
    fn pause(&mut self) {}

    /// Whether looking for frames takes a system call. The source is then asked only once its
    /// descriptor has been signalled, until it has no more.
    fn needs_syscall(&self) -> bool {
        false
    }

    /// Has the source's descriptor signalled when frames come, *then* looks once more. Returns
    /// false if some wait.
    fn park(&mut self) -> bool {
        true
    }

    /// Turns off the signals that [`park`](Self::park) asked for.
    fn unpark(&mut self) {}
}

impl<S: Source + ?Sized> Source for Box<S> {
    fn pull(&mut self, ingress: &mut Ingress, quota: Quota, now: Instant) -> bool {
        (**self).pull(ingress, quota, now)
    }

    fn pause(&mut self) {
        (**self).pause();
    }

    fn needs_syscall(&self) -> bool {
        (**self).needs_syscall()
    }

    fn park(&mut self) -> bool {
        (**self).park()
    }

    fn unpark(&mut self) {
        (**self).unpark();
    }
}

/// Notes that the descriptor was signalled. It is set and read on one thread.
struct KickFlag {
    is_kicked: AtomicBool,
    poller: Waker,
}

impl Wake for KickFlag {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_kicked.store(true, Relaxed);
        self.poller.wake_by_ref();
    }
}

/// A [`Source`] as a [`Poller`].
pub struct RxPoller<S> {
    source: S,
    ingress: Ingress,
    local: Local,
    kick: Arc<KickFlag>,
    watch: Option<Watch<Box<dyn AsFd>>>,
    alarm: Alarm,
    /// Set while the port is over its rate.
    paused_until: Option<Instant>,
}

impl<S: Source> RxPoller<S> {
    /// Makes the poller that `waker` wakes. With no `signal` to say when frames come, it never
    /// parks.
    pub fn new(
        source: S,
        ingress: Ingress,
        signal: Option<Box<dyn AsFd>>,
        local: &Local,
        waker: &Waker,
    ) -> io::Result<Self> {
        let kick = Arc::new(KickFlag { is_kicked: true.into(), poller: waker.clone() });
        let watch =
            signal.map(|fd| Watch::on_input(local, fd, &kick.clone().into())).transpose()?;
        let (alarm, local) = (Alarm::new(local, waker), local.clone());
        Ok(Self { source, ingress, local, kick, watch, alarm, paused_until: None })
    }

    /// The source that is polled.
    pub fn source(&mut self) -> &mut S {
        &mut self.source
    }
}

impl<S: Source> Poller for RxPoller<S> {
    #[inline]
    fn poll(&mut self) -> Activity {
        let now = self.local.now();
        self.paused_until.take_if(|time| *time <= now);
        let is_silent = self.source.needs_syscall() && !self.kick.is_kicked.load(Relaxed);
        if self.paused_until.is_some() || is_silent {
            return Activity::Idle;
        }
        match self.ingress.quota(now) {
            Ok(quota) if self.source.pull(&mut self.ingress, quota, now) => {
                return Activity::Worked;
            }
            Ok(_) => self.kick.is_kicked.store(self.watch.is_none(), Relaxed),
            Err(debt) => {
                self.source.pause();
                self.paused_until = Some(now + debt.min(LONGEST_PAUSE));
            }
        }
        Activity::Idle
    }

    fn park(&mut self) -> bool {
        match self.paused_until {
            Some(time) => {
                self.alarm.set(time);
                true
            }
            None => self.watch.is_some() && self.source.park(),
        }
    }

    fn unpark(&mut self) {
        self.source.unpark();
    }
}

impl<S> fmt::Debug for RxPoller<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RxPoller").field("paused_until", &self.paused_until).finish_non_exhaustive()
    }
}
