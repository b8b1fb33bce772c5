//! Descriptors, as private copies (2.7.5 and 2.8.13).

use std::sync::atomic::{AtomicU64, Ordering};

use guest_mem::{GuestAddr, Unmapped, View};
use virtio_bindings::virtio_ring::{VRING_DESC_F_INDIRECT, VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};

use crate::RingError;

/// A descriptor in shared memory: its address, then its length and two 16-bit fields.
pub(crate) type Cell = [AtomicU64; 2];

const SIZE: u32 = 16;

/// The flags that both layouts have.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Flags(pub(crate) u16);

#[expect(clippy::cast_possible_truncation, reason = "the flags have 16 bits")]
impl Flags {
    /// The flags that say what a descriptor stands for.
    pub(crate) const KIND: u16 =
        (VRING_DESC_F_NEXT | VRING_DESC_F_WRITE | VRING_DESC_F_INDIRECT) as u16;

    #[inline]
    pub(crate) fn has_next(self) -> bool {
        u32::from(self.0) & VRING_DESC_F_NEXT != 0
    }

    #[inline]
    pub(crate) fn is_writable(self) -> bool {
        u32::from(self.0) & VRING_DESC_F_WRITE != 0
    }

    /// The [`KIND`](Self::KIND) of a whole chain of one direct buffer.
    #[inline(always)]
    pub(crate) fn plain(writable: bool) -> Self {
        Self(if writable { VRING_DESC_F_WRITE as u16 } else { 0 })
    }

    #[inline]
    pub(crate) fn is_indirect(self) -> bool {
        u32::from(self.0) & VRING_DESC_F_INDIRECT != 0
    }
}

/// A descriptor of either layout, in the host's byte order.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Descriptor {
    pub(crate) addr: GuestAddr,
    /// The descriptor's second eight bytes.
    pub(crate) rest: u64,
}

#[expect(clippy::cast_possible_truncation, reason = "these pick fields out of a word")]
impl Descriptor {
    /// Copies a descriptor. The half with the flags is loaded first, since on a packed ring those say
    /// that the other half is valid.
    #[inline]
    pub(crate) fn load([addr, rest]: &Cell) -> Self {
        let rest = u64::from_le(rest.load(Ordering::Acquire));
        Self { addr: GuestAddr(u64::from_le(addr.load(Ordering::Relaxed))), rest }
    }

    #[inline]
    pub(crate) fn len(self) -> u32 {
        self.rest as u32
    }

    #[inline]
    pub(crate) fn split_flags(self) -> Flags {
        Flags((self.rest >> 32) as u16)
    }

    #[inline]
    pub(crate) fn split_next(self) -> u16 {
        (self.rest >> 48) as u16
    }

    #[inline]
    pub(crate) fn packed_id(self) -> u16 {
        (self.rest >> 32) as u16
    }

    #[inline]
    pub(crate) fn packed_flags(self) -> Flags {
        Flags((self.rest >> 48) as u16)
    }

    /// The second eight bytes of a packed descriptor.
    #[inline]
    pub(crate) fn packed_rest(len: u32, id: u16, flags: Flags) -> u64 {
        u64::from(len) | u64::from(id) << 32 | u64::from(flags.0) << 48
    }
}

/// An indirect table, which may be unaligned and may cross memory regions.
pub(crate) struct IndirectTable<'a> {
    memory: &'a View,
    addr: GuestAddr,
    count: u32,
}

impl<'a> IndirectTable<'a> {
    #[inline]
    pub(crate) fn new(memory: &'a View, pointer: Descriptor) -> Result<Self, RingError> {
        let len = pointer.len();
        if len == 0 || !len.is_multiple_of(SIZE) {
            return Err(RingError::IndirectLength(len));
        }
        Ok(Self { memory, addr: pointer.addr, count: len / SIZE })
    }

    #[inline]
    pub(crate) fn count(&self) -> u32 {
        self.count
    }

    #[inline]
    pub(crate) fn get(&self, index: u32) -> Result<Descriptor, Unmapped> {
        // No region holds the last address, so a sum that saturates is refused.
        let addr = GuestAddr(self.addr.0.saturating_add(u64::from(index) * u64::from(SIZE)));
        let [addr, rest] = self.memory.read::<[u64; 2]>(addr)?.map(u64::from_le);
        Ok(Descriptor { addr: GuestAddr(addr), rest })
    }
}
