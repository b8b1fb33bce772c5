//! How long a replica is waited for.
//!
//! | While it is waited for | It is set aside after |
//! |---|---|
//! | Writes wait, and a quorum has answered | The lag allowed, from that moment |
//! | Another has answered, and one more is ready to take its place | [`SILENCE_TIMEOUT`] |
//! | It is remote and being read, and another is current | [`SILENCE_TIMEOUT`] |
//! | Otherwise | The quorum's timeout |
//!
//! The last current replica is never set aside, so only its own timeout ends the wait.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::{MemberChannel, MemberChannels, Outcome};
use crate::Quorum;
use crate::clock::now;
use crate::geometry::{Mask, bit, each};
use crate::shared::CachedView;

const SILENCE_TIMEOUT: Duration = Duration::from_secs(1);

/// How often an overdue wait checks whether it has begun to hold up writes.
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// What a wait holds up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WaitKind {
    Writes,
    Reads,
    Background,
}

struct Wait {
    kind: WaitKind,
    is_draining: bool,
    start: Instant,
    /// When a quorum had answered.
    quorate: Option<Instant>,
}

impl Wait {
    /// When to check the `late` replicas again, or, if they are to be set aside, how long they have
    /// taken.
    fn next_check(
        &mut self,
        cached: &CachedView,
        quorum: Quorum,
        late: Mask,
    ) -> Result<Instant, Duration> {
        let (now, view, shared) = (now(), &cached.view, &cached.shared);
        let (waited, answered) = (now - self.start, (view.readable & !late).count_ones() as usize);
        let silence = SILENCE_TIMEOUT.max(quorum.max_lag);
        if waited >= quorum.timeout {
            return Err(waited);
        }
        let next = if self.kind != WaitKind::Reads && answered >= quorum.members {
            let quorate = *self.quorate.get_or_insert(now);
            let has_writers = shared.replicas.as_ref().is_some_and(|r| r.writers.load(Relaxed) > 0);
            if now < quorate + quorum.max_lag {
                quorate + quorum.max_lag
            } else if self.kind == WaitKind::Writes && has_writers || shared.state().closing {
                return Err(now - quorate);
            } else {
                now + POLL_INTERVAL
            }
        } else if waited < silence {
            self.start + silence
        } else {
            let state = shared.state();
            let has_alternative = match self.kind {
                WaitKind::Reads => late & !view.local != 0,
                _ => state.rejoining & !late != 0,
            };
            if answered > 0 && (has_alternative || self.is_draining || state.closing) {
                return Err(waited);
            }
            now + silence / 10
        };
        Ok(next.min(self.start + quorum.timeout))
    }
}

impl MemberChannels {
    /// The members in service that owe an answer and pass `test`.
    fn late(&self, test: impl Fn(&MemberChannel) -> bool) -> Mask {
        let channels = self.by_member.iter().flatten();
        channels.filter(|p| p.serves && p.is_busy() && test(p)).map(|entry| bit(entry.member)).sum()
    }

    /// Waits for all that was submitted, except to replicas that are or have to be set aside.
    /// Returns those replicas, which keep the memory that they were lent.
    pub(crate) async fn gather(
        &mut self,
        cached: &mut CachedView,
        kind: WaitKind,
        mut report: impl FnMut(Outcome<'_>),
    ) -> Mask {
        if self.timer.is_none() {
            self.drain(report).await;
            return 0;
        }
        let mut wait = Wait { kind, is_draining: false, start: now(), quorate: None };
        let mut abandoned = 0;
        poll_fn(|_| {
            self.poll(&mut report);
            wait.is_draining = self.is_draining();
            let next = self.expire(cached, &mut wait, &mut abandoned);
            if let Some(timer) = &mut self.timer {
                match next {
                    Some(next) => timer.set(next),
                    None => timer.clear(),
                }
            }
            if self.pending == 0 { Poll::Ready(abandoned) } else { Poll::Pending }
        })
        .await
    }

    /// Sets aside the replicas that are too late, and returns when the next may be.
    fn expire(
        &mut self,
        cached: &mut CachedView,
        wait: &mut Wait,
        gone: &mut Mask,
    ) -> Option<Instant> {
        loop {
            cached.refresh();
            let view = &cached.view;
            let has_left = self.late(|entry| {
                !view.devices[entry.member].as_ref().is_some_and(|d| Arc::ptr_eq(d, &entry.device))
            });
            self.abandon(has_left);
            *gone |= has_left;
            let late = Some(self.late(|_| true)).filter(|&late| late != 0 && !view.is_stopped)?;
            let why = match wait.next_check(cached, view.quorum?, late) {
                Ok(next) => return Some(next),
                Err(time) => format!("it was {} ms late", time.as_millis()),
            };
            // If all replicas are late, a local one stays in service.
            let mut state = cached.shared.state();
            let order = each(late & !view.local).chain(each(late & view.local));
            let devices = order.filter_map(|member| self.device(member));
            if devices.filter(|d| cached.shared.set_aside(&mut state, d, &why)).count() == 0 {
                return None;
            }
        }
    }
}
