//! A NIC inside a rust-vmm VMM.

use std::io;
use std::sync::Arc;

use executor::Local;
use virtio_bindings::virtio_net::{VIRTIO_NET_F_GUEST_ANNOUNCE, VIRTIO_NET_F_MAC, VIRTIO_NET_F_MQ};
use vswitch::Port;

use super::Nic;
use super::device::NetDevice;
use crate::device::Device;
use crate::in_process::{Adapter, QueueSetup, ServedQueue};
use crate::report::Report;
use crate::{DeviceStatus, ServeError};

/// The features that need a control queue, which is the VMM's.
const NEED_CONTROL_QUEUE: u64 = 1 << VIRTIO_NET_F_MQ | 1 << VIRTIO_NET_F_GUEST_ANNOUNCE;

impl Nic {
    /// The address that an [in-process](Self::in_process) NIC shows its driver, which otherwise
    /// makes one up. A vhost-user VMM gives its guest the address itself.
    pub fn mac(self, mac: [u8; 6]) -> Self {
        Self { mac: Some(mac), ..self }
    }

    /// Makes a device for a VMM that has its own virtio transport. `name` identifies it in the log.
    pub fn in_process(self, name: &str) -> Result<InProcessNic, ServeError> {
        let has_mac = u64::from(self.mac.is_some()) << VIRTIO_NET_F_MAC;
        let device = self.device()?;
        let features = device.features() & !NEED_CONTROL_QUEUE | has_mac;
        Ok(InProcessNic(Adapter::new(device, Arc::new(Report::new(name)), features)))
    }
}

/// A virtio-net device whose transport is the VMM's. Clones are the same device, and dropping the
/// last removes its port from the switch.
///
/// Even queues receive and odd queues transmit. The device has no control queue, so a driver uses
/// one pair. A VMM that serves a control queue itself can also offer `VIRTIO_NET_F_MQ`, and start
/// more pairs.
///
/// Its configuration space is read-only, so a snapshot or a reset needs nothing of it but that its
/// queues are stopped. It marks no dirty pages.
#[derive(Clone, Debug)]
pub struct InProcessNic(Arc<Adapter<NetDevice>>);

impl InProcessNic {
    /// The feature bits to offer the driver.
    pub fn features(&self) -> u64 {
        self.0.features()
    }

    /// The most queues that can be started, which is two for each pair.
    pub fn num_queues(&self) -> u16 {
        self.0.device.max_queues()
    }

    /// Reads the configuration space at `offset`. Bytes beyond its end are zeros. The space has the
    /// port's link state and MTU, so a VMM that changes those raises a configuration interrupt.
    pub fn read_config(&self, offset: usize, bytes: &mut [u8]) {
        self.0.read_config(offset, bytes);
    }

    /// Serves a queue, from the used index in its ring on. `local`'s executor polls a transmit
    /// queue. A receive queue needs no kick: the thread that sends it a frame fills it.
    ///
    /// The queue holds on to the memory as it is now. To change that, stop it and start it again.
    pub fn start(&self, local: &Local, setup: QueueSetup) -> io::Result<ServedQueue> {
        self.0.start(local, setup)
    }

    /// The NIC's port, for settings and counters.
    pub fn port(&self) -> &Port {
        &self.0.device.0.port
    }

    /// The queues that are served, and why any has stopped.
    pub fn status(&self) -> DeviceStatus {
        self.0.status()
    }
}
