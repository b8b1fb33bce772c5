//! Keeps the last writes of a client that has left from landing on top of the next client's.
//!
//! From the moment when a writer is seen to leave until its requests have ended, no other
//! connection starts a request. Connections are on different cores, so a new one does not rely on
//! the old one's core to have noticed: it looks at the writers' sockets itself.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::task::Waker;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::permit::{Permit, Permits};

/// The connections of one server that may write.
#[derive(Default)]
pub(super) struct Writers {
    all: Mutex<Vec<Weak<Departure>>>,
    leaving: Permits,
}

impl Writers {
    /// Takes in a new connection, which must wait for the writers that have hung up before it came.
    pub(super) fn join(&self, socket: Arc<OwnedFd>, may_write: bool) -> Arc<Departure> {
        let mut all = self.all.lock();
        all.retain(|writer| writer.strong_count() > 0);
        for writer in all.iter().filter_map(Weak::upgrade).filter(|it| it.has_hung_up()) {
            writer.begin(self);
        }
        let (has_begun, state) = Default::default();
        let departure = Arc::new(Departure { socket, may_write, has_begun, state });
        all.extend(may_write.then(|| Arc::downgrade(&departure)));
        departure
    }

    /// Whether some client has left with changes that may still land.
    #[inline]
    pub(super) fn is_any_leaving(&self) -> bool {
        self.leaving.count() > 0
    }
}

/// Whether one connection's client has left, or has said that it will.
pub(super) struct Departure {
    socket: Arc<OwnedFd>,
    may_write: bool,
    has_begun: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Holds up the other connections.
    permit: Option<Permit>,
    poller: Option<Waker>,
}

impl Departure {
    /// Has `poller` woken if another connection finds that the client has left.
    pub(super) fn set_poller(&self, poller: Option<Waker>) {
        self.state.lock().poller = poller;
    }

    /// Whether the client has closed its end, even if there is still input to read.
    pub(super) fn has_hung_up(&self) -> bool {
        let mut socket = [PollFd::new(&self.socket, PollFlags::RDHUP)];
        poll(&mut socket, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    #[inline]
    pub(super) fn has_begun(&self) -> bool {
        self.has_begun.load(Relaxed)
    }

    /// Holds up the other connections, if this is the first call and this connection may write.
    pub(super) fn begin(&self, writers: &Writers) {
        let mut state = self.state.lock();
        if !self.has_begun.swap(true, Relaxed) {
            state.permit = self.may_write.then(|| writers.leaving.take());
            state.poller.iter().for_each(Waker::wake_by_ref);
        }
    }

    /// Lets the other connections go on.
    pub(super) fn release(&self) {
        self.state.lock().permit = None;
    }
}
