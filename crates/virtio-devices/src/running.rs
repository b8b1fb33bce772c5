//! A queue that runs, and the way to stop it.
//!
//! Stopping a queue, changing its memory, moving it and shutting down are one mechanism: stop
//! popping, drain, put back in the ring what would have to wait, hand back the position, and start
//! again wherever it is needed.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;

use executor::{Local, Poller, Team};
use futures_channel::oneshot;
use virtq::Position;

pub(crate) enum Running {
    /// By a poller on some core.
    Polled { stop: Arc<AtomicBool>, waker: Waker, stopped: oneshot::Receiver<Position> },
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
        let stop = Arc::<AtomicBool>::default();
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
    pub(crate) fn request_stop(&self) {
        if let Self::Polled { stop, waker, .. } = self
            && !stop.swap(true, Ordering::Relaxed)
        {
            waker.wake_by_ref();
        }
    }

    /// Ends once the queue has let go of guest memory and of its device.
    pub(crate) async fn stopped(self) -> Option<Position> {
        self.request_stop();
        match self {
            Self::Polled { stopped, .. } => stopped.await.ok(),
            Self::Lent(take_back) => take_back(),
        }
    }
}

/// A poller's end of [`Running`]. Dropping it says that the poller has let go of everything.
pub(crate) struct Lifeline {
    stop: Arc<AtomicBool>,
    position: Option<Position>,
    farewell: Option<oneshot::Sender<Position>>,
}

impl Lifeline {
    #[inline]
    pub(crate) fn is_to_stop(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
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
