//! Requests to replicas that wait for a quorum, and get a transient error when they have waited long
//! enough.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bdev::IoError;

use super::work::{Span, Work};
use crate::clock::{Timer, now};
use crate::shared::{Shared, View};

/// How long a request waits while too few replicas are in reach for a quorum, unless the user has
/// set a timeout. Its submitter holds it from then on, and so can stop without waiting for it.
const OUTAGE_WAIT: Duration = Duration::from_millis(250);

pub(super) struct QuorumWaitQueue {
    shared: Arc<Shared>,
    /// When each request was submitted, by its key in `InFlight`.
    arrivals: Vec<Instant>,
    timer: Timer,
    /// Whether the channel is counted in `Replicas::writers`.
    is_writing: bool,
}

impl QuorumWaitQueue {
    pub(super) fn new(shared: &Arc<Shared>, timer: Timer) -> Self {
        Self { shared: shared.clone(), arrivals: Vec::new(), timer, is_writing: false }
    }

    pub(super) fn admit(&mut self, span: Span, is_write: bool) {
        let now = now();
        self.arrivals.resize(self.arrivals.len().max(span.key + 1), now);
        self.arrivals[span.key] = now;
        self.set_writing(self.is_writing || is_write);
    }

    pub(super) fn set_writing(&mut self, is_writing: bool) {
        let has_changed = std::mem::replace(&mut self.is_writing, is_writing) != is_writing;
        match &self.shared.replicas {
            Some(it) if has_changed && is_writing => _ = it.writers.fetch_add(1, Relaxed),
            Some(it) if has_changed => _ = it.writers.fetch_sub(1, Relaxed),
            _ => {}
        }
    }

    pub(super) fn expire(&mut self, work: &mut Work, view: &View, is_draining: bool) {
        let Some(quorum) = view.quorum.filter(|_| !view.has_quorum && !view.is_stopped) else {
            return;
        };
        let (now, mut next) = (now(), None::<Instant>);
        let is_long = quorum.has_timeout || self.shared.state().has_quorum_in_reach();
        let timeout = if is_long { quorum.timeout } else { OUTAGE_WAIT };
        let Work { in_flight, stripe_writes, flushes, stripe_reads, .. } = work;
        let queues = [Some(stripe_writes), Some(flushes), view.is_cut_off.then_some(stripe_reads)];
        for spans in queues.into_iter().flatten() {
            spans.queue.retain(|&span| {
                let deadline = self.arrivals[span.key] + timeout;
                let (is_due, is_failfast) =
                    (now >= deadline, in_flight.request(span).is_failfast());
                let waits = !(is_due || is_draining || is_failfast && !quorum.has_timeout);
                let error = match is_due && quorum.has_timeout {
                    true => IoError::TimedOut,
                    false => IoError::Unavailable,
                };
                match waits {
                    true => next = Some(next.map_or(deadline, |next| next.min(deadline))),
                    false => in_flight.finish(span, Err(error)),
                }
                waits
            });
        }
        next.into_iter().for_each(|next| self.timer.set(next.min(now + OUTAGE_WAIT)));
    }
}

impl Drop for QuorumWaitQueue {
    fn drop(&mut self) {
        self.set_writing(false);
    }
}
