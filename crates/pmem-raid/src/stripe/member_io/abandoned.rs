//! Requests that no one waits for any more. A task of their own sees them to their end, and until
//! then nothing else is written to their member.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Poll, Wake, Waker};

use bdev::Channel;
use parking_lot::{Mutex, MutexGuard};

use super::MemberChannels;
use crate::geometry::{Mask, each};
use crate::member::Device;

/// A channel's waker, which is redirected to the reaping task when the channel is abandoned.
pub(super) struct WakerRelay(Mutex<Waker>);

impl WakerRelay {
    pub(super) fn to(waker: &Waker) -> Arc<Self> {
        Arc::new(Self(Mutex::new(waker.clone())))
    }

    fn target(&self) -> MutexGuard<'_, Waker> {
        self.0.lock()
    }
}

impl Wake for WakerRelay {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.target().wake_by_ref();
    }
}

struct AbandonedIo {
    channel: Option<Box<dyn Channel>>,
    left: usize,
    relay: Arc<WakerRelay>,
    device: Arc<Device>,
}

impl AbandonedIo {
    async fn reap(mut self) {
        let mut done = Vec::new();
        poll_fn(|cx| {
            self.relay.target().clone_from(cx.waker());
            let Some(channel) = self.channel.as_mut().filter(|_| self.device.is_connected()) else {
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

impl Drop for AbandonedIo {
    fn drop(&mut self) {
        self.channel = None;
        self.device.is_doubtful.fetch_or(self.left > 0, SeqCst);
        self.device.abandoned_io.fetch_sub(1, SeqCst);
        self.device.drained.wake();
    }
}

impl MemberChannels {
    /// Stops waiting for these members. The memory that their requests have must never be reused.
    pub(crate) fn abandon(&mut self, members: Mask) {
        for member in each(members) {
            let Some(entry) = self.by_member.get_mut(member).and_then(Option::as_mut) else {
                continue;
            };
            let (left, channel) = (entry.in_flight, entry.channel.take());
            self.pending -= entry.disconnect();
            if let Some(relay) = entry.relay.take().filter(|_| left > 0) {
                #[cfg(test)]
                crate::stripe::buffer::reuse::spoil();
                entry.device.abandoned_io.fetch_add(1, SeqCst);
                let abandoned_io =
                    AbandonedIo { channel, left, relay, device: entry.device.clone() };
                self.local.spawn(abandoned_io.reap());
            }
        }
    }
}
