//! A queue that runs, and the way to stop it.
//!
//! Stopping a queue, changing its memory, moving it and shutting down are one mechanism: stop
//! popping, drain, put back in the ring what would have to wait, hand back the position, and start
//! again wherever it is needed.

use std::io;
use std::task::Waker;

use executor::{Local, Poller, SchedulingGroup};
use queue_runtime::WorkerHandle;
use virtq::Position;

/// A poller's end of [`Running`].
pub(crate) type WorkerGuard = queue_runtime::WorkerGuard<Position>;

pub(crate) enum Running {
    /// A poller on some core serves the queue.
    Polled(WorkerHandle<Position>),
    /// Whichever core has frames for the queue fills it. The function detaches it, with nothing to
    /// drain.
    Attached(Box<dyn FnOnce() -> Option<Position> + Send>),
}

impl Running {
    /// Runs the poller that `build` makes, on this core.
    pub(crate) fn spawn<P: Poller + 'static>(
        local: &Local,
        group: &SchedulingGroup,
        build: impl FnOnce(&Waker, WorkerGuard) -> io::Result<P>,
    ) -> io::Result<Self> {
        WorkerHandle::spawn(local, group, build).map(Self::Polled)
    }

    /// Has the queue start draining. [`stopped`](Self::stopped) waits for the end of that.
    pub(crate) fn request_stop(&self) {
        if let Self::Polled(worker) = self {
            worker.request_stop();
        }
    }

    /// Ends once the queue has let go of guest memory and of its device.
    pub(crate) async fn stopped(self) -> Option<Position> {
        match self {
            Self::Polled(worker) => worker.stopped().await,
            Self::Attached(detach) => detach(),
        }
    }
}
