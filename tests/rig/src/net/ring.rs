//! The generator's side of a virtqueue, doing as little as a driver can: each place in the ring has
//! its own buffer for good, and the device is trusted to use them in order.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU64};

pub(super) const SIZE: usize = 1024;

const F_WRITE: u64 = 2;
const F_AVAIL: u64 = 1 << 7;
const F_USED: u64 = 1 << 15;
const NO_INTERRUPT: u16 = 1;
const EVENTS_DISABLED: u16 = 1;

/// A cache line's worth of frame, with the 12 bytes before it for the virtio header.
#[repr(C, align(64))]
pub(super) struct Buffer {
    _before: [AtomicU64; 8],
    pub(super) frame: [AtomicU64; 8],
    /// An odd number of lines in all, so that the buffers spread over the cache.
    _rest: [AtomicU64; 8 * 31],
}

impl Buffer {
    /// Writes an Ethernet header, from addresses with their first byte lowest.
    #[inline]
    pub(super) fn address(&self, to: u64, from: u64) {
        const ETHER_TYPE: u64 = (0x88b5_u16.swap_bytes() as u64) << 32;
        self.frame[0].store(to | from << 48, Relaxed);
        self.frame[1].store(from >> 16 | ETHER_TYPE, Relaxed);
    }
}

const HEADER: u64 = 12;
const HEADER_AT: u64 = std::mem::offset_of!(Buffer, frame) as u64 - HEADER;
const CAPACITY: u64 = size_of::<Buffer>() as u64 - HEADER_AT;

/// A split ring's available or used ring, or a packed ring's event suppression structure.
#[repr(C, align(4096))]
struct Area<const N: usize> {
    flags: AtomicU16,
    index: AtomicU16,
    entries: [AtomicU16; N],
}

/// A ring and its buffers, in guest memory. All zeros is valid.
#[repr(C, align(4096))]
pub(super) struct Memory {
    descriptors: [[AtomicU64; 2]; SIZE],
    driver: Area<SIZE>,
    device: Area<{ 4 * SIZE }>,
    buffers: [Buffer; SIZE],
}

pub(super) struct Ring<'a> {
    memory: &'a Memory,
    packed: bool,
    /// The length and the flags of each descriptor.
    len: u64,
    flags: u64,
    /// Buffers ever offered, and ever taken back.
    offered: usize,
    taken: usize,
}

/// Guest addresses are the process's own.
fn address<T>(value: &T) -> u64 {
    std::ptr::from_ref(value).addr() as u64
}

#[expect(clippy::cast_possible_truncation, reason = "indices wrap")]
impl<'a> Ring<'a> {
    /// For sending frames of `frame_len` bytes, or with none for receiving.
    pub(super) fn new(memory: &'a Memory, packed: bool, frame_len: Option<u16>) -> Self {
        let (len, flags) =
            frame_len.map_or((CAPACITY, F_WRITE), |len| (HEADER + u64::from(len), 0));
        if packed {
            memory.driver.index.store(EVENTS_DISABLED, Relaxed);
        } else {
            memory.driver.flags.store(NO_INTERRUPT, Relaxed);
            for (nth, [addr, rest]) in memory.descriptors.iter().enumerate() {
                addr.store(address(&memory.buffers[nth]) + HEADER_AT, Relaxed);
                rest.store(len | flags << 32, Relaxed);
                memory.driver.entries[nth].store(nth as u16, Relaxed);
            }
        }
        Self { memory, packed, len, flags, offered: 0, taken: 0 }
    }

    /// The addresses of the descriptor area, the driver area and the device area.
    pub(super) fn areas(&self) -> [u64; 3] {
        [
            address(&self.memory.descriptors),
            address(&self.memory.driver),
            address(&self.memory.device),
        ]
    }

    /// How many buffers are ours.
    pub(super) fn room(&self) -> usize {
        SIZE - (self.offered - self.taken)
    }

    /// Offers the next `count` buffers, once `fill` has seen each.
    pub(super) fn offer(&mut self, count: usize, fill: impl FnMut(&Buffer)) {
        let places = self.offered..self.offered + count;
        places.clone().map(|nth| &self.memory.buffers[nth % SIZE]).for_each(fill);
        self.offered += count;
        if !self.packed {
            return self.memory.driver.index.store(self.offered as u16, Release);
        }
        for nth in places.rev() {
            let lap = if (nth / SIZE).is_multiple_of(2) { F_AVAIL } else { F_USED };
            let ([addr, rest], id) = (&self.memory.descriptors[nth % SIZE], nth % SIZE);
            addr.store(address(&self.memory.buffers[id]) + HEADER_AT, Relaxed);
            rest.store(self.len | (id as u64) << 32 | (self.flags | lap) << 48, Release);
        }
    }

    /// Whether the device has asked to be notified. The caller looks again soon, so needs no fence.
    pub(super) fn must_kick(&self) -> bool {
        let device = &self.memory.device;
        self.room() < SIZE
            && (if self.packed { &device.index } else { &device.flags }).load(Relaxed) == 0
    }

    /// Takes back the used buffers, up to about `max`, and shows each to `look`.
    pub(super) fn take(&mut self, max: usize, look: impl FnMut(&Buffer)) -> usize {
        let start = self.taken;
        if self.packed {
            while self.taken - start < max {
                let rest = self.memory.descriptors[self.taken % SIZE][1].load(Acquire);
                let lap = if (self.taken / SIZE).is_multiple_of(2) { F_AVAIL | F_USED } else { 0 };
                if rest >> 48 & (F_AVAIL | F_USED) != lap {
                    break;
                }
                // In order, one used descriptor stands for all up to the buffer that it names.
                self.taken += usize::from((rest >> 32) as u16).wrapping_sub(self.taken) % SIZE + 1;
            }
        } else {
            let used = self.memory.device.index.load(Acquire).wrapping_sub(self.taken as u16);
            self.taken += max.min(used.into());
        }
        (start..self.taken).map(|nth| &self.memory.buffers[nth % SIZE]).for_each(look);
        self.taken - start
    }
}
