//! Pollers, and the step from spinning to parked and back.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use crate::fair_share::{FairShare, SLOW_POLL};
use crate::group::{Member, SchedulingGroup};
use crate::idle::IdleWindow;
use crate::reactor::Reactor;

/// For this long after its last work a poller still counts as wanting the core. A polling driver
/// has answered by then, and would otherwise wait out a neighbour's whole burst for each request.
const GRACE: Duration = Duration::from_micros(4);

/// What an executor does with a poller that has no work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PollMode {
    /// Spin for 20 to 200 µs, or for some turns while others keep the core busy, then park it.
    #[default]
    Adaptive,
    /// Keep spinning. Only an executor with no pollers sleeps.
    Busy,
}

/// What came of one [`Poller::poll`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activity {
    /// The poller did some work.
    Worked,
    /// There was nothing to do.
    Idle,
    /// The poller is done for good, and is dropped.
    Finished,
}

/// Work that is found by looking for it.
pub trait Poller {
    /// Does a bounded burst of work, without blocking.
    fn poll(&mut self) -> Activity;

    /// Arranges for the waker to be woken when work arrives, *then* looks for work once more.
    /// Returns false if it found some; [`unpark`](Self::unpark) follows at once.
    fn park(&mut self) -> bool;

    /// Turns off what [`park`](Self::park) arranged, before polling goes on.
    fn unpark(&mut self);
}

/// What a turn tells the work that it runs.
pub(crate) struct Turn<'a> {
    pub(crate) now: Instant,
    /// When the last turn that did any work ended.
    pub(crate) last_work: Instant,
    pub(crate) mode: PollMode,
    pub(crate) waker: &'a Waker,
    /// Whether the waker was woken since the last run.
    pub(crate) woken: bool,
    pub(crate) shares: &'a FairShare,
    pub(crate) reactor: &'a RefCell<Reactor>,
    /// Whether the work has called [`Local::give_way`](crate::Local::give_way).
    pub(crate) gives_way: &'a Cell<bool>,
}

/// When a piece of work runs next.
pub(crate) enum Next {
    Again { worked: bool },
    WhenWoken { worked: bool },
    Never,
}

/// A poller or a task, as the executor sees it.
pub(crate) trait Work {
    fn run(&mut self, turn: &Turn<'_>) -> Next;
}

pub(crate) struct Task(pub(crate) Pin<Box<dyn Future<Output = ()>>>);

impl Work for Task {
    fn run(&mut self, turn: &Turn<'_>) -> Next {
        if self.0.as_mut().poll(&mut Context::from_waker(turn.waker)).is_ready() {
            Next::Never
        } else {
            Next::WhenWoken { worked: true }
        }
    }
}

pub(crate) struct Polled<P> {
    poller: P,
    member: Member,
    idle: IdleWindow,
    parked: bool,
    /// Whether the poller parked before its window had passed, so that the pause teaches nothing.
    gave_way: bool,
    /// Whether the last poll worked. The window starts when that work ended, which is the time
    /// of the turn after it.
    worked: bool,
    /// When the poller's last work ended, until the grace is over.
    idle_since: Option<Instant>,
    /// Whether the poller's last timed poll that worked was slow.
    is_slow: bool,
}

impl<P> Polled<P> {
    pub(crate) fn new(poller: P, group: &SchedulingGroup) -> Self {
        let member = Member::of(group);
        let idle = IdleWindow::new(Instant::now());
        Self {
            poller,
            member,
            idle,
            parked: false,
            gave_way: false,
            worked: true,
            idle_since: None,
            is_slow: false,
        }
    }

    #[inline]
    fn sit_out(&self, turn: &Turn<'_>) -> Next {
        turn.shares.wanted_by(&self.member.group);
        Next::Again { worked: false }
    }
}

impl<P: Poller> Work for Polled<P> {
    fn run(&mut self, turn: &Turn<'_>) -> Next {
        if turn.shares.is_ahead(&self.member.group) {
            self.worked |= turn.woken;
            return self.sit_out(turn);
        }
        if self.parked {
            self.parked = false;
            if self.gave_way {
                self.idle.worked(turn.now)
            } else {
                self.idle.woken(turn.now)
            }
            self.poller.unpark();
        } else {
            self.worked |= turn.woken;
            self.member.set_busy(self.worked);
            if self.member.rests() {
                return self.sit_out(turn);
            }
            if self.worked {
                self.idle.worked(turn.now);
                self.idle_since = Some(turn.now);
            }
        }
        let weight = turn.shares.weight(self.is_slow && self.idle_since.is_some());
        let timing = weight.map(|weight| (weight, Instant::now()));
        self.worked = match self.member.time(|| self.poller.poll()) {
            Activity::Finished => return Next::Never,
            activity => activity == Activity::Worked,
        };
        if let Some((weight, start)) = timing {
            // The kernel copies cached data as it is submitted, which is this group's work too.
            let mut reactor = turn.reactor.borrow_mut();
            if reactor.queued() > 0 {
                reactor.exchange();
            }
            let time = start.elapsed();
            turn.shares.charge(&self.member.group, time, weight);
            if self.worked {
                self.is_slow = time > SLOW_POLL;
            }
        }
        if !self.worked {
            self.idle_since.take_if(|since| turn.now - *since > GRACE);
        }
        if self.worked || self.idle_since.is_some() {
            turn.shares.wanted_by(&self.member.group);
        }
        if !self.worked
            && turn.mode == PollMode::Adaptive
            && (turn.gives_way.get() || self.idle.has_passed(turn.now, turn.last_work))
        {
            self.gave_way = turn.gives_way.get();
            self.parked = self.poller.park();
            if self.parked {
                return Next::WhenWoken { worked: false };
            }
            self.poller.unpark();
        }
        Next::Again { worked: self.worked }
    }
}
