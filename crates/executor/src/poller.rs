//! Pollers, and the step from spinning to parked and back.

use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::Instant;

use crate::idle::IdleWindow;
use crate::team::{Member, Team};

/// What an executor does with a poller that has no work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PollMode {
    /// Spin for 20 to 200 µs, then park it.
    #[default]
    Adaptive,
    /// Keep spinning. Only an executor with no pollers sleeps.
    Busy,
}

/// What came of one [`Poller::poll`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activity {
    /// It did something.
    Worked,
    /// There was nothing to do.
    Idle,
    /// It is done for good, and is dropped.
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
    pub(crate) mode: PollMode,
    pub(crate) waker: &'a Waker,
    /// Whether the waker was woken since the last run.
    pub(crate) woken: bool,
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
    /// Whether the last poll worked. The window starts when that work ended, which is the time
    /// of the turn after it.
    worked: bool,
}

impl<P> Polled<P> {
    pub(crate) fn new(poller: P, team: &Team) -> Self {
        let member = Member::of(team);
        Self { poller, member, idle: IdleWindow::new(Instant::now()), parked: false, worked: true }
    }
}

impl<P: Poller> Work for Polled<P> {
    fn run(&mut self, turn: &Turn<'_>) -> Next {
        if self.parked {
            self.parked = false;
            self.idle.woken(turn.now);
            self.poller.unpark();
        } else {
            self.worked |= turn.woken;
            self.member.set_busy(self.worked);
            if self.member.rests() {
                return Next::Again { worked: false };
            }
            if self.worked {
                self.idle.worked(turn.now);
            }
        }
        self.worked = match self.poller.poll() {
            Activity::Finished => return Next::Never,
            activity => activity == Activity::Worked,
        };
        if !self.worked && turn.mode == PollMode::Adaptive && self.idle.has_passed(turn.now) {
            self.parked = self.poller.park();
            if self.parked {
                return Next::WhenWoken { worked: false };
            }
            self.poller.unpark();
        }
        Next::Again { worked: self.worked }
    }
}
