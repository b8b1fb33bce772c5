//! The packed ring (2.8).

mod cursor;
mod put_back;
mod resume;
mod stream;

use std::mem;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, Release};

use guest_mem::{DirtyLog, GuestAddr, Shared, View};
use virtio_bindings::virtio_ring::{
    VRING_PACKED_EVENT_FLAG_DESC, VRING_PACKED_EVENT_FLAG_DISABLE, VRING_PACKED_EVENT_FLAG_ENABLE,
};

pub(crate) use cursor::Cursor;

use crate::chain::Fill;
use crate::config::part;
use crate::descriptor::{Cell, Descriptor, IndirectTable};
use crate::inflight::PackedLog;
use crate::ring::Ring;
use crate::{Areas, Chain, ChainId, Position, QueueConfig, RingError};

/// An event suppression structure is a position, and above it two bits of flags (2.8.14).
const EVENT_FLAGS_SHIFT: u32 = 16;
const EVENT_FLAGS_MASK: u32 = 0b11;

const DESCRIPTORS_PER_LINE: usize = 4;
const PREFETCHED_LINES: usize = 4;

#[derive(Debug)]
pub(crate) struct Packed {
    ring: Shared<Cell>,
    driver_event: Shared<AtomicU32>,
    device_event: Shared<AtomicU32>,
    areas: Areas,
    indirect: bool,
    event_idx: bool,
    next_avail: Cursor,
    next_used: Cursor,
    /// The places from `next_avail` up to `next_used`, which the driver may have filled.
    vacant: u16,
    /// The places published since the driver's wish for an interrupt was last read.
    unsignalled: usize,
    /// The places that a stream last released at once.
    last_release: usize,
    log: Option<PackedLog>,
}

impl Packed {
    pub(crate) fn new(config: &QueueConfig, memory: &View) -> Result<Self, RingError> {
        let areas = config.areas;
        let ring: Shared<Cell> = part(memory, areas.descriptors, 0, config.size.into())?;
        let driver_event = part(memory, areas.driver, 0, 1)?;
        let device_event = part(memory, areas.device, 0, 1)?;
        let position = given_position(&ring, config);
        let (log, next_used, in_flight) = match &config.inflight {
            Some(log) => {
                let (log, next_used, in_flight) =
                    PackedLog::open(log, config, position, |at| is_on_offer(&ring, at))?;
                (Some(log), next_used, in_flight)
            }
            None => (None, Cursor::new(position, config.size)?, 0),
        };
        Ok(Self {
            ring,
            driver_event,
            device_event,
            areas,
            indirect: config.has_indirect(),
            event_idx: config.has_event_idx(),
            next_avail: next_used.advanced(in_flight),
            next_used,
            vacant: config.size - in_flight,
            unsignalled: 0,
            last_release: 0,
            log,
        })
    }

    /// Fills `chain` from a run of at most `limit` descriptors.
    #[inline(always)]
    fn fill(
        indirect: bool,
        limit: u16,
        chain: &mut Chain,
        memory: &View,
        next: impl FnMut() -> Descriptor,
    ) -> Result<(), RingError> {
        let mut chain = chain.refill();
        let (id, slots) = Self::walk(indirect, limit, &mut chain, memory, next)?;
        chain.finish(id, slots)
    }

    /// Returns the chain's buffer ID, and the places that it takes in the ring.
    #[inline(always)]
    fn walk(
        indirect: bool,
        limit: u16,
        chain: &mut impl Fill,
        memory: &View,
        mut next: impl FnMut() -> Descriptor,
    ) -> Result<(u16, u16), RingError> {
        for before in 0..limit {
            let descriptor = next();
            let flags = descriptor.packed_flags();
            if !flags.is_indirect() {
                chain.add(descriptor, flags)?;
            } else if indirect && !flags.has_next() {
                walk_indirect(&IndirectTable::new(memory, descriptor)?, chain)?;
            } else {
                return Err(RingError::MisplacedIndirect);
            }
            if !flags.has_next() {
                return Ok((descriptor.packed_id(), before + 1));
            }
        }
        Err(RingError::ChainTooLong)
    }
}

/// Some front ends start a new ring at 0, not at its wrap counter. That place is never blank on a
/// ring that has really come round to it.
pub(crate) fn given_position(ring: &[Cell], config: &QueueConfig) -> Option<Position> {
    let is_blank = Descriptor::load(&ring[0]).packed_flags().0 == 0;
    config.position.filter(|&position| position != Position(0) || !is_blank)
}

#[inline]
pub(crate) fn is_on_offer(ring: &[Cell], at: Cursor) -> bool {
    at.sees_available(Descriptor::load(&ring[at.index()]).packed_flags())
}

/// In a table only the write flag counts, and the descriptors follow one another (2.8.7).
#[inline(always)]
fn walk_indirect(table: &IndirectTable<'_>, chain: &mut impl Fill) -> Result<(), RingError> {
    (0..table.count()).try_for_each(|index| {
        let descriptor = table.get(index)?;
        chain.add(descriptor, descriptor.packed_flags())
    })
}

impl Ring for Packed {
    #[inline]
    fn begin_burst(&mut self, max: usize) -> Result<usize, RingError> {
        if self.replays() > 0 {
            return Ok(max.min(self.replays()));
        }
        if !self.has_available() {
            return Ok(0);
        }
        for line in 1..=PREFETCHED_LINES {
            self.ring.prefetch(self.next_avail.index() + line * DESCRIPTORS_PER_LINE);
        }
        Ok(max)
    }

    #[inline(always)]
    fn pop(&mut self, chain: &mut Chain, memory: &View) -> Result<bool, RingError> {
        if let Some(log) = &mut self.log
            && let Some((entry, count)) = log.next_replay()
        {
            Self::fill(self.indirect, count, chain, memory, log.reader(entry))?;
            chain.log_entry = entry;
            log.replayed();
            return Ok(true);
        }
        if !self.has_available() {
            return Ok(false);
        }

        let mut at = self.next_avail;
        let mut next = || {
            let descriptor = Descriptor::load(&self.ring[at.index()]);
            at = at.advanced(1);
            descriptor
        };
        // The ring's own descriptors are overwritten when a later chain completes first.
        if let Some(log) = &mut self.log {
            let mut saved = 0;
            Self::fill(self.indirect, self.vacant, chain, memory, || {
                let descriptor = next();
                log.save(saved, descriptor);
                saved += 1;
                descriptor
            })?;
            chain.log_entry = log.commit(chain.ring_slots);
        } else {
            let mut copies = mem::take(&mut chain.descriptors);
            copies.clear();
            let filled = Self::fill(self.indirect, self.vacant, chain, memory, || {
                let descriptor = next();
                copies.push(descriptor);
                descriptor
            });
            chain.descriptors = copies;
            filled?;
        }
        self.next_avail = at;
        self.vacant -= chain.ring_slots;
        Ok(true)
    }

    #[inline]
    fn publish(&mut self, chains: &[Chain], ids: &[ChainId], dirty: Option<&DirtyLog>) {
        let write_used = |at: Cursor, chain: &Chain| {
            let flags = at.used_flags(chain.written > 0);
            let rest = Descriptor::packed_rest(chain.written, chain.driver_id, flags);
            self.ring[at.index()][1].store(rest.to_le(), Release);
            if let Some(dirty) = dirty {
                let offset = (at.index() * size_of::<Cell>()) as u64;
                dirty.mark(GuestAddr(self.areas.descriptors.0 + offset), size_of::<Cell>());
            }
        };
        // The driver polls the first descriptor, so writing it last moves the batch in one go.
        // The log, though, needs each chain to be settled before the next.
        let mut first = None;
        for chain in ids.iter().map(|id| &chains[usize::from(id.0)]) {
            let at = self.next_used;
            match &mut self.log {
                Some(log) => log.publish(at, chain, || write_used(at, chain)),
                None if first.is_none() => first = Some((at, chain)),
                None => write_used(at, chain),
            }
            self.next_used = at.advanced(chain.ring_slots);
            self.vacant += chain.ring_slots;
            self.unsignalled = self.unsignalled.saturating_add(chain.ring_slots.into());
        }
        if let Some((at, chain)) = first {
            write_used(at, chain);
        }
    }

    fn put_back(&mut self, chains: &[Chain], ids: &[ChainId], dirty: Option<&DirtyLog>) {
        self.offer_again(ids.iter().map(|id| &chains[usize::from(id.0)]), dirty);
    }

    #[inline]
    fn replays(&self) -> usize {
        self.log.as_ref().map_or(0, PackedLog::replays)
    }

    #[inline]
    fn has_available(&self) -> bool {
        is_on_offer(&self.ring, self.next_avail)
    }

    fn set_notifications(&mut self, wanted: bool, dirty: Option<&DirtyLog>) {
        let flags =
            if wanted { VRING_PACKED_EVENT_FLAG_ENABLE } else { VRING_PACKED_EVENT_FLAG_DISABLE };
        self.device_event[0].store((flags << EVENT_FLAGS_SHIFT).to_le(), Relaxed);
        if let Some(dirty) = dirty {
            dirty.mark(self.areas.device, size_of::<u32>());
        }
    }

    #[inline]
    fn wants_interrupt(&mut self) -> bool {
        let published = mem::take(&mut self.unsignalled);
        let event = u32::from_le(self.driver_event[0].load(Relaxed));
        match event >> EVENT_FLAGS_SHIFT & EVENT_FLAGS_MASK {
            VRING_PACKED_EVENT_FLAG_DISABLE => false,
            #[expect(clippy::cast_possible_truncation, reason = "the position is the low half")]
            VRING_PACKED_EVENT_FLAG_DESC if self.event_idx => {
                self.next_used.just_passed(Position(event as u16), published)
            }
            _ => true,
        }
    }

    fn position(&self) -> Position {
        self.next_used.position()
    }
}
