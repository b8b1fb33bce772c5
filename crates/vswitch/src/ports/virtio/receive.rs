//! Frames to a guest (5.1.6.4).

use guest_mem::{MemoryMap, Span};
use virtio_bindings::virtio_net::VIRTIO_NET_F_MRG_RXBUF;
use virtq::{Access, Position, QueueConfig, RingError, Stream};

use super::{HEADER_BYTES, Ring, Transport, has};
use crate::frame::{BURST, Body, Head};
use crate::{Offload, Offloads, Packet, Reason, Sink};

/// The most buffers merged for one frame: enough for 64 KiB in buffers of 256 bytes and a bit.
const MAX_MERGED: usize = Stream::CAPACITY / 2;

/// How many buffers are fetched at a time for a frame that needs several.
const FETCH_STEP: usize = 16;

/// A guest's receive queue.
#[derive(Debug)]
pub struct Receive<T> {
    ring: Ring<T>,
    offloads: Offloads,
    merges: bool,
    /// The fetched chains that have been filled.
    filled: usize,
    /// Whether this burst has found the ring empty. Asking again would only slow the driver.
    is_drained: bool,
}

impl<T: Transport> Receive<T> {
    /// Starts the queue.
    pub fn new(config: &QueueConfig, memory: &MemoryMap, transport: T) -> Result<Self, RingError> {
        Ok(Self {
            ring: Ring::new(config, memory, Access::Write, transport)?,
            offloads: Offloads::of_driver(config.features()),
            merges: has(config, VIRTIO_NET_F_MRG_RXBUF),
            filled: 0,
            is_drained: false,
        })
    }

    /// Leaves the ring ready for whoever serves it next, and returns where they go on.
    pub fn stop(&mut self) -> Position {
        self.ring.stop()
    }

    #[inline(always)]
    fn fetch(&mut self, more: usize) {
        // The header is often in a cache line of its own, which need not be written.
        self.ring.fetch(more, |buffer| {
            buffer.prefetch_for_write(HEADER_BYTES);
            buffer.prefetch(0);
        });
    }

    /// How many chains from the next one on hold `size` bytes.
    fn reserve(&mut self, size: usize) -> Result<usize, Reason> {
        let (mut count, mut room) = (0, 0);
        while room < size {
            if count == if self.merges { MAX_MERGED } else { 1 } {
                return Err(Reason::SmallBuffer);
            }
            if let Some((_, len)) = self.ring.stream.chain(self.filled + count) {
                (count, room) = (count + 1, room + len);
                continue;
            }
            if self.is_drained {
                return Err(if self.ring.has_failed { Reason::Broken } else { Reason::Full });
            }
            let before = self.ring.stream.fetched();
            self.fetch(FETCH_STEP);
            if self.ring.stream.fetched() > before {
                continue;
            }
            // Either the ring is empty, or the stream is full until what is filled is released.
            self.is_drained = self.filled == 0 || self.ring.has_failed;
            if !self.is_drained {
                self.ring.stream.release(std::mem::take(&mut self.filled));
                (count, room) = (0, 0);
            }
        }
        Ok(count)
    }

    /// Writes a frame that does not go into one buffer.
    #[cold]
    #[inline(never)]
    fn scatter(&mut self, packet: Packet<'_>) -> Result<(), Reason> {
        let size = self.ring.header_len + packet.size();
        let count = self.reserve(size)?;
        let mut header = [0; HEADER_BYTES];
        let buffers = u16::try_from(count).map_err(|_| Reason::SmallBuffer)?;
        header[..Offload::BYTES].copy_from_slice(&packet.offload.to_bytes());
        header[Offload::BYTES..].copy_from_slice(&buffers.to_le_bytes());
        let (stream, chains) = (&mut self.ring.stream, self.filled..self.filled + count);

        let buffers = chains.clone().filter_map(|nth| stream.chain(nth));
        let mut buffers = buffers.flat_map(|(spans, _)| spans.iter().copied());
        let mut to = Span::default();
        let mut copy = |len: usize, part: &dyn Fn(Span<'_>, usize) -> usize| {
            let mut done = 0;
            while done < len {
                if to.is_empty() {
                    let Some(next) = buffers.next() else { return };
                    to = next;
                }
                let copied = part(to, done);
                (done, to) = (done + copied, to.skip(copied));
            }
        };
        for bytes in [&header[..self.ring.header_len], packet.head] {
            copy(bytes.len(), &|to, done| to.write(&bytes[done..]));
        }
        for from in packet.body() {
            copy(from.len(), &|to, done| to.copy_from(from.skip(done)));
        }

        let mut left = size;
        for nth in chains {
            let written = stream.chain(nth).map_or(0, |(_, len)| len.min(left));
            stream.set_written(nth, written);
            left -= written;
        }
        self.filled += count;
        Ok(())
    }
}

/// Writes a header and a frame that is in one piece, if they fit, and returns their length.
#[inline(always)]
fn write_whole(packet: &Packet<'_>, buffer: Span<'_>) -> Option<usize> {
    let (size, Body { first: body, rest: [], .. }) = (HEADER_BYTES + packet.size(), packet.body)
    else {
        return None;
    };
    // The first test lets the compiler drop those of each write below.
    if buffer.len() < HEADER_BYTES + Head::BYTES || buffer.len() < size {
        return None;
    }
    // In registers: reading back a header made in memory would wait for the last frame's stores.
    let (first, last) = packet.offload.words();
    buffer.update(first.to_le());
    buffer.skip(size_of_val(&first)).update((u32::from(last) | 1 << u16::BITS).to_le());
    let frame = buffer.skip(HEADER_BYTES);
    frame.write(packet.head);
    if !body.is_empty() {
        frame.skip(packet.head.len()).copy_from(body);
    }
    Some(size)
}

impl<T: Transport> Sink for Receive<T> {
    #[inline]
    fn offloads(&self) -> Offloads {
        self.offloads
    }

    #[inline]
    fn begin(&mut self, frames: usize) {
        self.is_drained = false;
        if let Some(more @ 1..) = frames.checked_sub(self.ring.stream.fetched()) {
            self.fetch(more);
        }
        if self.ring.stream.is_logged() {
            return;
        }
        // A line that the guest has read must be taken back before it is written, which a prefetch
        // may not do. Stores with no others between them wait for their lines all at once.
        let (stream, claim) =
            (&self.ring.stream, |buffer: &Span<'_>| buffer.skip(HEADER_BYTES).set(0_u8));
        stream.plain().iter().take(frames).for_each(claim);
        (stream.plain().len()..frames)
            .filter_map(|nth| stream.chain(nth)?.0.first())
            .for_each(claim);
    }

    #[inline(always)]
    fn put(&mut self, packet: &Packet<'_>) -> Result<(), Reason> {
        if let Some(([buffer, ..], _)) = self.ring.stream.chain(self.filled)
            && self.ring.header_len == HEADER_BYTES
            && let Some(written) = write_whole(packet, *buffer)
        {
            self.ring.stream.set_written(self.filled, written);
            self.filled += 1;
            return Ok(());
        }
        self.scatter(*packet)
    }

    #[inline(never)]
    fn put_run<'a>(&mut self, mut packets: impl Iterator<Item = Packet<'a>>) -> usize {
        if self.ring.header_len != HEADER_BYTES {
            return 0;
        }
        let count = self
            .ring
            .stream
            .fill_plain(self.filled, move |buffer| write_whole(&packets.next()?, buffer));
        self.filled += count;
        count
    }

    #[inline]
    fn end(&mut self) {
        let filled = std::mem::take(&mut self.filled);
        self.ring.stream.release(filled);
        // The next burst is likely to be like this one, and its buffers can be on their way.
        self.fetch(filled.min(BURST));
        self.ring.notify();
    }
}
