//! How long a replica is waited for.
//!
//! | While it is waited for | It is set aside after |
//! |---|---|
//! | Writes wait, and a quorum has answered | The lag allowed, from that moment |
//! | Another has answered, and one more is ready to take its place | [`SILENCE`] |
//! | It is remote and being read, and another is current | [`SILENCE`] |
//! | Otherwise | The quorum's timeout |
//!
//! The last current one is never set aside, so only its own timeout ends the wait.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::{Outcome, Port, Ports};
use crate::Quorum;
use crate::clock::now;
use crate::geometry::{Mask, bit, each};
use crate::shared::Viewer;

const SILENCE: Duration = Duration::from_secs(1);

/// How often a wait that is overdue looks whether it has come to hold up anyone.
const GLANCE: Duration = Duration::from_millis(2);

/// What a wait holds up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stake {
    Writes,
    Reads,
    Nothing,
}

struct Wait {
    stake: Stake,
    is_hurried: bool,
    start: Instant,
    /// When a quorum had answered.
    quorate: Option<Instant>,
}

impl Wait {
    /// When to look again at those that are `late`, or else how long they have been.
    fn judge(&mut self, viewer: &Viewer, quorum: Quorum, late: Mask) -> Result<Instant, Duration> {
        let (now, view, shared) = (now(), &viewer.view, &viewer.shared);
        let (waited, answered) = (now - self.start, (view.readable & !late).count_ones() as usize);
        let silence = SILENCE.max(quorum.max_lag);
        if waited >= quorum.timeout {
            return Err(waited);
        }
        let next = if self.stake != Stake::Reads && answered >= quorum.members {
            let quorate = *self.quorate.get_or_insert(now);
            let has_writers = shared.replicas.as_ref().is_some_and(|r| r.writers.load(Relaxed) > 0);
            if now < quorate + quorum.max_lag {
                quorate + quorum.max_lag
            } else if self.stake == Stake::Writes && has_writers || shared.state().closing {
                return Err(now - quorate);
            } else {
                now + GLANCE
            }
        } else if waited < silence {
            self.start + silence
        } else {
            let state = shared.state();
            let has_relief = match self.stake {
                Stake::Reads => late & !view.local != 0,
                _ => state.rejoining & !late != 0,
            };
            if answered > 0 && (has_relief || self.is_hurried || state.closing) {
                return Err(waited);
            }
            now + silence / 10
        };
        Ok(next.min(self.start + quorum.timeout))
    }
}

impl Ports {
    /// The members in service that owe an answer and pass `test`.
    fn late(&self, test: impl Fn(&Port) -> bool) -> Mask {
        let ports = self.by_member.iter().flatten();
        ports.filter(|p| p.serves && p.is_busy() && test(p)).map(|port| bit(port.member)).sum()
    }

    /// Waits for all that was submitted, except to replicas that are or have to be set aside.
    /// Returns those, which keep the memory that they were lent.
    pub(crate) async fn gather(
        &mut self,
        viewer: &mut Viewer,
        stake: Stake,
        mut report: impl FnMut(Outcome<'_>),
    ) -> Mask {
        if self.timer.is_none() {
            self.drain(report).await;
            return 0;
        }
        let mut wait = Wait { stake, is_hurried: false, start: now(), quorate: None };
        let mut abandoned = 0;
        poll_fn(|_| {
            self.poll(&mut report);
            wait.is_hurried = self.is_hurried();
            let next = self.weed(viewer, &mut wait, &mut abandoned);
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

    /// Gives up those that are not to be waited for, and returns when more may be.
    fn weed(&mut self, viewer: &mut Viewer, wait: &mut Wait, gone: &mut Mask) -> Option<Instant> {
        loop {
            viewer.refresh();
            let view = &viewer.view;
            let has_left = self.late(|port| {
                !view.devices[port.member].as_ref().is_some_and(|d| Arc::ptr_eq(d, &port.device))
            });
            self.abandon(has_left);
            *gone |= has_left;
            let late = Some(self.late(|_| true)).filter(|&late| late != 0 && !view.is_stopped)?;
            let why = match wait.judge(viewer, view.quorum?, late) {
                Ok(next) => return Some(next),
                Err(time) => format!("it was {} ms late", time.as_millis()),
            };
            // If all are late, a local one stays.
            let mut state = viewer.shared.state();
            let order = each(late & !view.local).chain(each(late & view.local));
            let devices = order.filter_map(|member| self.device(member));
            if devices.filter(|d| viewer.shared.set_aside(&mut state, d, &why)).count() == 0 {
                return None;
            }
        }
    }
}
