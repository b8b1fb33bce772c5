//! Frames from a guest (5.1.6.2).

use std::time::Instant;

use guest_mem::MemoryMap;
use virtio_bindings::virtio_net::VIRTIO_NET_F_CSUM;
use virtq::{Access, Position, QueueConfig, RingError};

use super::{Ring, Transport, has};
use crate::frame::Body;
use crate::{Frame, Ingress, Offload, Quota, Source};

/// A guest's transmit queue. Its frames stay in its memory until they have been delivered.
#[derive(Debug)]
pub struct Transmit<T> {
    ring: Ring<T>,
    /// Without offloads the header is never read, which saves a cache line a frame.
    has_offloads: bool,
}

impl<T: Transport> Transmit<T> {
    /// Starts the queue.
    pub fn new(config: &QueueConfig, memory: &MemoryMap, transport: T) -> Result<Self, RingError> {
        let ring = Ring::new(config, memory, Access::Read, transport)?;
        Ok(Self { ring, has_offloads: has(config, VIRTIO_NET_F_CSUM) })
    }

    /// Leaves the ring ready for whoever serves it next, and returns where they go on.
    pub fn stop(&mut self) -> Position {
        self.ring.stop()
    }
}

/// Reads a header that is not within one buffer.
#[cold]
fn cut_header(chain: Body<'_>) -> [u8; Offload::BYTES] {
    let mut header = [0; Offload::BYTES];
    chain.read(&mut header);
    header
}

/// Forwards the frames in the first `chains`, and returns how many `quota` allowed.
#[inline(always)]
fn forward<'a>(
    chains: impl Iterator<Item = Body<'a>>,
    header_len: usize,
    has_offloads: bool,
    ingress: &mut Ingress,
    mut quota: Quota,
    now: Instant,
) -> usize {
    let frames = chains.map_while(move |chain| {
        let header = has_offloads.then(|| chain.first.get().unwrap_or_else(|| cut_header(chain)));
        let offload = header.map_or_else(Offload::default, Offload::from_guest);
        let frame = Frame { body: chain.skip(header_len), offload };
        quota.take(offload.weigh(chain.len)).then_some(frame)
    });
    ingress.forward_some(frames, now)
}

impl<T: Transport> Source for Transmit<T> {
    fn pull(&mut self, ingress: &mut Ingress, quota: Quota, now: Instant) -> bool {
        let (header_len, has_offloads) = (self.ring.header_len, self.has_offloads);
        self.ring.fetch(quota.frames(), |buffer| {
            if has_offloads {
                buffer.prefetch(0);
            }
            buffer.prefetch(header_len);
        });
        self.ring.notify();
        if self.ring.stream.fetched() == 0 {
            return false;
        }
        let (stream, plain) = (&self.ring.stream, self.ring.stream.plain());
        let taken = if plain.len() < stream.fetched() {
            let chains = (0..).map_while(|nth| stream.chain(nth));
            let bodies = chains.map(|(spans, len)| Body::new(spans, len));
            forward(bodies, header_len, has_offloads, ingress, quota, now)
        } else if has_offloads {
            forward(plain.iter().copied().map(Body::of), header_len, true, ingress, quota, now)
        } else {
            forward(plain.iter().copied().map(Body::of), header_len, false, ingress, quota, now)
        };
        self.ring.stream.release(taken);
        true
    }

    fn pause(&mut self) {
        self.ring.notify();
    }

    fn park(&mut self) -> bool {
        self.ring.has_failed || self.ring.stream.enable_notifications()
    }

    fn unpark(&mut self) {
        self.ring.stream.disable_notifications();
    }
}
