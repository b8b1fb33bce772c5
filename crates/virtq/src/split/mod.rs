//! The split ring (2.7).

mod put_back;
mod stream;

use std::mem;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32};

use guest_mem::{DirtyLog, GuestAddr, Shared, View};
use virtio_bindings::virtio_ring::VRING_AVAIL_F_NO_INTERRUPT;

use crate::chain::Fill;
use crate::config::part;
use crate::descriptor::{Cell, Descriptor, IndirectTable};
use crate::inflight::SplitLog;
use crate::ring::Ring;
use crate::{Chain, ChainId, Position, QueueConfig, RingError};

/// Both the available and the used ring start with these two 16-bit fields (2.7.6, 2.7.8).
const FLAGS: usize = 0;
pub(crate) const INDEX: usize = 1;
const HEADER_FIELDS: usize = 2;
const HEADER_BYTES: usize = size_of::<[u16; HEADER_FIELDS]>();

const USED_F_NO_NOTIFY: u16 = 1;

/// The size of an indirect table with a header, data and a status.
const USUAL_TABLE_BYTES: usize = 3 * size_of::<Cell>();

/// A chain's head, and the bytes written to it.
type UsedElement = [AtomicU32; 2];

#[derive(Debug)]
pub(crate) struct Split {
    table: Shared<Cell>,
    avail_header: Shared<AtomicU16>,
    avail: Shared<AtomicU16>,
    used_header: Shared<AtomicU16>,
    used: Shared<UsedElement>,
    avail_addr: GuestAddr,
    used_addr: GuestAddr,
    events: Option<Events>,
    indirect: bool,
    /// The ring's size, less one.
    mask: u16,
    next_avail: u16,
    /// The driver's index when it was last read.
    seen_avail: u16,
    next_used: u16,
    /// The chains published since the driver's wish for an interrupt was last read.
    unsignalled: usize,
    log: Option<SplitLog>,
}

/// The field that `EVENT_IDX` adds to the end of each ring.
#[derive(Debug)]
struct Events {
    used_event: Shared<AtomicU16>,
    avail_event: Shared<AtomicU16>,
}

impl Split {
    pub(crate) fn new(config: &QueueConfig, memory: &View) -> Result<Self, RingError> {
        let (size, areas) = (usize::from(config.size), config.areas);
        let events = || {
            Ok::<_, RingError>(Events {
                used_event: part(memory, areas.driver, avail_offset(size), 1)?,
                avail_event: part(memory, areas.device, used_offset(size), 1)?,
            })
        };
        let used_header: Shared<AtomicU16> = part(memory, areas.device, 0, HEADER_FIELDS)?;
        let next_used = u16::from_le(used_header[INDEX].load(Acquire));
        let mut ring = Self {
            table: part(memory, areas.descriptors, 0, size)?,
            avail_header: part(memory, areas.driver, 0, HEADER_FIELDS)?,
            avail: part(memory, areas.driver, HEADER_BYTES, size)?,
            used_header,
            used: part(memory, areas.device, HEADER_BYTES, size)?,
            avail_addr: areas.driver,
            used_addr: areas.device,
            events: config.has_event_idx().then(events).transpose()?,
            indirect: config.has_indirect(),
            mask: config.size - 1,
            next_avail: next_used,
            seen_avail: next_used,
            next_used,
            unsignalled: 0,
            log: None,
        };
        if let Some(log) = &config.inflight {
            let used_head = |index| u32::from_le(ring.used[ring.slot(index)][0].load(Relaxed));
            let (log, in_flight) = SplitLog::open(log, config, next_used, used_head);
            ring.next_avail = next_used.wrapping_add(in_flight);
            (ring.seen_avail, ring.log) = (ring.next_avail, Some(log));
        }
        Ok(ring)
    }

    #[inline]
    fn slot(&self, index: u16) -> usize {
        usize::from(index & self.mask)
    }

    #[inline]
    fn avail_index(&self) -> u16 {
        u16::from_le(self.avail_header[INDEX].load(Acquire))
    }

    #[inline]
    fn head_at(&self, index: u16) -> u16 {
        u16::from_le(self.avail[self.slot(index)].load(Relaxed))
    }

    /// How many chains wait, up to `max`.
    #[inline(always)]
    fn on_offer(&mut self, max: usize) -> Result<usize, RingError> {
        // The index's cache line is the driver's: leave it there while we have enough to do.
        if usize::from(self.seen_avail.wrapping_sub(self.next_avail)) < max {
            self.avail.prefetch(self.slot(self.seen_avail));
            let index = self.avail_index();
            let outstanding = index.wrapping_sub(self.next_used);
            if usize::from(outstanding) > self.table.len()
                || outstanding < self.next_avail.wrapping_sub(self.next_used)
            {
                return Err(RingError::Overrun);
            }
            self.seen_avail = index;
        }
        Ok(usize::from(self.seen_avail.wrapping_sub(self.next_avail)).min(max))
    }

    #[inline(always)]
    fn walk(&self, head: u16, chain: &mut impl Fill, memory: &View) -> Result<(), RingError> {
        let mut index = head;
        loop {
            let cell = self.table.get(usize::from(index)).ok_or(RingError::Index(index))?;
            let descriptor = Descriptor::load(cell);
            let flags = descriptor.split_flags();
            if flags.is_indirect() {
                if !self.indirect || flags.has_next() {
                    return Err(RingError::MisplacedIndirect);
                }
                return walk_indirect(&IndirectTable::new(memory, descriptor)?, chain);
            }
            chain.add(descriptor, flags)?;
            if !flags.has_next() {
                return Ok(());
            }
            index = descriptor.split_next();
        }
    }

    fn mark(&self, dirty: &DirtyLog, offset: usize, len: usize) {
        dirty.mark(GuestAddr(self.used_addr.0 + offset as u64), len);
    }
}

#[inline(always)]
fn walk_indirect(table: &IndirectTable<'_>, chain: &mut impl Fill) -> Result<(), RingError> {
    let mut index = 0;
    loop {
        let descriptor = table.get(index.into())?;
        let flags = descriptor.split_flags();
        if flags.is_indirect() {
            return Err(RingError::MisplacedIndirect);
        }
        chain.add(descriptor, flags)?;
        if !flags.has_next() {
            return Ok(());
        }
        index = descriptor.split_next();
        if u32::from(index) >= table.count() {
            return Err(RingError::Index(index));
        }
    }
}

/// Where a head is in the available ring. The one after the last is `used_event`.
pub(crate) fn avail_offset(slot: usize) -> usize {
    HEADER_BYTES + slot * size_of::<u16>()
}

/// Where an element is in the used ring. The one after the last is `avail_event`.
pub(crate) fn used_offset(slot: usize) -> usize {
    HEADER_BYTES + slot * size_of::<UsedElement>()
}

impl Ring for Split {
    #[inline]
    fn begin_burst(&mut self, max: usize) -> Result<usize, RingError> {
        if self.replays() > 0 {
            return Ok(max.min(self.replays()));
        }
        let count = self.on_offer(max)?;
        let mut index = self.next_avail;
        for _ in 0..count {
            let head = usize::from(self.head_at(index));
            // A direct chain is mostly three neighbours, which may straddle two lines.
            self.table.prefetch(head);
            self.table.prefetch(head + 2);
            index = index.wrapping_add(1);
        }
        Ok(count)
    }

    #[inline]
    fn prefetch_tables(&self, count: usize, memory: &View) {
        if !self.indirect || count < 2 {
            return;
        }
        let heads = std::iter::successors(Some(self.next_avail), |it| Some(it.wrapping_add(1)));
        let cells = heads.take(count).map_while(|it| self.table.get(usize::from(self.head_at(it))));
        for pointer in cells.map(Descriptor::load).take_while(|it| it.split_flags().is_indirect()) {
            memory.prefetch_ends(pointer.addr, USUAL_TABLE_BYTES);
        }
    }

    #[inline]
    fn prefetch_turnaround(&self) {
        self.avail_header.prefetch(INDEX);
        self.avail.prefetch(self.slot(self.next_avail));
        // The lines of a burst of 16.
        for ahead in [0, 8, 15] {
            self.used.prefetch_for_write(self.slot(self.next_used.wrapping_add(ahead)));
        }
    }

    #[inline(always)]
    fn pop(&mut self, chain: &mut Chain, memory: &View) -> Result<bool, RingError> {
        let replay = self.log.as_ref().and_then(SplitLog::next_replay);
        let head = replay.unwrap_or_else(|| self.head_at(self.next_avail));
        let mut chain = chain.refill();
        self.walk(head, &mut chain, memory)?;
        chain.finish(head, 1)?;
        if let Some(log) = &mut self.log {
            log.popped(head);
        }
        if replay.is_none() {
            self.next_avail = self.next_avail.wrapping_add(1);
        }
        Ok(true)
    }

    #[inline]
    fn publish(&mut self, chains: &[Chain], ids: &[ChainId], dirty: Option<&DirtyLog>) {
        let returned = || ids.iter().map(|id| &chains[usize::from(id.0)]);
        for chain in returned() {
            let slot = self.slot(self.next_used);
            let [head, written] = &self.used[slot];
            head.store(u32::from(chain.driver_id).to_le(), Relaxed);
            written.store(chain.written.to_le(), Relaxed);
            if let Some(dirty) = dirty {
                self.mark(dirty, used_offset(slot), size_of::<UsedElement>());
            }
            self.next_used = self.next_used.wrapping_add(1);
        }
        self.used_header[INDEX].store(self.next_used.to_le(), Release);
        self.unsignalled = self.unsignalled.saturating_add(ids.len());
        if let Some(dirty) = dirty {
            self.mark(dirty, 0, HEADER_BYTES);
        }
        if let Some(log) = &self.log {
            log.published(returned().map(|chain| chain.driver_id), self.next_used);
        }
    }

    fn put_back(&mut self, chains: &[Chain], ids: &[ChainId], dirty: Option<&DirtyLog>) {
        self.offer_again(ids.iter().map(|id| chains[usize::from(id.0)].driver_id).collect(), dirty);
    }

    #[inline]
    fn replays(&self) -> usize {
        self.log.as_ref().map_or(0, SplitLog::replays)
    }

    fn has_available(&self) -> bool {
        self.avail_index() != self.next_avail
    }

    fn set_notifications(&mut self, wanted: bool, dirty: Option<&DirtyLog>) {
        let mut flags = if wanted { 0 } else { USED_F_NO_NOTIFY };
        if let Some(events) = &self.events {
            // `avail_event` cannot say "never", but an index just passed comes again only after 65535
            // more.
            let at = if wanted { self.next_avail } else { self.next_avail.wrapping_sub(1) };
            events.avail_event[0].store(at.to_le(), Relaxed);
            flags = 0;
        }
        self.used_header[FLAGS].store(flags.to_le(), Relaxed);
        if let Some(dirty) = dirty {
            self.mark(dirty, 0, HEADER_BYTES);
            self.mark(dirty, used_offset(self.used.len()), size_of::<u16>());
        }
    }

    #[inline]
    fn wants_interrupt(&mut self) -> bool {
        let published = mem::take(&mut self.unsignalled);
        let Some(events) = &self.events else {
            let flags = u16::from_le(self.avail_header[FLAGS].load(Relaxed));
            return u32::from(flags) & VRING_AVAIL_F_NO_INTERRUPT == 0;
        };
        let awaited = u16::from_le(events.used_event[0].load(Relaxed));
        usize::from(self.next_used.wrapping_sub(awaited).wrapping_sub(1)) < published
    }

    fn position(&self) -> Position {
        Position(self.next_used)
    }
}
