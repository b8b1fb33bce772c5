//! A queue that runs, and the way to stop it.
//!
//! Stopping a queue, changing its memory, moving it and shutting down are one mechanism: stop
//! popping, drain, hand back the position, and start again wherever it is needed.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::Waker;

use executor::{Local, Poller, Team};
use futures_channel::oneshot;
use virtq::Position;

/// Why a queue is to drain.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Halt {
    /// The ring goes on with the same in-flight log, here or in a later process.
    Pause = 1,
    /// The front end may take the ring back, so nothing can stay in flight.
    Stop = 2,
}

pub(crate) enum Running {
    /// By a poller on some core.
    Polled { stop: Arc<AtomicU8>, waker: Waker, stopped: oneshot::Receiver<Position> },
    /// By whichever core has something for it. This takes it back, and there is nothing to drain.
    Lent(Box<dyn FnOnce() -> Option<Position> + Send>),
}

impl Running {
    /// Runs the poller that `build` makes, on this core.
    pub(crate) fn spawn<P: Poller + 'static>(
        local: &Local,
        team: &Team,
        build: impl FnOnce(&Waker, Lifeline) -> io::Result<P>,
    ) -> io::Result<Self> {
        let stop = Arc::<AtomicU8>::default();
        let (farewell, stopped) = oneshot::channel();
        let lifeline = Lifeline { stop: stop.clone(), position: None, farewell: Some(farewell) };
        let mut waker = Waker::noop().clone();
        local.spawn_poller(team, |own| {
            waker.clone_from(own);
            build(own, lifeline)
        })?;
        Ok(Self::Polled { stop, waker, stopped })
    }

    /// Has the queue start draining. [`stopped`](Self::stopped) waits for the end of that.
    pub(crate) fn request(&self, halt: Halt) {
        if let Self::Polled { stop, waker, .. } = self
            && stop.compare_exchange(0, halt as u8, Ordering::Relaxed, Ordering::Relaxed).is_ok()
        {
            waker.wake_by_ref();
        }
    }

    /// Ends once the queue has let go of guest memory and of its device.
    pub(crate) async fn stopped(self) -> Option<Position> {
        self.request(Halt::Stop);
        match self {
            Self::Polled { stopped, .. } => stopped.await.ok(),
            Self::Lent(take_back) => take_back(),
        }
    }
}

/// A poller's end of [`Running`]. Dropping it says that the poller has let go of everything.
pub(crate) struct Lifeline {
    stop: Arc<AtomicU8>,
    position: Option<Position>,
    farewell: Option<oneshot::Sender<Position>>,
}

impl Lifeline {
    #[inline]
    pub(crate) fn is_to_stop(&self) -> bool {
        self.stop.load(Ordering::Relaxed) != 0
    }

    pub(crate) fn is_to_pause(&self) -> bool {
        self.stop.load(Ordering::Relaxed) == Halt::Pause as u8
    }

    /// Says where the queue goes on.
    pub(crate) fn hand_back(&mut self, position: Position) {
        self.position = Some(position);
    }
}

impl Drop for Lifeline {
    fn drop(&mut self) {
        if let Some((farewell, position)) = self.farewell.take().zip(self.position) {
            // No one listens if the server is gone already.
            let _ = farewell.send(position);
        }
    }
}
