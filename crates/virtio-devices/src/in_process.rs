//! The transport for a rust-vmm VMM: any device, on the VMM's own [`virtio_queue::Queue`]s.
//!
//! The VMM's queue says where the ring is and how far it has come. While it is served, the ring is
//! run by the same worker as in the daemon.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::{fmt, io};

use executor::{Local, SchedulingGroup};
use futures_lite::future::{block_on, poll_once};
use guest_mem::{GuestAddr, MemoryMap};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::{Queue, QueueT};
use virtq::{Areas, QueueConfig};
use vm_memory::GuestMemoryMmap;

use crate::device::Device;
use crate::report::Report;
use crate::running::Running;
use crate::vhost_user::EventFd;
use crate::worker::QueueStart;
use crate::{DeviceStatus, QueueStatus};

/// The features of the rings that a `Queue` can describe.
const TRANSPORT_FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_INDIRECT_DESC | 1 << VIRTIO_RING_F_EVENT_IDX;

/// What the VMM has set up for one queue.
#[derive(Debug)]
#[must_use]
pub struct QueueSetup {
    index: u16,
    queue: Queue,
    features: u64,
    memory: GuestMemoryMmap,
    kick: Option<OwnedFd>,
    call: Option<OwnedFd>,
}

impl QueueSetup {
    /// The device's queue number `index`, under the `features` that the driver has accepted.
    pub fn new(index: u16, queue: Queue, features: u64, memory: &GuestMemoryMmap) -> Self {
        Self { index, queue, features, memory: memory.clone(), kick: None, call: None }
    }

    /// The eventfd that the driver's notifications arrive on, which no one else may read. Without
    /// one, the ring is polled on every turn and the executor never sleeps.
    pub fn kick(self, eventfd: impl Into<OwnedFd>) -> Self {
        Self { kick: Some(eventfd.into()), ..self }
    }

    /// The eventfd that is written when the driver is to be interrupted.
    pub fn call(self, eventfd: impl Into<OwnedFd>) -> Self {
        Self { call: Some(eventfd.into()), ..self }
    }
}

/// What the in-process disk, SCSI controller and NIC have in common.
pub(crate) struct Adapter<D> {
    pub(crate) device: Arc<D>,
    pub(crate) report: Arc<Report>,
    features: u64,
    group: SchedulingGroup,
}

impl<D: Device> Adapter<D> {
    /// Offers the device's own `features`, and those of this transport.
    pub(crate) fn new(device: D, report: Arc<Report>, features: u64) -> Arc<Self> {
        device.set_driver_state(device.initial_driver_state());
        let features = features | TRANSPORT_FEATURES;
        Arc::new(Self {
            device: Arc::new(device),
            report,
            features,
            group: SchedulingGroup::default(),
        })
    }

    pub(crate) fn features(&self) -> u64 {
        self.features
    }

    pub(crate) fn read_config(&self, offset: usize, bytes: &mut [u8]) {
        let mut config = self.device.read_config().into_iter().skip(offset);
        bytes.fill_with(|| config.next().unwrap_or(0));
    }

    pub(crate) fn start(&self, local: &Local, setup: QueueSetup) -> io::Result<ServedQueue> {
        let QueueSetup { index, queue, features, memory, kick, call } = setup;
        let refuse = |problem| Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        let count = self.device.max_queues();
        if index >= count {
            return refuse(format!("there is no queue {index}; the device has {count}"));
        } else if !queue.ready() {
            return refuse(format!("queue {index} is not ready; start it once the driver has"));
        }
        let [table, available, used] =
            [queue.desc_table(), queue.avail_ring(), queue.used_ring()].map(GuestAddr);
        let (features, report, size) =
            (features & self.features, self.report.clone(), queue.size());
        let eventfd = |fd: Option<_>| fd.map(EventFd::new).transpose().map_err(io::Error::other);
        let start = QueueStart {
            device: self.device.clone(),
            report: report.clone(),
            group: self.group.clone(),
            index,
            features,
            config: QueueConfig::new(size, Areas::new(table, available, used), features),
            memory: MemoryMap::try_from(&memory)?,
            kick: eventfd(kick)?,
            call: eventfd(call)?,
            error: None,
        };
        report.queue_started(QueueStatus { index, size, packed: false, cpu: None, error: None });
        let mut guard = Guard { running: None, report, index };
        self.device.ring_starts(index.into(), queue.next_avail() == 0);
        let core = self.device.is_polled(index).then_some(local);
        guard.running = Some(self.device.start_queue(start, core)?);
        self.report.set_features(features);
        Ok(ServedQueue { queue, guard })
    }

    pub(crate) fn status(&self) -> DeviceStatus {
        let status = self.report.status();
        DeviceStatus { connected: !status.queues.is_empty(), ..status }
    }
}

impl<D> fmt::Debug for Adapter<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.report.name().fmt(f)
    }
}

/// A queue that an executor is serving. Dropping it has the queue drain and stop unobserved.
#[must_use]
pub struct ServedQueue {
    queue: Queue,
    guard: Guard,
}

struct Guard {
    running: Option<Running>,
    report: Arc<Report>,
    index: u16,
}

impl ServedQueue {
    /// Completes the requests in flight, and gives the queue back with its indices brought up to
    /// date. The executor must keep turning meanwhile; if it is gone, so is the queue.
    pub async fn stop(self) -> Option<Queue> {
        let Self { mut queue, mut guard } = self;
        let position = guard.running.take()?.stopped().await?;
        queue.set_next_avail(position.0);
        queue.set_next_used(position.0);
        Some(queue)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if let Some(running) = self.running.take() {
            // The first poll asks for the stop, and no one waits for the answer.
            block_on(poll_once(running.stopped()));
        }
        self.report.queue_stopped(self.index);
    }
}

impl fmt::Debug for ServedQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServedQueue").field("index", &self.guard.index).finish_non_exhaustive()
    }
}
