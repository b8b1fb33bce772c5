//! What a kind of virtio device gives the vhost-user server and the queue workers.

use std::io;

use bdev::Opening;
use executor::Local;
use vhost::vhost_user::message::VhostUserProtocolFeatures as Protocol;
use virtq::{ChainId, InflightRegion, Queue};

use crate::disk::GuestDisk;
use crate::interrupts::Coalescing;
use crate::running::Running;
use crate::worker::{QueueStart, Worker};

/// A virtio device, apart from its transport.
pub(crate) trait Device: Send + Sync + 'static {
    /// The name of the device's kind in a handover.
    fn kind(&self) -> &'static str;

    /// The feature bits of the device's own kind. The server adds those of rings and transport.
    fn features(&self) -> u64;

    /// The rings' feature bits that the device does not offer.
    fn withheld_features(&self) -> u64 {
        0
    }

    /// The protocol features that not every kind of device has. QEMU warns of `CONFIG` where it
    /// has a configuration space of its own.
    fn protocol_features(&self) -> Protocol {
        Protocol::CONFIG | Protocol::INFLIGHT_SHMFD | Protocol::CONFIGURE_MEM_SLOTS
    }

    fn max_queues(&self) -> u16;

    /// The most chains that a queue has in flight. The rest wait in the ring.
    fn depth(&self, _index: u16) -> u16 {
        256
    }

    /// Whether a queue has work only now and then, and so is no load on its core.
    fn is_light(&self, _index: u16) -> bool {
        false
    }

    /// See [`bdev::Bdev::is_near`].
    fn is_near(&self, _node: u32) -> bool {
        true
    }

    /// The disks on which the device stores its guest's data.
    fn disks(&self) -> Vec<GuestDisk> {
        Vec::new()
    }

    /// The whole configuration space.
    fn read_config(&self) -> Vec<u8>;

    /// Returns false if those bytes are not the driver's to write.
    fn write_config(&self, offset: usize, bytes: &[u8]) -> bool;

    /// What the driver has configured and a front end does not repeat when it reconnects.
    /// 0 means that nothing is known, which is how each connection starts.
    fn driver_state(&self) -> u64;

    fn set_driver_state(&self, state: u64);

    /// The driver's state on a machine that has just been switched on.
    fn initial_driver_state(&self) -> u64;

    /// Called after each message, and with `None` at the end of a connection. A device whose
    /// driver's state also changes between messages holds on to the log.
    fn save_driver_state(&self, log: Option<&InflightRegion>) {
        log.inspect(|log| log.set_device_state(self.driver_state()));
    }

    /// The front end has said where a ring goes on, which is at its start if it `is_new`.
    fn ring_starts(&self, _index: u32, _is_new: bool) {}

    /// The driver has reset the device, whose queues have stopped.
    fn reset(&self) {}

    /// The least time between a queue's interrupts.
    fn coalescing(&self) -> Coalescing {
        Coalescing::default()
    }

    /// A NIC's guest has arrived by migration. Returns false if this is no NIC.
    fn announce(&self, _mac: [u8; 6]) -> bool {
        false
    }

    /// The largest MTU that a NIC's guest may be told.
    fn max_mtu(&self) -> Option<u16> {
        None
    }

    /// Whether adding a region that is there, or removing one that is not, is no mistake.
    fn tolerates_duplicate_regions(&self) -> bool {
        false
    }

    /// Whether a queue needs a core of its own. One that does not is filled by other queues' cores.
    /// It may be started while it runs, and then takes over from where it has got to.
    fn is_polled(&self, _index: u16) -> bool {
        true
    }

    /// Called on `core` for a queue that is polled.
    fn start_queue(&self, start: QueueStart, core: Option<&Local>) -> io::Result<Running> {
        Worker::spawn(core.ok_or(io::ErrorKind::Unsupported)?, start)
    }

    /// Called by a [`Worker`], on the core that will serve the queue.
    fn open_queue(
        &self,
        _index: u16,
        _features: u64,
        _opening: &Opening<'_>,
    ) -> io::Result<Box<dyn Handler>> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// Serves one queue's requests, on one core.
pub(crate) trait Handler {
    /// Starts the chains just popped, and completes those that are done.
    /// Returns whether it completed any.
    fn serve(&mut self, queue: &mut Queue, popped: &[ChainId]) -> bool;

    /// Whether chains may be popped now. If not, the handler has the queue woken when they may.
    fn is_open(&mut self) -> bool {
        true
    }

    /// The most chains that the handler can take now. If none, it wakes the queue when it can take
    /// more.
    fn budget(&self) -> usize {
        usize::MAX
    }

    /// Called once, when the queue starts to drain: see [`bdev::Channel::hurry`]. A request that
    /// this cuts short is to be [left](Queue::leave) to whoever serves the ring next.
    fn begin_drain(&mut self) {}

    /// Called at the end of the drain, with the chains that will be popped again.
    fn were_put_back(&mut self, _queue: &Queue, _chains: &[ChainId]) {}
}
