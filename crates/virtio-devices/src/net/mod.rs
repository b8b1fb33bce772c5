//! vhost-user-net: a switch's port as a guest's NIC, or on one of the host's interfaces.

mod device;
mod host;
#[cfg(feature = "virtio-queue")]
pub(crate) mod in_process;
mod poller;

use std::sync::Arc;

use vswitch::{MAX_QUEUES, Port};

pub use host::{HostPort, HostStatus};

use crate::report::Report;
use crate::vhost_user::Server;
use crate::{Cores, DeviceStatus, Endpoint, ServeError};
use device::NetDevice;

/// A virtio-net NIC that is not served yet.
///
/// ```
/// use std::os::unix::net::UnixListener;
///
/// use virtio_devices::{Cores, Endpoint, Nic};
/// use vswitch::{PortConfig, Switch, SwitchConfig};
///
/// let cores = Cores::start(&executor::allowed_cpus()?[..1], Default::default())?;
/// let switch = Switch::new(SwitchConfig::new())?;
/// let port = switch.add_port("vm1", PortConfig::new().vlan(10))?;
///
/// let dir = tempfile::tempdir()?;
/// let socket = Endpoint::Listen(UnixListener::bind(dir.path().join("eth0.sock"))?);
/// let server = Nic::new(port).serve("vm1", &cores, socket)?;
/// assert!(!server.port().is_attached());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Nic {
    port: Port,
    queue_pairs: u16,
    offloads: bool,
    config_space: bool,
    mac: Option<[u8; 6]>,
}

impl Nic {
    /// A NIC with up to 64 queue pairs, and offloads.
    pub fn new(port: Port) -> Self {
        Self { port, queue_pairs: MAX_QUEUES, offloads: true, config_space: false, mac: None }
    }

    /// The most queue pairs that a VMM may use.
    pub fn queue_pairs(self, queue_pairs: u16) -> Self {
        Self { queue_pairs, ..self }
    }

    /// Whether to offer checksum offload and TSO.
    pub fn offloads(self, offloads: bool) -> Self {
        Self { offloads, ..self }
    }

    /// Offers the configuration space, with the link's state and the MTU, and tells of its changes.
    /// QEMU keeps its own, and complains of a back end that offers one.
    pub fn config_space(self, config_space: bool) -> Self {
        Self { config_space, ..self }
    }

    /// Serves the NIC at `endpoint`. `name` identifies it in the log.
    pub fn serve(
        self,
        name: &str,
        cores: &Cores,
        endpoint: Endpoint,
    ) -> Result<NicServer, ServeError> {
        let (device, report) = (Arc::new(self.device()?), Arc::new(Report::new(name)));
        let server = Server::start(device.clone(), report.clone(), cores, endpoint)
            .map_err(ServeError::Socket)?;
        Ok(NicServer { server, device, report, _cores: cores.clone() })
    }

    fn device(self) -> Result<NetDevice, ServeError> {
        match self.queue_pairs {
            1..=MAX_QUEUES => Ok(NetDevice(self)),
            pairs => Err(ServeError::QueuePairs(pairs)),
        }
    }
}

/// A NIC that is being served. Dropping it hangs up and removes the port, and blocks until then, so
/// it must not be dropped on one of the [`Cores`]' own threads.
#[derive(Debug)]
pub struct NicServer {
    server: Server,
    device: Arc<NetDevice>,
    report: Arc<Report>,
    _cores: Cores,
}

impl NicServer {
    /// The NIC's port, for settings and counters.
    pub fn port(&self) -> &Port {
        &self.device.0.port
    }

    /// Whether a VMM is attached, and the state of each queue.
    pub fn status(&self) -> DeviceStatus {
        self.report.status()
    }

    /// Moves the device's queues to the cores on `cpus`, and keeps them there. If no core is on those
    /// CPUs, the queues may use any, as they do at first.
    pub fn set_cpus(&self, cpus: &[usize]) {
        self.server.handle.set_cpus(cpus);
    }

    /// Tells the guest of a change to the port's link or MTU, if it has our configuration space.
    pub fn refresh(&self) {
        self.server.config_changed();
    }
}

impl Drop for NicServer {
    fn drop(&mut self) {
        self.server.stop();
    }
}
