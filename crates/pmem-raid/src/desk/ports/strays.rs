//! Requests that no one waits for any more. A task of their own sees them to their end, and until
//! then nothing else is written to their member.

use std::future::poll_fn;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Wake, Waker};

use bdev::Channel;

use super::Ports;
use crate::geometry::{Mask, each};
use crate::member::Device;

/// A channel's waker, which passes to that task along with the channel.
pub(super) struct Relay(Mutex<Waker>);

impl Relay {
    pub(super) fn to(waker: &Waker) -> Arc<Self> {
        Arc::new(Self(Mutex::new(waker.clone())))
    }

    fn target(&self) -> MutexGuard<'_, Waker> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.target().wake_by_ref();
    }
}

struct Strays {
    channel: Option<Box<dyn Channel>>,
    left: usize,
    relay: Arc<Relay>,
    device: Arc<Device>,
}

impl Strays {
    async fn reap(mut self) {
        let mut done = Vec::new();
        poll_fn(|cx| {
            self.relay.target().clone_from(cx.waker());
            let Some(channel) = self.channel.as_mut().filter(|_| self.device.is_in_touch()) else {
                return Poll::Ready(());
            };
            channel.poll(&mut done);
            self.left -= done.len();
            if done.drain(..).any(|request| request.result().is_err()) {
                self.device.is_doubtful.store(true, SeqCst);
            }
            if self.left == 0 { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
}

impl Drop for Strays {
    fn drop(&mut self) {
        self.channel = None;
        self.device.is_doubtful.fetch_or(self.left > 0, SeqCst);
        self.device.strays.fetch_sub(1, SeqCst);
        self.device.quiet.wake();
    }
}

impl Ports {
    /// Stops waiting for these members. The memory that their requests have is theirs for good.
    pub(crate) fn abandon(&mut self, members: Mask) {
        for member in each(members) {
            let Some(port) = self.by_member.get_mut(member).and_then(Option::as_mut) else {
                continue;
            };
            let (left, channel) = (port.in_flight, port.channel.take());
            self.pending -= port.sever();
            if let Some(relay) = port.relay.take().filter(|_| left > 0) {
                #[cfg(test)]
                crate::desk::buffer::reuse::spoil();
                port.device.strays.fetch_add(1, SeqCst);
                let strays = Strays { channel, left, relay, device: port.device.clone() };
                self.local.spawn(strays.reap());
            }
        }
    }
}
