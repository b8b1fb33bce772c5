//! A queue's poller that runs on a core, and the way to stop it.
//!
//! Stopping a queue, moving it and freezing it are one mechanism: the poller stops taking requests,
//! drains, and hands back the state from which another poller can go on.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};

use executor::{Local, Poller, SchedulingGroup};
use futures_channel::oneshot;
use futures_lite::FutureExt;

/// Stops a queue's poller from any thread, and receives the state `T` that the poller hands back.
#[derive(Debug)]
pub struct WorkerHandle<T> {
    stop: Arc<AtomicBool>,
    waker: Waker,
    stopped: oneshot::Receiver<T>,
}

impl<T> WorkerHandle<T> {
    /// Runs the poller that `build` makes, on the calling core.
    pub fn spawn<P: Poller + 'static>(
        local: &Local,
        group: &SchedulingGroup,
        build: impl FnOnce(&Waker, WorkerGuard<T>) -> io::Result<P>,
    ) -> io::Result<Self> {
        let stop = Arc::<AtomicBool>::default();
        let (sender, stopped) = oneshot::channel();
        let guard = WorkerGuard { stop: stop.clone(), state: None, sender: Some(sender) };
        let mut waker = Waker::noop().clone();
        local.spawn_poller(group, |own| {
            waker.clone_from(own);
            build(own, guard)
        })?;
        Ok(Self { stop, waker, stopped })
    }

    /// Has the poller start draining. [`stopped`](Self::stopped) waits for the end of that.
    pub fn request_stop(&self) {
        if !self.stop.swap(true, Relaxed) {
            self.waker.wake_by_ref();
        }
    }

    /// Gives what the poller has handed back, once it has finished, asked or not.
    pub(super) fn poll_stopped(&mut self, cx: &mut Context<'_>) -> Poll<Option<T>> {
        self.stopped.poll(cx).map(Result::ok)
    }

    /// Stops the poller, and returns what it has handed back once it has let go of everything.
    pub async fn stopped(self) -> Option<T> {
        self.request_stop();
        self.stopped.await.ok()
    }
}

/// A poller's end of a [`WorkerHandle`]. Dropping it says that the poller has let go of everything,
/// so it is the poller's last field.
#[derive(Debug)]
pub struct WorkerGuard<T> {
    stop: Arc<AtomicBool>,
    state: Option<T>,
    sender: Option<oneshot::Sender<T>>,
}

impl<T> WorkerGuard<T> {
    /// Whether the poller is to drain and finish.
    #[inline]
    pub fn is_to_stop(&self) -> bool {
        self.stop.load(Relaxed)
    }

    /// Leaves the state from which the queue goes on.
    pub fn hand_back(&mut self, state: T) {
        self.state = Some(state);
    }
}

impl<T> Drop for WorkerGuard<T> {
    fn drop(&mut self) {
        if let Some((sender, state)) = self.sender.take().zip(self.state.take()) {
            // No one listens if the device is gone already.
            let _ = sender.send(state);
        }
    }
}
