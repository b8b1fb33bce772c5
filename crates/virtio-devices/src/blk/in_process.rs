//! A disk inside a rust-vmm VMM.

use std::io;
use std::sync::Arc;

use executor::Local;
use virtio_bindings::virtio_blk::VIRTIO_BLK_F_CONFIG_WCE;

use super::device::BlkDevice;
use super::{Blk, ServeError};
use crate::device::Device;
use crate::in_process::{Adapter, QueueSetup, ServedQueue};
use crate::{DeviceStatus, DiskStats};

impl Blk {
    /// Makes a device for a VMM that has its own virtio transport. `name` identifies it in the log.
    pub fn in_process(self, name: &str) -> Result<InProcessBlk, ServeError> {
        let device = self.device(name)?;
        let features = device.features() & !(1 << VIRTIO_BLK_F_CONFIG_WCE);
        let report = device.disk.report.clone();
        Ok(InProcessBlk(Adapter::new(device, report, features)))
    }
}

/// A virtio-blk device whose transport is the VMM's. Clones are the same device.
///
/// Its configuration space is read-only, so a snapshot or a reset needs nothing of it but that its
/// queues are stopped. It marks no dirty pages.
#[derive(Clone, Debug)]
pub struct InProcessBlk(pub(super) Arc<Adapter<BlkDevice>>);

impl InProcessBlk {
    /// The feature bits to offer the driver.
    pub fn features(&self) -> u64 {
        self.0.features()
    }

    /// The most queues that the driver may set up.
    pub fn num_queues(&self) -> u16 {
        self.0.device.max_queues()
    }

    /// Reads the configuration space at `offset`. Bytes beyond its end are zeros.
    pub fn read_config(&self, offset: usize, bytes: &mut [u8]) {
        self.0.read_config(offset, bytes);
    }

    /// Has `local`'s executor serve a queue, from the used index in its ring on.
    ///
    /// The queue holds on to the memory as it is now. To change that, stop it and start it again.
    pub fn start(&self, local: &Local, setup: QueueSetup) -> io::Result<ServedQueue> {
        self.0.start(local, setup)
    }

    /// The queues that are served, and why any has stopped.
    pub fn status(&self) -> DeviceStatus {
        self.0.status()
    }

    /// The disk's counters.
    pub fn stats(&self) -> DiskStats {
        self.0.device.disk.meter.stats()
    }
}
