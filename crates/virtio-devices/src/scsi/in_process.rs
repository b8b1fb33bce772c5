//! A SCSI controller inside a rust-vmm VMM.

use std::io;
use std::sync::Arc;

use executor::Local;
use futures_channel::oneshot;

use super::controller::Controller;
use super::device::ScsiDevice;
use super::lun::Unit;
use super::{Lun, LunAddress, Scsi, ScsiError};
use crate::device::Device;
use crate::in_process::{Adapter, QueueSetup, ServedQueue};
use crate::{DeviceStatus, DiskStats, Limit};

impl Scsi {
    /// Makes a device for a VMM that has its own virtio transport. `name` identifies it in the log.
    pub fn in_process(self, name: &str) -> Result<InProcessScsi, ScsiError> {
        let device = self.device(name)?;
        let (report, features) = (device.controller.report.clone(), device.features());
        Ok(InProcessScsi(Adapter::new(device, report, features)))
    }
}

/// A virtio-scsi controller whose transport is the VMM's. Clones are the same device.
///
/// Queue 0 is the control queue, queue 1 the event queue, and the request queues follow. They may
/// run on different executors. Start them in that order. The device marks no dirty pages.
#[derive(Clone, Debug)]
pub struct InProcessScsi(Arc<Adapter<ScsiDevice>>);

impl InProcessScsi {
    /// The feature bits to offer the driver.
    pub fn features(&self) -> u64 {
        self.0.features()
    }

    /// The most queues that the driver may set up, with the control and event queues.
    pub fn num_queues(&self) -> u16 {
        self.0.device.max_queues()
    }

    /// Reads the configuration space at `offset`. Bytes beyond its end are zeros.
    ///
    /// The space is read-only. Drivers write only the sizes that it has already, so the VMM can
    /// ignore their writes.
    pub fn read_config(&self, offset: usize, bytes: &mut [u8]) {
        self.0.read_config(offset, bytes);
    }

    /// Has `local`'s executor serve a queue, from the used index in its ring on.
    ///
    /// The queue holds on to the memory as it is now. To change that, stop it and start it again.
    pub fn start(&self, local: &Local, setup: QueueSetup) -> io::Result<ServedQueue> {
        self.0.start(local, setup)
    }

    /// Forgets the driver's settings and pending events. Call this when the driver resets the
    /// device, once the queues have stopped.
    pub fn reset(&self) {
        self.0.device.reset();
    }

    /// What the driver has set on the LUNs, such as their cache modes, for a snapshot. Take it once
    /// the queues have stopped.
    pub fn save_state(&self) -> u64 {
        self.0.device.driver_state()
    }

    /// Takes up a [saved state](Self::save_state), before the queues start. Without one, a driver
    /// that has run before gets no write cache, and a unit attention that says so.
    pub fn restore_state(&self, state: u64) {
        self.0.device.set_driver_state(state);
    }

    /// Adds a LUN, and tells the guest.
    pub fn add_lun(&self, address: LunAddress, lun: Lun) -> Result<(), ScsiError> {
        self.controller().add(Unit::new(address, lun, &self.0.report)?)
    }

    /// Tells the guest that a LUN is gone, completes its commands, flushes it and lets go of its bdev.
    ///
    /// The work is a task on `local`, which goes on if the future is dropped. That executor and
    /// those of the request queues must keep turning meanwhile.
    pub fn remove_lun(
        &self,
        local: &Local,
        address: LunAddress,
    ) -> impl Future<Output = Result<(), ScsiError>> + use<> {
        let (controller, executor) = (self.controller().clone(), local.clone());
        let removal = async move {
            let unit = controller.remove(address).await.ok_or(ScsiError::Vacant(address))?;
            unit.last_flush(&executor, &controller.report).await
        };
        let (reply, removed) = oneshot::channel();
        local.spawn(async move { _ = reply.send(removal.await) });
        let stopped = move |_| ScsiError::Flush(address, io::Error::other("its executor is gone"));
        async move { removed.await.map_err(stopped)? }
    }

    /// Replaces the rates that the guest may not exceed on a LUN, also for waiting commands.
    pub fn set_limits(&self, address: LunAddress, limits: &[Limit]) -> Result<(), ScsiError> {
        self.controller().set_limits(address, limits)
    }

    /// Tells the guest the new size of each LUN whose bdev has grown.
    pub fn refresh(&self) {
        self.controller().refresh();
    }

    /// The queues that are served, and why any has stopped.
    pub fn status(&self) -> DeviceStatus {
        self.0.status()
    }

    /// The counters of the LUN at `address`, if there is one.
    pub fn stats(&self, address: LunAddress) -> Option<DiskStats> {
        self.controller().unit(address).map(|unit| unit.stats())
    }

    fn controller(&self) -> &Arc<Controller> {
        &self.0.device.controller
    }
}
