//! A guest's side of split and packed virtqueues, for tests and benchmarks.
//!
//! It shares no code with the device's side, allocates nothing once made, and panics if the
//! device returns what it was not given.

#![forbid(unsafe_code)]

mod packed;
mod split;

use std::collections::VecDeque;
use std::sync::atomic::{Ordering, fence};

use guest_mem::{GuestAddr, Lease};
use virtio_bindings::virtio_config::{VIRTIO_F_IN_ORDER, VIRTIO_F_RING_PACKED};
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The feature bit of indirect descriptors.
pub const INDIRECT: u64 = 1 << VIRTIO_RING_F_INDIRECT_DESC;
/// The feature bit of notification by index.
pub const EVENT_IDX: u64 = 1 << VIRTIO_RING_F_EVENT_IDX;
/// The feature bit of packed rings.
pub const PACKED: u64 = 1 << VIRTIO_F_RING_PACKED;
/// The feature bit of completion in order.
pub const IN_ORDER: u64 = 1 << VIRTIO_F_IN_ORDER;

/// A descriptor's flag: the chain goes on.
pub const F_NEXT: u16 = 1;
/// A descriptor's flag: the device writes the buffer.
pub const F_WRITE: u16 = 2;
/// A descriptor's flag: the buffer is a table of descriptors.
pub const F_INDIRECT: u16 = 4;

/// One descriptor's worth of a chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    /// The buffer's guest address.
    pub addr: u64,
    /// The buffer's length.
    pub len: u32,
    /// The descriptor's flags, apart from [`F_NEXT`].
    pub flags: u16,
}

impl Buffer {
    /// A buffer for the device to read.
    pub fn readable(addr: u64, len: u32) -> Self {
        Self { addr, len, flags: 0 }
    }

    /// A buffer for the device to write.
    pub fn writable(addr: u64, len: u32) -> Self {
        Self { addr, len, flags: F_WRITE }
    }
}

/// A chain that the device has returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Used {
    /// The id that [`Driver::offer`] returned for the chain.
    pub id: u16,
    /// The bytes that the device says it wrote.
    pub len: u32,
}

/// Guest memory and a ring's place in it.
#[derive(Debug)]
struct Place {
    memory: Lease,
    size: u16,
    event_idx: bool,
    descriptors: u64,
    driver: u64,
    device: u64,
}

impl Place {
    fn get<T: FromBytes + IntoBytes>(&self, addr: u64) -> T {
        let value = self.memory.read(GuestAddr(addr)).unwrap();
        fence(Ordering::Acquire);
        value
    }

    fn put<T: IntoBytes + Immutable>(&self, addr: u64, value: T) {
        fence(Ordering::Release);
        self.memory.write(GuestAddr(addr), &value).unwrap();
    }

    /// Writes the `index`th descriptor of a table, its last field last.
    fn put_descriptor(&self, table: u64, index: u16, buffer: Buffer, fields: [u16; 2]) {
        let at = table + 16 * u64::from(index);
        self.put(at, buffer.addr.to_le());
        self.put(at + 8, buffer.len.to_le());
        self.put(at + 12, fields[0].to_le());
        self.put(at + 14, fields[1].to_le());
    }
}

#[derive(Debug)]
enum Ring {
    Split(split::Split),
    Packed(packed::Packed),
}

/// One virtqueue, as its driver sees it. It starts with interrupts wanted.
#[derive(Debug)]
pub struct Driver {
    place: Place,
    ring: Ring,
    interrupts: bool,
    /// If batches are accepted, the chains in flight from the oldest on.
    order: Option<VecDeque<u16>>,
    /// The last chain of the batch that is being taken.
    batch_end: Option<Used>,
}

impl Driver {
    /// Sets up a ring of `size` descriptors in the `32 * size + 16384` bytes at `base`.
    /// Each of its three areas starts a page.
    pub fn new(memory: &Lease, base: u64, size: u16, features: u64) -> Self {
        let pages = |bytes: u64| bytes.next_multiple_of(4096);
        let driver = base + pages(16 * u64::from(size));
        let device = driver + pages(6 + 2 * u64::from(size));
        let end = device + 6 + 8 * u64::from(size);
        memory
            .write(GuestAddr(base), &vec![0_u8; usize::try_from(end - base).unwrap()][..])
            .unwrap();
        let event_idx = features & EVENT_IDX != 0;
        let place =
            Place { memory: memory.clone(), size, event_idx, descriptors: base, driver, device };
        let ring = if features & PACKED == 0 {
            Ring::Split(split::Split::new(size))
        } else {
            Ring::Packed(packed::Packed::new(size))
        };
        Self { place, ring, interrupts: true, order: None, batch_end: None }
    }

    /// Lets one used entry stand for the chains before it too, as [`IN_ORDER`] allows.
    pub fn accept_batches(&mut self) {
        self.order = Some(VecDeque::with_capacity(self.place.size.into()));
    }

    /// The addresses of the descriptor area, the driver area and the device area.
    pub fn areas(&self) -> [GuestAddr; 3] {
        [self.place.descriptors, self.place.driver, self.place.device].map(GuestAddr)
    }

    /// Writes `buffers` as an indirect table at `addr`, and returns the buffer that points to it.
    pub fn table(&self, addr: u64, buffers: &[Buffer]) -> Buffer {
        let count = u16::try_from(buffers.len()).unwrap();
        for (index, &buffer) in (0..).zip(buffers) {
            let next = if index + 1 < count { F_NEXT } else { 0 };
            let fields = match self.ring {
                Ring::Split(_) => [buffer.flags | next, index + 1],
                Ring::Packed(_) => [0, buffer.flags],
            };
            self.place.put_descriptor(addr, index, buffer, fields);
        }
        Buffer { addr, len: 16 * u32::from(count), flags: F_INDIRECT }
    }

    /// Makes a chain available and returns its id, or `None` if the ring has no room for it.
    pub fn offer(&mut self, buffers: &[Buffer]) -> Option<u16> {
        let id = match &mut self.ring {
            Ring::Split(ring) => ring.offer(&self.place, buffers),
            Ring::Packed(ring) => ring.offer(&self.place, buffers),
        }?;
        self.order.iter_mut().for_each(|order| order.push_back(id));
        Some(id)
    }

    /// Whether the device wants to be notified of what was offered since the last call.
    pub fn must_kick(&mut self) -> bool {
        fence(Ordering::SeqCst);
        match &mut self.ring {
            Ring::Split(ring) => ring.must_kick(&self.place),
            Ring::Packed(ring) => ring.must_kick(&self.place),
        }
    }

    /// The next chain that the device has returned.
    pub fn take(&mut self) -> Option<Used> {
        let mut used = self.batch_end.take().or_else(|| match &self.ring {
            Ring::Split(ring) => ring.peek(&self.place),
            Ring::Packed(ring) => ring.peek(&self.place),
        })?;
        if let Some(order) = &mut self.order {
            let id = order.pop_front().expect("nothing is in flight");
            if id != used.id {
                self.batch_end = Some(std::mem::replace(&mut used, Used { id, len: 0 }));
            }
        }
        match &mut self.ring {
            Ring::Split(ring) => ring.retire(used.id),
            Ring::Packed(ring) => ring.retire(used.id),
        }
        if self.interrupts {
            self.want_interrupts(true);
        }
        Some(used)
    }

    /// Asks for an interrupt when the next chain that was not taken yet is returned, or for none.
    pub fn want_interrupts(&mut self, wanted: bool) {
        self.interrupts = wanted;
        match &self.ring {
            Ring::Split(ring) => ring.want_interrupts(&self.place, wanted),
            Ring::Packed(ring) => ring.want_interrupts(&self.place, wanted),
        }
        fence(Ordering::SeqCst);
    }
}
