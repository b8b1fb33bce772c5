//! One queue's place on a core.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use executor::{Handle, Local, SchedulingGroup};
use futures_channel::oneshot;

use super::device::Mailbox;
use super::pool::PollingCore;

/// How far a core is from a queue's memory. Less is nearer.
pub(super) type Distance = u8;

/// What the balancer sees of a placement.
#[derive(Debug)]
pub(super) struct PlacedQueue {
    pub(super) device: Mailbox,
    pub(super) queue: u16,
    pub(super) cpu: usize,
    /// The CPUs that the queue may use.
    pub(super) choices: BTreeMap<usize, Distance>,
    pub(super) group: SchedulingGroup,
    /// The nanoseconds of the queue's work that the balancer has counted.
    pub(super) counted: AtomicU64,
}

/// One queue's place on a core. The queue counts as that core's until this is dropped, and a core
/// that has left the pool runs until its last placement is gone.
#[derive(Debug)]
pub struct QueuePlacement {
    core: Arc<PollingCore>,
    place: Arc<PlacedQueue>,
    is_light: bool,
}

impl QueuePlacement {
    pub(super) fn new(core: Arc<PollingCore>, place: Arc<PlacedQueue>, is_light: bool) -> Self {
        core.queues.fetch_add((!is_light).into(), Relaxed);
        Self { core, place, is_light }
    }

    /// Whether the queue was placed as a [light](super::PlacementHint::is_light) one.
    pub fn is_light(&self) -> bool {
        self.is_light
    }

    /// The CPU that the core is pinned to.
    pub fn cpu(&self) -> usize {
        self.core.cpu
    }

    /// The scheduling group for the queue's poller. A device gets one share of a core, however many
    /// queues it has there.
    pub fn group(&self) -> SchedulingGroup {
        self.place.group.clone()
    }

    /// Does `job` on the core.
    pub async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Local) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        run_on(self.core.thread.handle(), job).await
    }
}

pub(super) async fn run_on<T: Send + 'static>(
    thread: &Handle,
    job: impl FnOnce(&Local) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (reply, done) = oneshot::channel();
    thread.send(move |local| drop(reply.send(job(local))));
    done.await.map_err(|_| io::Error::other("the queue's core has ended"))?
}

impl Drop for QueuePlacement {
    fn drop(&mut self) {
        self.core.queues.fetch_sub((!self.is_light).into(), Relaxed);
    }
}
