//! A disk inside a rust-vmm VMM, on the VMM's own [`virtio_queue::Queue`]s.
//!
//! The VMM's queue says where the ring is and how far it has come. While it is served, the ring is
//! run by the same worker as in the daemon.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::{fmt, io};

use bdev::WriteClaim;
use executor::{Local, SchedulingGroup};
use futures_lite::future::{block_on, poll_once};
use guest_mem::{GuestAddr, MemoryMap};
use virtio_bindings::virtio_blk::VIRTIO_BLK_F_CONFIG_WCE;
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::{Queue, QueueT};
use virtq::{Areas, QueueConfig};
use vm_memory::GuestMemoryMmap;

use super::device::BlkDevice;
use super::{Blk, ServeError};
use crate::device::Device;
use crate::report::Report;
use crate::running::Running;
use crate::vhost_user::EventFd;
use crate::worker::{QueueStart, Worker};
use crate::{DeviceStatus, DiskStats, QueueStatus};

impl Blk {
    /// Makes a device for a VMM that has its own virtio transport. `name` identifies it in the log.
    pub fn in_process(self, name: &str) -> Result<InProcessBlk, ServeError> {
        let device = self.device(name)?;
        device.set_driver_state(device.initial_driver_state());
        Ok(InProcessBlk { device: Arc::new(device), group: SchedulingGroup::default() })
    }
}

/// A virtio-blk device whose transport is the VMM's. Clones are the same device.
///
/// Its configuration space is read-only, so a snapshot or a reset needs nothing of it but that its
/// queues are stopped. It marks no dirty pages.
#[derive(Clone)]
pub struct InProcessBlk {
    pub(super) device: Arc<BlkDevice>,
    group: SchedulingGroup,
}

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

impl InProcessBlk {
    /// The feature bits to offer the driver.
    pub fn features(&self) -> u64 {
        let rings = 1 << VIRTIO_RING_F_INDIRECT_DESC | 1 << VIRTIO_RING_F_EVENT_IDX;
        self.device.features() & !(1 << VIRTIO_BLK_F_CONFIG_WCE) | 1 << VIRTIO_F_VERSION_1 | rings
    }

    /// Reads the configuration space at `offset`. What lies beyond its end is zeros.
    pub fn read_config(&self, offset: usize, bytes: &mut [u8]) {
        let mut config = self.device.read_config().into_iter().skip(offset);
        bytes.fill_with(|| config.next().unwrap_or(0));
    }

    /// Has `local`'s executor serve a queue, from the used index in its ring on.
    ///
    /// The queue holds on to the memory as it is now. To change that, stop it and start it again.
    pub fn start(&self, local: &Local, setup: QueueSetup) -> io::Result<ServedQueue> {
        let QueueSetup { index, queue, features, memory, kick, call } = setup;
        if !queue.ready() || index >= self.device.queues {
            let problem = format!("queue {index} is not ready, or the device has no such queue");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        let [table, available, used] =
            [queue.desc_table(), queue.avail_ring(), queue.used_ring()].map(GuestAddr);
        let (features, report) = (features & self.features(), self.device.disk.report.clone());
        let eventfd = |fd: Option<_>| fd.map(EventFd::new).transpose().map_err(io::Error::other);
        let start = QueueStart {
            device: self.device.clone(),
            report: report.clone(),
            group: self.group.clone(),
            index,
            features,
            config: QueueConfig::new(queue.size(), Areas::new(table, available, used), features),
            memory: MemoryMap::try_from(&memory)?,
            kick: eventfd(kick)?,
            call: eventfd(call)?,
            error: None,
        };
        let claim = self.device.bdev.claim_writing();
        let running = Some(Worker::spawn(local, start)?);
        report.set_features(features);
        let size = queue.size();
        report.queue_started(QueueStatus { index, size, packed: false, cpu: None, error: None });
        Ok(ServedQueue { queue, guard: Guard { running, report, index, _claim: claim } })
    }

    /// The queues that are served, and why any has stopped.
    pub fn status(&self) -> DeviceStatus {
        let status = self.device.disk.report.status();
        DeviceStatus { connected: !status.queues.is_empty(), ..status }
    }

    /// The disk's counters.
    pub fn stats(&self) -> DiskStats {
        self.device.disk.meter.stats()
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
    /// Keeps a migratable file this process's to write.
    _claim: Option<WriteClaim>,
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

impl fmt::Debug for InProcessBlk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InProcessBlk").field("bdev", &self.device.bdev).finish_non_exhaustive()
    }
}

impl fmt::Debug for ServedQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServedQueue").field("index", &self.guard.index).finish_non_exhaustive()
    }
}
