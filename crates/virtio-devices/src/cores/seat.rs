//! One queue's place on a core.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use executor::{Local, Team};
use futures_channel::oneshot;

use super::pool::PollingCore;
use super::tenant::Address;

/// How far a core is from a queue's memory. Less is nearer.
pub(super) type Distance = u8;

/// What the balancer sees of a seat.
#[derive(Debug)]
pub(super) struct Place {
    pub(super) tenant: Address,
    pub(super) queue: u16,
    pub(super) cpu: usize,
    /// The CPUs that the queue may use.
    pub(super) choices: BTreeMap<usize, Distance>,
    pub(super) team: Team,
    /// The nanoseconds of its work that the balancer has counted.
    pub(super) counted: AtomicU64,
}

/// A core that has left the pool runs until its last seat is gone.
#[derive(Debug)]
pub(crate) struct Seat {
    core: Arc<PollingCore>,
    place: Arc<Place>,
    pub(crate) is_light: bool,
}

impl Seat {
    pub(super) fn new(core: Arc<PollingCore>, place: Arc<Place>, is_light: bool) -> Self {
        core.queues.fetch_add((!is_light).into(), Relaxed);
        Self { core, place, is_light }
    }

    pub(crate) fn cpu(&self) -> usize {
        self.core.cpu
    }

    /// For the queue's poller. A device gets one share of a core, however many queues it has there.
    pub(crate) fn team(&self) -> Team {
        self.place.team.clone()
    }

    /// Does `job` on the core.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Local) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (reply, done) = oneshot::channel();
        self.core.thread.handle().send(move |local| drop(reply.send(job(local))));
        done.await.map_err(|_| io::Error::other("its core has ended"))?
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.core.queues.fetch_sub((!self.is_light).into(), Relaxed);
    }
}
