//! A queue whose chains are done with at once and in order, as a NIC's are.

use std::mem;
use std::sync::atomic::{Ordering, fence};

use guest_mem::{DirtyLog, MemoryMap, Span, Spans, View};

use crate::chain::{Fill, MAX_PIECES};
use crate::descriptor::{Descriptor, Flags};
use crate::queue::{AnyRing, Ring, with_ring};
use crate::{MAX_DESCRIPTORS, Position, QueueConfig, RingError};

/// What the device does with all of a stream's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// It reads them, as from a transmit queue.
    Read,
    /// It writes them, as to a receive queue.
    Write,
}

/// A fetched chain.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    /// Its head on a split ring, its buffer ID on a packed one.
    pub(crate) id: u16,
    /// The places that it takes in the ring.
    pub(crate) slots: u16,
    first_span: u16,
    spans: u16,
    len: u32,
    pub(crate) written: u32,
}

/// The chains fetched since the last release.
#[derive(Debug)]
pub(crate) struct Fetched {
    entries: Vec<Entry>,
    spans: Spans,
    /// The buffers of the chains that were walked. Empty ones leave no span, but take time too.
    walked: usize,
    pub(crate) writable: bool,
}

#[expect(clippy::cast_possible_truncation, reason = "spans are limited to a few thousand")]
impl Fetched {
    /// Appends a chain of one buffer, unless the buffer is unusual.
    #[inline(always)]
    pub(crate) fn push_plain(&mut self, id: u16, buffer: Descriptor) -> Option<Span<'_>> {
        let (first_span, len) = (self.spans.as_slice().len() as u16, buffer.len());
        let span = self.spans.push_whole(buffer.addr, len as usize)?;
        self.entries.push(Entry { id, slots: 1, first_span, spans: 1, len, written: 0 });
        Some(span)
    }

    /// Appends the chain that `walk` fills, which returns its ID and its places in the ring.
    /// Returns those places and the first span, or `None` if the chain must wait for room.
    #[inline(never)]
    pub(crate) fn push_walked(
        &mut self,
        walk: impl FnOnce(&mut Walked<'_>) -> Result<(u16, u16), RingError>,
    ) -> Result<Option<(u16, Span<'_>)>, RingError> {
        let first = self.spans.as_slice().len();
        if first.max(self.walked) >= MAX_PIECES {
            return Ok(None);
        }
        let mut chain = Walked { fetched: self, first, buffers: 0, len: 0 };
        let (id, slots) = walk(&mut chain)?;
        let (len, buffers) = (chain.len, chain.buffers);
        self.walked += usize::from(buffers);
        let spans = &self.spans.as_slice()[first..];
        let (first_span, count) = (first as u16, spans.len() as u16);
        self.entries.push(Entry { id, slots, first_span, spans: count, len, written: 0 });
        Ok(Some((slots, spans.first().copied().unwrap_or_default())))
    }

    #[inline(always)]
    fn spans_of(&self, entry: &Entry) -> &[Span<'_>] {
        &self.spans.as_slice()[entry.first_span.into()..][..entry.spans.into()]
    }
}

/// A chain that is being read from a ring.
pub(crate) struct Walked<'a> {
    fetched: &'a mut Fetched,
    first: usize,
    buffers: u16,
    len: u32,
}

impl Fill for Walked<'_> {
    #[inline(always)]
    fn add(&mut self, buffer: Descriptor, flags: Flags) -> Result<(), RingError> {
        if flags.is_writable() != self.fetched.writable {
            return Err(RingError::Direction);
        }
        self.len = self.len.checked_add(buffer.len()).ok_or(RingError::ChainTooLarge)?;
        self.fetched.spans.push(buffer.addr, buffer.len() as usize)?;
        self.buffers += 1;
        let pieces = self.fetched.spans.as_slice().len() - self.first;
        let fits = self.buffers <= MAX_DESCRIPTORS && pieces <= MAX_PIECES;
        if fits { Ok(()) } else { Err(RingError::ChainTooLong) }
    }
}

/// A running queue that holds no chain between bursts, and can move between threads.
///
/// [`fetch`](Self::fetch) looks at chains without taking them. [`release`](Self::release) returns
/// the first few to the driver and forgets the rest, which the next fetch finds again. So the ring
/// itself always says where to go on, even after a crash.
#[derive(Debug)]
pub struct Stream {
    ring: AnyRing,
    fetched: Fetched,
    memory: View,
    dirty: Option<DirtyLog>,
    /// Whether one used entry may stand for all the chains before it (2.7.9, 2.8.8).
    batches: bool,
    unannounced: bool,
}

impl Stream {
    /// The most chains that are fetched at one time.
    pub const CAPACITY: usize = 512;

    pub(crate) fn new(
        config: &QueueConfig,
        map: &MemoryMap,
        access: Access,
    ) -> Result<Self, RingError> {
        let memory = map.view();
        let mut ring = AnyRing::new(config, &memory)?;
        if let AnyRing::Packed(ring) = &mut ring {
            ring.find_position(config.dirty.as_ref());
        }
        let fetched = Fetched {
            entries: Vec::with_capacity(Self::CAPACITY),
            spans: Spans::new(map, 2 * MAX_PIECES + Self::CAPACITY),
            walked: 0,
            writable: access == Access::Write,
        };
        let (dirty, batches) = (config.dirty.clone(), config.is_in_order() && !fetched.writable);
        let mut stream = Self { ring, fetched, memory, dirty, batches, unannounced: false };
        stream.disable_notifications();
        Ok(stream)
    }

    /// Looks at up to `more` further chains. `found` sees each one's first buffer, to prefetch it.
    ///
    /// After an error, the chains before the bad one can be used as usual.
    #[inline(always)]
    pub fn fetch(&mut self, more: usize, found: impl FnMut(Span<'_>)) -> Result<(), RingError> {
        let Self { ring, fetched, memory, .. } = self;
        let before = fetched.entries.len();
        let more = more.min(Self::CAPACITY - before);
        let result = with_ring!(ring, ring => ring.fetch(more, fetched, memory, found));
        // What is read after such a fault is zeros, not the driver's doing.
        if (result.is_err() || fetched.entries.len() > before) && memory.is_faulted() {
            fetched.entries.clear();
            return Err(RingError::MemoryLost);
        }
        result
    }

    /// How many chains are fetched.
    #[inline(always)]
    pub fn fetched(&self) -> usize {
        self.fetched.entries.len()
    }

    /// The buffers of the `nth` fetched chain, none of them empty, and their length in all.
    #[inline(always)]
    pub fn chain(&self, nth: usize) -> Option<(&[Span<'_>], usize)> {
        let entry = self.fetched.entries.get(nth)?;
        Some((self.fetched.spans_of(entry), entry.len as usize))
    }

    /// Notes that the first `written` bytes of the `nth` fetched chain were written.
    #[inline(always)]
    pub fn set_written(&mut self, nth: usize, written: usize) {
        if let Some(entry) = self.fetched.entries.get_mut(nth) {
            entry.written = u32::try_from(written).unwrap_or(u32::MAX).min(entry.len);
        }
    }

    /// Returns the first `count` fetched chains to the driver, all at once, and forgets the rest.
    pub fn release(&mut self, count: usize) {
        let entries = &self.fetched.entries[..count.min(self.fetched.entries.len())];
        if let Some(dirty) = &self.dirty {
            for entry in entries {
                let mut left = entry.written as usize;
                for span in self.fetched.spans_of(entry) {
                    dirty.mark_span(&self.memory, span.take(left));
                    left = left.saturating_sub(span.len());
                }
            }
        }
        with_ring!(&mut self.ring, ring => ring.release(entries, self.batches, self.dirty.as_ref()));
        self.unannounced |= !entries.is_empty();
        self.fetched.entries.clear();
        self.fetched.spans.truncate(0);
        self.fetched.walked = 0;
    }

    /// Whether the driver wants an interrupt for what was released since the last call.
    #[inline]
    pub fn needs_interrupt(&mut self) -> bool {
        mem::take(&mut self.unannounced) && {
            // The driver asks, fences, then looks at the ring: one of us sees the other's store.
            fence(Ordering::SeqCst);
            with_ring!(&mut self.ring, ring => ring.wants_interrupt())
        }
    }

    /// Forgets what is fetched, and asks the driver to notify. Returns false if a chain waits
    /// already, for which no notification may come.
    pub fn enable_notifications(&mut self) -> bool {
        self.release(0);
        with_ring!(&mut self.ring, ring => {
            ring.set_notifications(true, self.dirty.as_ref());
            fence(Ordering::SeqCst);
            !ring.has_available()
        })
    }

    /// Asks the driver not to notify.
    pub fn disable_notifications(&mut self) {
        with_ring!(&mut self.ring, ring => ring.set_notifications(false, self.dirty.as_ref()));
    }

    /// Where the queue goes on.
    pub fn position(&self) -> Position {
        with_ring!(&self.ring, ring => ring.position())
    }
}
