//! The virtio-net device (virtio 1.2, 5.1). Its control queue and its address are the VMM's.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use executor::Local;
use vhost::vhost_user::message::VhostUserProtocolFeatures as Protocol;
use virtio_bindings::virtio_net as net;
use virtq::{QueueConfig, RingError};
use vswitch::RxPoller;
use vswitch::virtio::{self, Receive, Transmit, Transport};
use zerocopy::little_endian::U16;
use zerocopy::{Immutable, IntoBytes};

use super::Nic;
use super::poller::Stoppable;
use crate::device::Device;
use crate::report::Report;
use crate::running::Running;
use crate::vhost_user::EventFd;
use crate::worker::QueueStart;

/// The features to offer. QEMU does the work of the last two itself, but only for a back end that
/// offers them.
const FEATURES: u64 = virtio::FEATURES
    | 1 << net::VIRTIO_NET_F_MQ
    | 1 << net::VIRTIO_NET_F_STATUS
    | 1 << net::VIRTIO_NET_F_MTU
    | 1 << net::VIRTIO_NET_F_GUEST_ANNOUNCE;

/// The configuration space (5.1.4).
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Config {
    mac: [u8; 6],
    status: U16,
    max_virtqueue_pairs: U16,
    mtu: U16,
}

const STATUS_LINK_UP: u16 = 1;

#[derive(Debug)]
pub(super) struct NetDevice(pub(super) Nic);

impl Device for NetDevice {
    fn kind(&self) -> &'static str {
        "port"
    }

    fn features(&self) -> u64 {
        if self.0.offloads { FEATURES } else { FEATURES & !virtio::OFFLOAD_FEATURES }
    }

    fn protocol_features(&self) -> Protocol {
        let config = if self.0.config_space { Protocol::CONFIG } else { Protocol::empty() };
        Protocol::RARP | Protocol::MTU | Protocol::CONFIGURE_MEM_SLOTS | config
    }

    /// QEMU 7 adds and removes each region once for every queue pair.
    fn tolerates_duplicate_regions(&self) -> bool {
        true
    }

    fn max_queues(&self) -> u16 {
        2 * self.0.queue_pairs
    }

    fn read_config(&self) -> Vec<u8> {
        let config = Config {
            mac: self.0.mac.unwrap_or_default(),
            status: if self.0.port.is_up() { STATUS_LINK_UP } else { 0 }.into(),
            max_virtqueue_pairs: self.0.queue_pairs.into(),
            mtu: self.0.port.mtu().into(),
        };
        config.as_bytes().into()
    }

    fn write_config(&self, _: usize, _: &[u8]) -> bool {
        false
    }

    fn driver_state(&self) -> u64 {
        0
    }

    fn set_driver_state(&self, _: u64) {}

    fn initial_driver_state(&self) -> u64 {
        0
    }

    fn announce(&self, mac: [u8; 6]) -> bool {
        self.0.port.announce(mac.into());
        true
    }

    fn max_mtu(&self) -> Option<u16> {
        Some(self.0.port.mtu())
    }

    /// Each pair's receive queue comes first (5.1.2).
    fn is_polled(&self, index: u16) -> bool {
        !index.is_multiple_of(2)
    }

    fn start_queue(&self, start: QueueStart, core: Option<&Local>) -> io::Result<Running> {
        let QueueStart { report, index, config, memory, kick, call, error, group, .. } = start;
        let (port, pair, signals) =
            (&self.0.port, index / 2, Signals { call, error, report, index });
        let Some(core) = core else {
            let queue = port.attach_with(pair, |old| {
                let positions = old.map(Receive::stop).into_iter();
                Receive::new(&positions.fold(config, QueueConfig::position), &memory, signals)
            });
            let queue = queue.map_err(io::Error::other)?;
            return Ok(Running::Attached(Box::new(|| Some(queue.detach()?.stop()))));
        };
        let queue = Transmit::new(&config, &memory, signals).map_err(io::Error::other)?;
        let kick = kick.map(|kick| Box::new(kick) as Box<dyn AsFd>);
        Running::spawn(core, &group, |waker, guard| {
            let poller = RxPoller::new(queue, port.ingress(pair), kick, core, waker)?;
            Ok(Stoppable::new(poller, guard, |queue| Some(queue.stop())))
        })
    }
}

/// How one queue reaches the VMM and the operator.
struct Signals {
    call: Option<EventFd>,
    error: Option<EventFd>,
    report: Arc<Report>,
    index: u16,
}

impl Transport for Signals {
    fn interrupt(&mut self) {
        self.call.iter().for_each(EventFd::signal);
    }

    fn failed(&mut self, cause: RingError) {
        self.report.queue_failed(self.index, cause);
        self.error.iter().for_each(EventFd::signal);
    }
}
