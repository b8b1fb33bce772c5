//! vhost-user-scsi: bdevs as the LUNs of a guest's SCSI controller.
//!
//! `command` is the SCSI disk, as pure functions. `request`, `control` and `events` serve the three
//! kinds of queue, which meet in the `controller` and reach one another through `mailbox`.

mod command;
mod control;
mod controller;
mod device;
mod events;
#[cfg(feature = "virtio-queue")]
pub(crate) mod in_process;
mod lun;
mod mailbox;
mod range_lock;
mod request;
mod saved_state;
mod wire;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bdev::OnError;
use futures_lite::future::block_on;

pub use lun::{Lun, LunAddress};

use crate::vhost_user::Server;
use crate::{Cores, DeviceStatus, DiskStats, Endpoint, Limit, disk};
use controller::Controller;
use device::ScsiDevice;
use lun::{MAX_SERIAL, Unit};

/// QEMU asks for a request queue for each vCPU. Unused ones cost nothing.
const DEFAULT_QUEUES: u16 = 64;

/// vhost-user has numbers for 256 rings.
const MAX_QUEUES: u16 = 256 - wire::FIXED_QUEUES;

/// Why a controller cannot be served or changed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ScsiError {
    /// The number of request queues is out of range.
    #[error("a SCSI controller has 1 to {MAX_QUEUES} request queues, not {0}")]
    Queues(u16),
    /// The serial number cannot be given to a guest.
    #[error("the serial {0:?} is not 1 to {MAX_SERIAL} printable ASCII characters")]
    Serial(String),
    /// The LUN at this address has the serial number already.
    #[error("LUN {1} has the serial {0:?} already; give each LUN its own")]
    SameSerial(String, LunAddress),
    /// There is a LUN at the address.
    #[error("there is a LUN at {0} already; remove it, or choose another address")]
    Occupied(LunAddress),
    /// There is no LUN at the address.
    #[error("there is no LUN at {0}")]
    Vacant(LunAddress),
    /// The LUN is gone, but what was written to it may not be durable.
    #[error("the last flush of LUN {0} failed: {1}")]
    Flush(LunAddress, io::Error),
    /// The socket cannot be watched.
    #[error("cannot watch the socket: {0}")]
    Socket(io::Error),
}

/// A virtio-scsi controller that is not served yet.
///
/// ```
/// use std::os::unix::net::UnixListener;
/// use std::sync::Arc;
///
/// use bdev::{BlockSize, Ram};
/// use executor::PollMode;
/// use virtio_devices::{Cores, Endpoint, Lun, LunAddress, Scsi};
///
/// let cores = Cores::start(&executor::allowed_cpus()?[..1], PollMode::Adaptive)?;
/// let disk = |serial| Ram::new(64 << 20, BlockSize::B512).map(|ram| Lun::new(Arc::new(ram), serial));
/// let [first, second] = [0, 1].map(|lun| LunAddress::new(0, lun).unwrap());
///
/// let dir = tempfile::tempdir()?;
/// let socket = Endpoint::Listen(UnixListener::bind(dir.path().join("scsi.sock"))?);
/// let server = Scsi::new().lun(first, disk("root")?).serve("scsi0", &cores, socket)?;
///
/// // A running guest is told of both.
/// server.add_lun(second, disk("scratch")?)?;
/// server.remove_lun(first)?;
/// server.stop()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Scsi {
    queues: u16,
    luns: Vec<(LunAddress, Lun)>,
}

impl Scsi {
    /// A controller with up to 64 request queues, and no LUNs.
    pub fn new() -> Self {
        Self { queues: DEFAULT_QUEUES, luns: Vec::new() }
    }

    /// The most request queues that a VMM may use.
    pub fn queues(self, queues: u16) -> Self {
        Self { queues, ..self }
    }

    /// Adds a LUN. One that a guest already uses belongs here rather than in
    /// [`add_lun`](ScsiServer::add_lun), since the guest's VMM may reconnect at once.
    pub fn lun(mut self, address: LunAddress, lun: Lun) -> Self {
        self.luns.push((address, lun));
        self
    }

    /// Serves the controller at `endpoint`. `name` identifies it in the log.
    pub fn serve(
        self,
        name: &str,
        cores: &Cores,
        endpoint: Endpoint,
    ) -> Result<ScsiServer, ScsiError> {
        let device = self.device(name)?;
        let controller = device.controller.clone();
        let server = Server::start(Arc::new(device), controller.report.clone(), cores, endpoint)
            .map_err(ScsiError::Socket)?;
        Ok(ScsiServer { server, controller, cores: cores.clone() })
    }

    fn device(self, name: &str) -> Result<ScsiDevice, ScsiError> {
        if !(1..=MAX_QUEUES).contains(&self.queues) {
            return Err(ScsiError::Queues(self.queues));
        }
        let controller = Arc::new(Controller::new(name));
        for (address, lun) in self.luns {
            controller.add(Unit::new(address, lun, &controller.report)?)?;
        }
        Ok(ScsiDevice { controller, request_queues: self.queues })
    }
}

impl Default for Scsi {
    fn default() -> Self {
        Self::new()
    }
}

/// A controller that is being served. Dropping it [stops](Self::stop) it.
#[derive(Debug)]
pub struct ScsiServer {
    server: Server,
    controller: Arc<Controller>,
    cores: Cores,
}

impl ScsiServer {
    /// Whether a VMM is attached, and the state of each queue. The request queues are those from 2 on.
    pub fn status(&self) -> DeviceStatus {
        self.controller.report.status()
    }

    /// The counters of the LUN at `address`, if there is one.
    pub fn stats(&self, address: LunAddress) -> Option<DiskStats> {
        self.controller.unit(address).map(|unit| unit.stats())
    }

    /// Adds a LUN, and tells the guest.
    pub fn add_lun(&self, address: LunAddress, lun: Lun) -> Result<(), ScsiError> {
        let unit = Unit::new(address, lun, &self.controller.report)?;
        unit.disk().plug_in();
        self.controller.add(unit)?;
        self.server.disks_changed();
        Ok(())
    }

    /// Tells the guest that a LUN is gone, completes its commands, flushes it and lets go of its
    /// bdev. The other LUNs do not pause.
    ///
    /// This blocks, so it must not be called on one of the [`Cores`]' own threads.
    pub fn remove_lun(&self, address: LunAddress) -> Result<(), ScsiError> {
        let unit = block_on(self.controller.remove(address)).ok_or(ScsiError::Vacant(address))?;
        self.server.disks_changed();
        self.release(unit)
    }

    /// Replaces the rates that the guest may not exceed on a LUN, also for waiting commands.
    pub fn set_limits(&self, address: LunAddress, limits: &[Limit]) -> Result<(), ScsiError> {
        self.controller.set_limits(address, limits)
    }

    /// Changes what becomes of a LUN's commands while its storage is full or out of reach, also of
    /// those that are held.
    pub fn set_on_error(&self, address: LunAddress, on_error: OnError) -> Result<(), ScsiError> {
        let unit = self.controller.unit(address).ok_or(ScsiError::Vacant(address))?;
        if unit.meter.policy().set(on_error) != on_error {
            self.server.restart_queues();
        }
        Ok(())
    }

    /// Changes a LUN's [`verify_disk`](Lun::verify_disk). Turning it off serves a guest that is refused.
    pub fn set_verify_disk(&self, address: LunAddress, verify_disk: bool) -> Result<(), ScsiError> {
        let unit = self.controller.unit(address).ok_or(ScsiError::Vacant(address))?;
        unit.meter.set_verified(verify_disk);
        Ok(())
    }

    /// Keeps each queue's interrupts at least `interval` apart, up to a second. It starts as zero.
    pub fn set_interrupt_interval(&self, interval: Duration) {
        self.controller.coalescing.set(interval);
    }

    /// Moves the device's queues to the cores on `cpus`, and keeps them there. If no core is on those
    /// CPUs, the queues may use any, as they do at first.
    pub fn set_cpus(&self, cpus: &[usize]) {
        self.server.handle.set_cpus(cpus);
    }

    /// Tells the guest the new size of each LUN whose bdev has grown.
    pub fn refresh(&self) {
        self.controller.refresh();
    }

    /// Completes the commands in flight, hangs up, flushes every LUN, and lets go of their bdevs.
    /// Commands that are held go back into their rings.
    ///
    /// This blocks, so it must not be called on one of the [`Cores`]' own threads.
    pub fn stop(mut self) -> Result<(), ScsiError> {
        self.shut_down()
    }

    fn shut_down(&mut self) -> Result<(), ScsiError> {
        self.server.stop();
        self.controller.remove_all().map(|unit| self.release(unit)).fold(Ok(()), Result::and)
    }

    fn release(&self, unit: Arc<Unit>) -> Result<(), ScsiError> {
        let (address, report) = (unit.address, self.controller.report.clone());
        disk::on_control_thread(&self.cores, async move |local| {
            unit.last_flush(&local, &report).await
        })
        .map_err(|cause| ScsiError::Flush(address, cause))?
    }
}

impl Drop for ScsiServer {
    fn drop(&mut self) {
        if let Err(error) = self.shut_down() {
            self.controller.report.error(error);
        }
    }
}
