//! A guest's virtio-net queues (virtio 1.2, 5.1), whatever their transport.
//!
//! Only a [`Transmit`] queue is polled. A [`Receive`] queue is filled by whichever core has frames
//! for it.

mod receive;
mod transmit;

use guest_mem::MemoryMap;
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_net as net;
use virtq::{Access, Position, QueueConfig, RingError, Stream};

pub use receive::Receive;
pub use transmit::Transmit;

use crate::Offload;

/// The feature bits that these queues implement, for a device to offer beside [`virtq::FEATURES`].
pub const FEATURES: u64 = 1 << net::VIRTIO_NET_F_MRG_RXBUF | OFFLOAD_FEATURES;

/// The bits of [`FEATURES`] that are offloads.
pub const OFFLOAD_FEATURES: u64 = 1 << net::VIRTIO_NET_F_CSUM
    | 1 << net::VIRTIO_NET_F_HOST_TSO4
    | 1 << net::VIRTIO_NET_F_HOST_TSO6
    | 1 << net::VIRTIO_NET_F_HOST_ECN
    | 1 << net::VIRTIO_NET_F_GUEST_CSUM
    | 1 << net::VIRTIO_NET_F_GUEST_TSO4
    | 1 << net::VIRTIO_NET_F_GUEST_TSO6
    | 1 << net::VIRTIO_NET_F_GUEST_ECN;

/// The header before each frame: the offload request, and the number of buffers (5.1.6).
const HEADER_BYTES: usize = Offload::BYTES + size_of::<u16>();

/// The calls that a queue makes to its transport.
pub trait Transport: Send + 'static {
    /// Interrupts the guest.
    fn interrupt(&mut self);

    /// The ring is malformed, and is left alone from now on.
    fn failed(&mut self, cause: RingError);
}

/// The state that a queue of either direction has.
#[derive(Debug)]
struct Ring<T> {
    stream: Stream,
    transport: T,
    header_len: usize,
    has_failed: bool,
}

impl<T: Transport> Ring<T> {
    fn new(
        config: &QueueConfig,
        memory: &MemoryMap,
        access: Access,
        mut transport: T,
    ) -> Result<Self, RingError> {
        let stream = config.stream(memory, access)?;
        // An interrupt may have gone to an earlier descriptor, or been lost with an earlier process.
        transport.interrupt();
        // Only a legacy driver with no mergeable buffers goes without their number (5.1.6.1).
        let is_long = has(config, VIRTIO_F_VERSION_1) || has(config, net::VIRTIO_NET_F_MRG_RXBUF);
        let header_len = if is_long { HEADER_BYTES } else { Offload::BYTES };
        Ok(Self { stream, transport, header_len, has_failed: false })
    }

    #[inline(always)]
    fn fetch(&mut self, more: usize, found: impl FnMut(guest_mem::Span<'_>)) {
        if !self.has_failed
            && let Err(cause) = self.stream.fetch(more, found)
        {
            self.has_failed = true;
            self.transport.failed(cause);
        }
    }

    /// Interrupts for what has been released. This waits until those stores have landed, so it
    /// comes after any fetch that can overlap with them.
    #[inline]
    fn notify(&mut self) {
        if self.stream.needs_interrupt() {
            self.transport.interrupt();
        }
    }

    fn stop(&mut self) -> Position {
        self.notify();
        // Whoever serves the ring next may expect to be notified.
        self.stream.enable_notifications();
        self.stream.position()
    }
}

fn has(config: &QueueConfig, feature: u32) -> bool {
    config.features() >> feature & 1 == 1
}
