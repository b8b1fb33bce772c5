//! A queue that is not running.

use guest_mem::{Atomic, DirtyLog, GuestAddr, Lease, MemoryMap, Shared, View};
use virtio_bindings::virtio_config::{VIRTIO_F_IN_ORDER, VIRTIO_F_RING_PACKED};
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

use crate::{Access, InflightLog, Queue, RingError, Stream, TokenArea};

/// The largest ring that virtio allows.
pub const MAX_SIZE: u16 = 32768;

/// The virtio feature bits that this crate implements, for a device to offer.
pub const FEATURES: u64 = 1 << VIRTIO_RING_F_INDIRECT_DESC
    | 1 << VIRTIO_RING_F_EVENT_IDX
    | 1 << VIRTIO_F_RING_PACKED
    | 1 << VIRTIO_F_IN_ORDER;

/// How a ring is laid out in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// A descriptor table, an available ring and a used ring.
    Split,
    /// One ring of descriptors.
    Packed,
}

impl Layout {
    /// The layout that these negotiated feature bits choose.
    pub fn of(features: u64) -> Self {
        if features >> VIRTIO_F_RING_PACKED & 1 == 1 { Self::Packed } else { Self::Split }
    }
}

/// Where a queue's three areas are (2.6).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Areas {
    pub(crate) descriptors: GuestAddr,
    pub(crate) driver: GuestAddr,
    pub(crate) device: GuestAddr,
}

impl Areas {
    /// On a split ring, `driver` is the available ring and `device` the used ring.
    pub fn new(descriptors: GuestAddr, driver: GuestAddr, device: GuestAddr) -> Self {
        Self { descriptors, driver, device }
    }
}

/// How far a drained queue has come: a split ring's used index, or a packed ring's index with
/// its wrap counter in the top bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position(pub u16);

/// All that it takes to start a queue, on any thread.
#[derive(Clone, Debug)]
#[must_use]
pub struct QueueConfig {
    pub(crate) size: u16,
    pub(crate) areas: Areas,
    features: u64,
    pub(crate) position: Option<Position>,
    pub(crate) inflight: Option<InflightLog>,
    pub(crate) dirty: Option<DirtyLog>,
}

impl QueueConfig {
    /// A ring of `size` descriptors, under the negotiated virtio `features`.
    pub fn new(size: u16, areas: Areas, features: u64) -> Self {
        Self { size, areas, features, position: None, inflight: None, dirty: None }
    }

    /// Goes on from `position`. A split ring ignores it and goes on from the used index in its
    /// memory, which is right even where a front end has lost track.
    pub fn position(self, position: Position) -> Self {
        Self { position: Some(position), ..self }
    }

    /// Records the chains in flight. If the log holds a record of this ring, the queue goes on
    /// from that, whatever its position, and pops the unfinished chains again first.
    pub fn inflight(self, log: InflightLog) -> Self {
        Self { inflight: Some(log), ..self }
    }

    /// Marks the pages of the ring, and those that are written in each chain.
    pub fn dirty_log(self, log: DirtyLog) -> Self {
        Self { dirty: Some(log), ..self }
    }

    /// Starts the queue, with at most `depth` chains popped and not yet published.
    /// The driver is asked not to notify.
    pub fn activate(&self, memory: &Lease, depth: u16) -> Result<Queue, RingError> {
        self.check_size()?;
        if self.inflight.as_ref().is_some_and(|log| log.capacity() < usize::from(self.size)) {
            return Err(RingError::Inflight);
        }
        Queue::new(self, memory, depth.clamp(1, self.size))
    }

    /// Starts the queue as a [`Stream`], which needs no in-flight log. The driver is asked not to
    /// notify.
    #[doc(hidden)]
    pub fn stream(&self, memory: &MemoryMap, access: Access) -> Result<Stream, RingError> {
        self.check_size()?;
        Stream::new(&Self { inflight: None, ..self.clone() }, memory, access)
    }

    /// Where a few words can wait in the ring while it is stopped at its position.
    #[doc(hidden)]
    pub fn token_area(&self, memory: &Lease) -> Result<TokenArea, RingError> {
        self.check_size()?;
        TokenArea::new(self, memory)
    }

    /// The negotiated virtio feature bits.
    pub fn features(&self) -> u64 {
        self.features
    }

    fn check_size(&self) -> Result<(), RingError> {
        let fits = self.layout() == Layout::Packed || self.size.is_power_of_two();
        let is_valid = fits && (1..=MAX_SIZE).contains(&self.size);
        if is_valid { Ok(()) } else { Err(RingError::Size(self.size)) }
    }

    pub(crate) fn layout(&self) -> Layout {
        Layout::of(self.features)
    }

    pub(crate) fn has_indirect(&self) -> bool {
        self.features >> VIRTIO_RING_F_INDIRECT_DESC & 1 == 1
    }

    pub(crate) fn has_event_idx(&self) -> bool {
        self.features >> VIRTIO_RING_F_EVENT_IDX & 1 == 1
    }

    pub(crate) fn is_in_order(&self) -> bool {
        self.features >> VIRTIO_F_IN_ORDER & 1 == 1
    }
}

/// `count` items at `offset` within the area at `area`.
pub(crate) fn part<T: Atomic>(
    memory: &View,
    area: GuestAddr,
    offset: usize,
    count: usize,
) -> Result<Shared<T>, RingError> {
    let addr = area.0.checked_add(offset as u64).map(GuestAddr);
    addr.and_then(|addr| memory.shared(addr, count)).ok_or(RingError::Area(area))
}
