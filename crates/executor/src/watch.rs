//! Waking on a descriptor's readiness.

use std::future::poll_fn;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::task::{Poll, Waker};

use rustix::event::epoll::EventFlags;

use crate::Local;

/// A descriptor whose events wake a poller or a task.
#[derive(Debug)]
pub struct Watch<F: AsFd> {
    source: F,
    local: Local,
    key: usize,
}

impl<F: AsFd> Watch<F> {
    /// Wakes `waker` each time something is written to `source`, whether it is read or not.
    pub fn on_input(local: &Local, source: F, waker: &Waker) -> io::Result<Self> {
        Self::new(local, source, EventFlags::IN, waker)
    }

    /// Wakes `waker` each time `source`, which has refused a write, has room again.
    pub fn on_room(local: &Local, source: F, waker: &Waker) -> io::Result<Self> {
        Self::new(local, source, EventFlags::OUT, waker)
    }

    /// Wakes `waker` each time `source` gets input, has room again, or is closed by its peer.
    pub fn on_socket(local: &Local, source: F, waker: &Waker) -> io::Result<Self> {
        let watch = Self::socket(local, source)?;
        local.0.reactor.borrow_mut().watches[watch.key].clone_from(waker);
        Ok(watch)
    }

    /// Prepares a non-blocking socket for [`retry`](Self::retry).
    pub fn socket(local: &Local, source: F) -> io::Result<Self> {
        Self::new(local, source, EventFlags::IN | EventFlags::OUT, Waker::noop())
    }

    fn new(local: &Local, source: F, events: EventFlags, waker: &Waker) -> io::Result<Self> {
        let key = local.0.reactor.borrow_mut().watch(&source, events, waker.clone())?;
        Ok(Self { source, local: local.clone(), key })
    }

    /// Calls `attempt` until it gives anything but [`WouldBlock`](io::ErrorKind::WouldBlock).
    /// Only the task that called this last is woken.
    pub async fn retry<T>(&self, mut attempt: impl FnMut(&F) -> io::Result<T>) -> io::Result<T> {
        poll_fn(|cx| match attempt(&self.source) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.local.0.reactor.borrow_mut().watches[self.key].clone_from(cx.waker());
                Poll::Pending
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {
                cx.waker().wake_by_ref();
                Poll::Pending
            }
            result => Poll::Ready(result),
        })
        .await
    }
}

impl<F: AsFd> AsFd for Watch<F> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.source.as_fd()
    }
}

impl<F: AsFd> Drop for Watch<F> {
    fn drop(&mut self) {
        self.local.0.reactor.borrow_mut().unwatch(&self.source, self.key);
    }
}
