//! vhost-user-blk: a bdev as a guest's disk.

#[cfg(feature = "vhost-user-backend")]
pub(crate) mod backend;
mod decode;
mod device;
mod handler;
#[cfg(feature = "virtio-queue")]
pub(crate) mod in_process;
mod wire;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bdev::{Bdev, OnError};

use crate::disk::GuestMeter;
use crate::report::Report;
use crate::vhost_user::Server;
use crate::{Cores, DeviceStatus, DiskStats, Endpoint, Limit, ServeError, disk};
use device::{BlkDevice, Disk};
pub(crate) use wire::ID_BYTES;

/// QEMU asks for a queue for each vCPU, and fails if there are fewer. Unused ones cost nothing.
const DEFAULT_QUEUES: u16 = 64;

/// vhost-user numbers a ring's descriptors with eight bits.
pub(crate) const MAX_QUEUES: u16 = 256;

/// A virtio-blk disk that is not served yet.
#[derive(Clone, Debug)]
#[must_use]
pub struct Blk {
    bdev: Arc<dyn Bdev>,
    queues: u16,
    serial: String,
    read_only: bool,
    write_cache: bool,
    limits: Vec<Limit>,
    on_error: OnError,
    verify_disk: bool,
}

impl Blk {
    /// A disk with up to 64 queues, a write cache and an empty serial number.
    pub fn new(bdev: Arc<dyn Bdev>) -> Self {
        Self {
            bdev,
            queues: DEFAULT_QUEUES,
            serial: String::new(),
            read_only: false,
            write_cache: true,
            limits: Vec::new(),
            on_error: OnError::Wait,
            verify_disk: true,
        }
    }

    /// The most queues that a VMM may use.
    pub fn queues(self, queues: u16) -> Self {
        Self { queues, ..self }
    }

    /// The serial number: up to 20 printable ASCII characters.
    pub fn serial(self, serial: &str) -> Self {
        Self { serial: serial.into(), ..self }
    }

    /// Refuses the guest's writes. A disk on a read-only bdev always does.
    pub fn read_only(self, read_only: bool) -> Self {
        Self { read_only, ..self }
    }

    /// Whether writes need a flush to be durable, until the guest chooses otherwise.
    pub fn write_cache(self, write_cache: bool) -> Self {
        Self { write_cache, ..self }
    }

    /// The rates that the guest may not exceed.
    pub fn limits(self, limits: &[Limit]) -> Self {
        Self { limits: limits.into(), ..self }
    }

    /// What becomes of requests while the storage is full or out of reach. By default they wait.
    pub fn on_error(self, on_error: OnError) -> Self {
        Self { on_error, ..self }
    }

    /// Whether a guest that reconnects, or arrives by migration or restore, is served only if this
    /// is the disk that it had. By default it is: see [`Refusal`](crate::Refusal).
    pub fn verify_disk(self, verify_disk: bool) -> Self {
        Self { verify_disk, ..self }
    }

    /// Serves the disk at `endpoint`. `name` identifies it in the log.
    pub fn serve(
        self,
        name: &str,
        cores: &Cores,
        endpoint: Endpoint,
    ) -> Result<BlkServer, ServeError> {
        let device = self.device(name)?;
        let (disk, bdev) = (device.disk.clone(), device.bdev.clone());
        let size = bdev.info().size().into();
        let server = Server::start(Arc::new(device), disk.report.clone(), cores, endpoint)
            .map_err(ServeError::Socket)?;
        Ok(BlkServer { server, disk, bdev, size, cores: cores.clone() })
    }

    fn device(self, name: &str) -> Result<BlkDevice, ServeError> {
        if !(1..=MAX_QUEUES).contains(&self.queues) {
            return Err(ServeError::Queues(self.queues));
        }
        let mut serial = [0; ID_BYTES];
        let is_printable = self.serial.bytes().all(|byte| (b' '..=b'~').contains(&byte));
        match serial.get_mut(..self.serial.len()) {
            Some(start) if is_printable => start.copy_from_slice(self.serial.as_bytes()),
            _ => return Err(ServeError::Serial(self.serial)),
        }

        let report = Arc::new(Report::new(name));
        let disk = Arc::new(Disk {
            serial,
            read_only: self.read_only || self.bdev.info().read_only(),
            write_cache: self.write_cache,
            cache_mode: 0.into(),
            meter: GuestMeter::new(disk::policy(self.on_error, &report, String::new())),
            coalescing: Default::default(),
            report,
        });
        disk.meter.set_limits(&self.limits);
        disk.meter.set_verified(self.verify_disk);
        Ok(BlkDevice { bdev: self.bdev, queues: self.queues, disk })
    }
}

/// A disk that is being served. Dropping it [stops](Self::stop) it.
#[derive(Debug)]
pub struct BlkServer {
    server: Server,
    disk: Arc<Disk>,
    bdev: Arc<dyn Bdev>,
    /// The size that the guest was last told of.
    size: AtomicU64,
    cores: Cores,
}

impl BlkServer {
    /// Whether a VMM is attached, and the state of each queue.
    pub fn status(&self) -> DeviceStatus {
        self.disk.report.status()
    }

    /// The disk's counters.
    pub fn stats(&self) -> DiskStats {
        self.disk.meter.stats()
    }

    /// Replaces the rates that the guest may not exceed, also for requests that are waiting.
    pub fn set_limits(&self, limits: &[Limit]) {
        self.disk.meter.set_limits(limits);
    }

    /// Changes what becomes of requests while the storage is full or out of reach, also of those
    /// that are held.
    pub fn set_on_error(&self, on_error: OnError) {
        if self.disk.meter.policy().set(on_error) != on_error {
            self.server.restart_queues();
        }
    }

    /// Changes [`Blk::verify_disk`]. Turning it off serves a guest that is refused.
    pub fn set_verify_disk(&self, verify_disk: bool) {
        self.disk.meter.set_verified(verify_disk);
    }

    /// Keeps each queue's interrupts at least `interval` apart, up to a second. It starts as zero.
    pub fn set_interrupt_interval(&self, interval: Duration) {
        self.disk.coalescing.set(interval);
    }

    /// Moves the device's queues to the cores on `cpus`, and keeps them there. If no core is on those
    /// CPUs, the queues may use any, as they do at first.
    pub fn set_cpus(&self, cpus: &[usize]) {
        self.server.handle.set_cpus(cpus);
    }

    /// Tells the guest of its disk's new size, if the bdev has grown.
    pub fn refresh(&self) {
        let size = self.bdev.info().size();
        if self.size.swap(size, Relaxed) != size {
            self.server.config_changed();
        }
    }

    /// Completes the requests in flight, hangs up, flushes, and lets go of the bdev. Requests that
    /// are held go back into their rings.
    ///
    /// This blocks, so it must not be called on one of the [`Cores`]' own threads.
    pub fn stop(mut self) -> io::Result<()> {
        self.shut_down()
    }

    fn shut_down(&mut self) -> io::Result<()> {
        if !self.server.stop() || self.disk.read_only {
            return Ok(());
        }
        let (bdev, report) = (self.bdev.clone(), self.disk.report.clone());
        disk::on_control_thread(&self.cores, async move |local| {
            disk::last_flush(&local, &*bdev, &report).await
        })?
    }
}

impl Drop for BlkServer {
    fn drop(&mut self) {
        if let Err(error) = self.shut_down() {
            self.disk.report.error(format_args!("the last flush failed: {error}"));
        }
    }
}
