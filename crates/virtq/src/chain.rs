//! One request's buffers.

use guest_mem::{Lease, Scatter};

use crate::RingError;
use crate::descriptor::{Descriptor, Flags};

/// The most buffers in one chain. An indirect table may exceed the ring's size, up to this.
pub(crate) const MAX_DESCRIPTORS: u16 = 1024;

/// A buffer is cut where it crosses into another region. This leaves room for each to do so once.
pub(crate) const MAX_PIECES: usize = 2 * MAX_DESCRIPTORS as usize;

/// Names a chain from its `pop` to its `complete`. It is below the queue's depth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChainId(pub(crate) u16);

impl ChainId {
    /// The id as a number, for a request's tag.
    #[inline]
    pub fn index(self) -> u16 {
        self.0
    }

    /// The id whose [`index`](Self::index) this was.
    #[inline]
    pub fn from_index(index: u16) -> Self {
        Self(index)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum State {
    #[default]
    Free,
    InFlight,
    Complete,
    /// The chain was given up, and is to be put back.
    Left,
}

/// The buffers of one request, however the driver cut them into descriptors.
#[derive(Debug, Default)]
pub struct Chain {
    readable: Scatter,
    writable: Scatter,
    /// What the driver calls this chain: its head on a split ring, its buffer ID on a packed one.
    pub(crate) driver_id: u16,
    /// The places that the chain took in the ring.
    pub(crate) ring_slots: u16,
    /// The chain's first entry in a packed ring's in-flight log.
    pub(crate) log_entry: u16,
    /// The chain's descriptors, on a packed ring that has no in-flight log to keep them.
    pub(crate) descriptors: Vec<Descriptor>,
    pub(crate) written: u32,
    pub(crate) state: State,
}

impl Chain {
    pub(crate) fn new(memory: &Lease) -> Self {
        let list = || {
            let mut list = Scatter::with_capacity(4);
            list.reset(memory);
            list
        };
        let descriptors = Vec::with_capacity(4);
        Self { readable: list(), writable: list(), descriptors, ..Self::default() }
    }

    /// The buffers that the driver wrote for the device.
    #[inline]
    pub fn readable(&self) -> &Scatter {
        &self.readable
    }

    /// The buffers that the device writes.
    #[inline]
    pub fn writable(&self) -> &Scatter {
        &self.writable
    }

    /// Empties the chain, to be filled again.
    #[inline(always)]
    pub(crate) fn refill(&mut self) -> Filler<'_> {
        self.readable.clear();
        self.writable.clear();
        Filler { chain: self, buffers: 0, seen_writable: false }
    }
}

/// A chain that is being read from a ring.
pub(crate) struct Filler<'a> {
    chain: &'a mut Chain,
    buffers: u16,
    seen_writable: bool,
}

/// Takes the buffers of a chain as a ring is walked.
pub(crate) trait Fill {
    /// Appends a buffer. The limit on their number is what ends a chain that loops.
    fn add(&mut self, buffer: Descriptor, flags: Flags) -> Result<(), RingError>;
}

impl Fill for Filler<'_> {
    #[inline(always)]
    fn add(&mut self, buffer: Descriptor, flags: Flags) -> Result<(), RingError> {
        if self.buffers == MAX_DESCRIPTORS {
            return Err(RingError::ChainTooLong);
        }
        self.buffers += 1;
        if flags.is_writable() {
            self.seen_writable = true;
            append(&mut self.chain.writable, buffer)
        } else if self.seen_writable {
            Err(RingError::ReadableAfterWritable)
        } else {
            append(&mut self.chain.readable, buffer)
        }
    }
}

impl Filler<'_> {
    /// Checks the whole chain, and starts loading the bytes that a device looks at first and last.
    #[inline(always)]
    pub(crate) fn finish(self, driver_id: u16, ring_slots: u16) -> Result<(), RingError> {
        let chain = self.chain;
        if chain.readable.len() + chain.writable.len() > u32::MAX as usize {
            return Err(RingError::ChainTooLarge);
        }
        (chain.driver_id, chain.ring_slots) = (driver_id, ring_slots);
        chain.writable.prefetch_last_for_write();
        chain.readable.prefetch_first();
        Ok(())
    }
}

#[inline(always)]
fn append(list: &mut Scatter, buffer: Descriptor) -> Result<(), RingError> {
    list.push(buffer.addr, buffer.len() as usize)?;
    if list.as_iovecs().len() <= MAX_PIECES { Ok(()) } else { Err(RingError::ChainTooLong) }
}
