//! A record of the chains in flight, in memory that outlives this process.
//!
//! The layout is specified in `docs/formats.md`. Only a crash of the process is to be survived,
//! so ordering the stores is enough. The VMM can write here too: nothing read is trusted.

mod notes;
mod packed;
mod split;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use guest_mem::{Mapping, Shared};

pub(crate) use packed::PackedLog;
pub(crate) use split::SplitLog;

use crate::{Layout, QueueConfig, RingError};

/// "VHTINFL" and the version, 1.
const MAGIC: u64 = u64::from_le_bytes(*b"VHTINFL\x01");

/// The region, and each queue in it, starts with one cache line of words.
const HEADER_WORDS: usize = 8;
const HEADER_BYTES: usize = HEADER_WORDS * size_of::<u64>();

/// The region's header.
const REGION_MAGIC: usize = 0;
const DEVICE_STATE: usize = 1;

/// A queue's header. The shape is 0 while the log describes no ring.
const RING_SHAPE: usize = 0;
const RING_ADDRESS: usize = 1;
const PROGRESS: usize = 2;

/// An entry. The order is 0 unless the entry is the head of a chain in flight.
type Entry = [AtomicU64; 4];
const ORDER: usize = 0;
const NEXT: usize = 1;
const DESCRIPTOR_ADDRESS: usize = 2;
const DESCRIPTOR_REST: usize = 3;

#[inline]
fn get(word: &AtomicU64) -> u64 {
    u64::from_le(word.load(Ordering::Acquire))
}

#[inline]
fn set(word: &AtomicU64, value: u64) {
    word.store(value.to_le(), Ordering::Release);
}

/// The logs of all of a device's queues.
#[derive(Clone, Debug)]
pub struct InflightRegion {
    header: Shared<AtomicU64>,
    mapping: Arc<Mapping>,
    queues: u16,
    queue_size: u16,
}

impl InflightRegion {
    /// The bytes that `queues` rings of up to `queue_size` descriptors need.
    pub fn size(queues: u16, queue_size: u16) -> usize {
        HEADER_BYTES + usize::from(queues) * Self::stride(queue_size)
    }

    /// Takes memory that is all zeros, or that an earlier process used with the same numbers.
    pub fn open(mapping: Mapping, queues: u16, queue_size: u16) -> Result<Self, RingError> {
        let mapping = Arc::new(mapping);
        let header: Shared<AtomicU64> =
            Shared::new(&mapping, 0, HEADER_WORDS).map_err(|_| RingError::Inflight)?;
        let is_ours = [0, MAGIC].contains(&get(&header[REGION_MAGIC]));
        if !is_ours || mapping.size() < Self::size(queues, queue_size) {
            return Err(RingError::Inflight);
        }
        set(&header[REGION_MAGIC], MAGIC);
        Ok(Self { header, mapping, queues, queue_size })
    }

    /// One queue's log, if the region has room for that queue at that size.
    pub fn log(&self, queue: u16, size: u16) -> Option<InflightLog> {
        if queue >= self.queues || size > self.queue_size {
            return None;
        }
        let start = Self::size(queue, self.queue_size);
        Some(InflightLog {
            header: Shared::new(&self.mapping, start, HEADER_WORDS).ok()?,
            entries: Shared::new(&self.mapping, start + HEADER_BYTES, size.into()).ok()?,
        })
    }

    /// A word that the device keeps across a crash. It starts as 0.
    #[doc(hidden)]
    pub fn device_state(&self) -> u64 {
        get(&self.header[DEVICE_STATE])
    }

    /// See [`device_state`](Self::device_state).
    #[doc(hidden)]
    pub fn set_device_state(&self, state: u64) {
        set(&self.header[DEVICE_STATE], state);
    }

    fn stride(queue_size: u16) -> usize {
        (HEADER_BYTES + usize::from(queue_size) * size_of::<Entry>()).next_multiple_of(HEADER_BYTES)
    }
}

/// One queue's part of an [`InflightRegion`].
#[derive(Clone, Debug)]
pub struct InflightLog {
    header: Shared<AtomicU64>,
    entries: Shared<Entry>,
}

impl InflightLog {
    /// Drops the record, because the driver may have set the ring up anew.
    pub fn forget(&self) {
        set(&self.header[RING_SHAPE], 0);
    }

    pub(crate) fn capacity(&self) -> usize {
        self.entries.len()
    }

    fn describes(&self, config: &QueueConfig) -> bool {
        get(&self.header[RING_SHAPE]) == shape(config)
            && get(&self.header[RING_ADDRESS]) == config.areas.descriptors.0
    }

    /// Makes this the record of a ring with nothing in flight.
    fn begin(&self, config: &QueueConfig, progress: u64) {
        self.forget();
        self.entries.iter().for_each(|entry| set(&entry[ORDER], 0));
        set(&self.header[PROGRESS], progress);
        set(&self.header[RING_ADDRESS], config.areas.descriptors.0);
        set(&self.header[RING_SHAPE], shape(config));
    }

    /// The heads in flight among the first `size` entries, oldest last, and the highest order.
    fn heads(&self, size: u16) -> (Vec<u16>, u64) {
        let orders = (0..size).zip(self.entries.iter()).map(|(i, entry)| (get(&entry[ORDER]), i));
        let mut heads: Vec<_> = orders.filter(|&(order, _)| order != 0).collect();
        heads.sort_unstable_by(|a, b| b.cmp(a));
        let highest = heads.first().map_or(0, |&(order, _)| order);
        (heads.into_iter().map(|(_, head)| head).collect(), highest)
    }

    #[inline]
    fn set_order(&self, entry: usize, order: u64) {
        if let Some(entry) = self.entries.get(entry) {
            set(&entry[ORDER], order);
        }
    }
}

fn shape(config: &QueueConfig) -> u64 {
    u64::from(config.size) | u64::from(config.layout() == Layout::Packed) << 16
}

/// The `index`th 16 bits of a word.
#[inline]
#[expect(clippy::cast_possible_truncation, reason = "this picks a field out of a word")]
fn field(word: u64, index: u32) -> u16 {
    (word >> (16 * index)) as u16
}
