//! A port's transmit queue on a core. It holds no frame between turns, so it stops at once.

use executor::{Activity, Poller};
use virtq::Position;
use vswitch::{RxPoller, Source};

use crate::running::WorkerGuard;

pub(super) struct Stoppable<S> {
    poller: RxPoller<S>,
    stop: fn(&mut S) -> Option<Position>,
    /// Declared last, so that it is dropped after the source is gone.
    guard: WorkerGuard,
}

impl<S> Stoppable<S> {
    pub(super) fn new(
        poller: RxPoller<S>,
        guard: WorkerGuard,
        stop: fn(&mut S) -> Option<Position>,
    ) -> Self {
        Self { poller, stop, guard }
    }
}

impl<S: Source> Poller for Stoppable<S> {
    fn poll(&mut self) -> Activity {
        if !self.guard.is_to_stop() {
            return self.poller.poll();
        }
        if let Some(position) = (self.stop)(self.poller.source()) {
            self.guard.hand_back(position);
        }
        Activity::Finished
    }

    fn park(&mut self) -> bool {
        self.poller.park()
    }

    fn unpark(&mut self) {
        self.poller.unpark();
    }
}
