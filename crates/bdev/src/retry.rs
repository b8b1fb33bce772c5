//! Holds requests that have met trouble which can pass, and submits them again.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use executor::{Alarm, Local};
use parking_lot::{Mutex, MutexGuard};

use crate::{Channel, IoError, Opening, Request};

/// The first wait before held requests are submitted again. Each further one is twice as long.
const FIRST_DELAY: Duration = Duration::from_millis(10);
const LONGEST_DELAY: Duration = Duration::from_millis(500);

/// A hold that begins this soon after the last one has ended counts as the same trouble.
const SAME_OUTAGE: Duration = Duration::from_secs(10);

/// What a disk does with a request that finds no space, or its storage out of reach.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnError {
    /// The request is held until the trouble has passed.
    #[default]
    Wait,
    /// The request fails.
    Fail,
}

/// One disk's [`OnError`], shared by its [`Retry`] channels, and whether those hold requests.
pub struct ErrorPolicy {
    fails: AtomicBool,
    holds: Mutex<Holds>,
    announce: Box<dyn Fn(IoError) + Send + Sync>,
}

#[derive(Debug, Default)]
struct Holds {
    channels: usize,
    cause: Option<IoError>,
    ended: Option<Instant>,
}

impl ErrorPolicy {
    /// `announce` is called once when trouble starts, with its cause, on a channel's thread.
    pub fn new(on_error: OnError, announce: impl Fn(IoError) + Send + Sync + 'static) -> Arc<Self> {
        let fails = (on_error == OnError::Fail).into();
        Arc::new(Self { fails, holds: Mutex::default(), announce: Box::new(announce) })
    }

    /// The choice that is in effect.
    pub fn get(&self) -> OnError {
        if self.fails() { OnError::Fail } else { OnError::Wait }
    }

    /// Changes the choice, and returns the last one. Requests that a [`Retry`] holds follow it at
    /// their next attempt. Requests that wait in a lower layer do so once their channel is hurried.
    pub fn set(&self, on_error: OnError) -> OnError {
        let failed = self.fails.swap(on_error == OnError::Fail, Relaxed);
        if failed { OnError::Fail } else { OnError::Wait }
    }

    /// Why requests are held, if any are.
    pub fn held(&self) -> Option<IoError> {
        self.holds().cause
    }

    /// Whether a request that has come back with `error` is to be submitted again.
    pub fn waits_out(&self, error: IoError) -> bool {
        matches!(error, IoError::NoSpace | IoError::Unavailable) && !self.fails()
    }

    #[inline(always)]
    fn fails(&self) -> bool {
        self.fails.load(Relaxed)
    }

    fn holds(&self) -> MutexGuard<'_, Holds> {
        self.holds.lock()
    }

    /// Records that a channel's cause for holding requests goes from `before` to `after`.
    fn record(&self, before: Option<IoError>, after: Option<IoError>, now: Instant) {
        let mut holds = self.holds();
        let is_new = holds.channels == 0 && holds.ended.is_none_or(|at| now > at + SAME_OUTAGE);
        holds.channels += usize::from(after.is_some());
        holds.channels -= usize::from(before.is_some());
        holds.cause = after.or(holds.cause).filter(|_| holds.channels > 0);
        holds.ended = Some(now);
        drop(holds);
        after.filter(|_| is_new).inspect(|&cause| (self.announce)(cause));
    }
}

impl fmt::Debug for ErrorPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ErrorPolicy").field("on_error", &self.get()).finish_non_exhaustive()
    }
}

/// A channel that carries out an [`ErrorPolicy`].
///
/// Under [`OnError::Wait`] it holds the requests that come back with [`IoError::NoSpace`] or
/// [`IoError::Unavailable`], and submits them again at growing intervals. Once it is hurried, it
/// returns them with their error. Under [`OnError::Fail`] it makes every request
/// [failfast](Request::set_failfast).
pub struct Retry {
    inner: Box<dyn Channel>,
    policy: Arc<ErrorPolicy>,
    /// Why requests are held. It is set from the first hold until no request is held or being tried
    /// again.
    cause: Option<IoError>,
    /// The held requests, each still with its error.
    held: Vec<Request>,
    /// The tags of the requests that are being tried again.
    retried: Vec<u64>,
    due: Option<Instant>,
    delay: Duration,
    is_hurried: bool,
    alarm: Alarm,
    local: Local,
}

impl Retry {
    /// Wraps `inner`, which was opened with `opening`.
    pub fn new(inner: Box<dyn Channel>, policy: Arc<ErrorPolicy>, opening: &Opening<'_>) -> Self {
        Self {
            inner,
            policy,
            cause: None,
            held: Vec::new(),
            retried: Vec::new(),
            due: None,
            delay: FIRST_DELAY,
            is_hurried: false,
            alarm: Alarm::new(opening.local(), opening.waker()),
            local: opening.local().clone(),
        }
    }

    /// The policy that this channel carries out.
    pub fn policy(&self) -> &ErrorPolicy {
        &self.policy
    }

    #[cold]
    fn poll_with_errors(&mut self, done: &mut Vec<Request>, before: usize) {
        for request in &done[before..] {
            if let Some(at) = self.retried.iter().position(|&tag| tag == request.tag()) {
                self.retried.swap_remove(at);
            }
        }
        if self.is_hurried {
            done.append(&mut self.held);
        } else {
            let waits = |it: &mut Request| it.result().is_err_and(|e| self.policy.waits_out(e));
            self.held.extend(done.extract_if(before.., waits));
        }
        let latest = self.held.last().and_then(|request| request.result().err());
        self.set_cause(latest.or(self.cause.filter(|_| !self.retried.is_empty())));

        let now = self.local.now();
        match self.due {
            _ if self.held.is_empty() => {
                self.due = None;
                self.alarm.clear();
            }
            Some(due) if due <= now => {
                (self.due, self.delay) = (None, LONGEST_DELAY.min(2 * self.delay));
                for mut request in mem::take(&mut self.held) {
                    request.set_result(Ok(()));
                    self.retried.push(request.tag());
                    self.submit(request);
                }
                // The inner channel is owed a poll.
                self.alarm.set(now);
            }
            due => self.alarm.set(*self.due.insert(due.unwrap_or(now + self.delay))),
        }
    }

    fn set_cause(&mut self, cause: Option<IoError>) {
        if cause != self.cause {
            self.policy.record(mem::replace(&mut self.cause, cause), cause, self.local.now());
        }
        if cause.is_none() {
            self.delay = FIRST_DELAY;
        }
    }
}

impl Channel for Retry {
    #[inline(always)]
    fn submit(&mut self, mut request: Request) {
        if self.policy.fails() {
            request.set_failfast(true);
        }
        self.inner.submit(request);
    }

    #[inline(always)]
    fn poll(&mut self, done: &mut Vec<Request>) {
        let before = done.len();
        self.inner.poll(done);
        if self.cause.is_some() || done[before..].iter().any(|request| request.result().is_err()) {
            self.poll_with_errors(done, before);
        }
    }

    fn hurry(&mut self) {
        self.is_hurried = true;
        self.inner.hurry();
    }
}

impl Drop for Retry {
    fn drop(&mut self) {
        self.set_cause(None);
    }
}

impl fmt::Debug for Retry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Retry").field("held", &self.held.len()).finish_non_exhaustive()
    }
}
