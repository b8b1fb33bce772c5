//! A queue whose chains are done with at once and in order, as a NIC's are.

use std::mem;
use std::sync::atomic::{Ordering, fence};

use guest_mem::{DirtyLog, MemoryMap, Span, View};

use crate::fetched::Fetched;
use crate::ring::{AnyRing, Ring, with_ring};
use crate::{Position, QueueConfig, RingError};

/// What the device does with all of a stream's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The device reads them, as from a transmit queue.
    Read,
    /// The device writes them, as to a receive queue.
    Write,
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
    unsignalled: bool,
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
        let fetched = Fetched::new(map, access == Access::Write);
        let (dirty, batches) = (config.dirty.clone(), config.is_in_order() && !fetched.writable);
        let mut stream = Self { ring, fetched, memory, dirty, batches, unsignalled: false };
        stream.disable_notifications();
        Ok(stream)
    }

    /// Looks at up to `more` further chains. `found` sees each one's first buffer, to prefetch it.
    ///
    /// After an error, the chains before the bad one can be used as usual.
    #[inline(always)]
    pub fn fetch(&mut self, more: usize, found: impl FnMut(Span<'_>)) -> Result<(), RingError> {
        let Self { ring, fetched, memory, .. } = self;
        let before = fetched.len();
        let more = more.min(Self::CAPACITY - before);
        let result = with_ring!(ring, ring => ring.fetch(more, fetched, memory, found));
        // What is read after such a fault is zeros, not the driver's doing.
        if memory.is_faulted() {
            fetched.clear();
            return Err(RingError::MemoryLost);
        }
        result
    }

    /// Whether writes are logged, so that none may be made that is not [noted](Self::set_written).
    #[inline(always)]
    pub fn is_logged(&self) -> bool {
        self.dirty.is_some()
    }

    /// How many chains are fetched.
    #[inline(always)]
    pub fn fetched(&self) -> usize {
        self.fetched.len()
    }

    /// The buffers of the `nth` fetched chain, none of them empty, and their length in all.
    #[inline(always)]
    pub fn chain(&self, nth: usize) -> Option<(&[Span<'_>], usize)> {
        self.fetched.chain(nth)
    }

    /// The buffers of the first chains, as far as each is known to have just one.
    #[inline(always)]
    pub fn plain(&self) -> &[Span<'_>] {
        self.fetched.plain()
    }

    /// Notes that the first `written` bytes of the `nth` fetched chain were written.
    #[inline(always)]
    pub fn set_written(&mut self, nth: usize, written: usize) {
        self.fetched.set_written(nth, written);
    }

    /// Gives `fill` the [`plain`](Self::plain) buffers after the first `from`, for as long as it says
    /// how much it has written to them. Returns how many it filled.
    #[inline(always)]
    pub fn fill_plain(
        &mut self,
        from: usize,
        fill: impl FnMut(Span<'_>) -> Option<usize>,
    ) -> usize {
        self.fetched.fill_plain(from, fill)
    }

    /// Returns the first `count` fetched chains to the driver, all at once, and forgets the rest.
    pub fn release(&mut self, count: usize) {
        let ((entries, are_plain), dirty) = (self.fetched.entries(count), self.dirty.as_ref());
        if let Some(dirty) = dirty {
            for (nth, entry) in entries.iter().enumerate() {
                let mut left = entry.written() as usize;
                for span in self.fetched.chain(nth).map_or(&[][..], |(spans, _)| spans) {
                    dirty.mark_span(&self.memory, span.take(left));
                    left = left.saturating_sub(span.len());
                }
            }
        }
        match &mut self.ring {
            AnyRing::Split(ring) => ring.release(entries, self.batches, dirty),
            AnyRing::Packed(ring) => ring.release(entries, are_plain, self.batches, dirty),
        }
        self.unsignalled |= !entries.is_empty();
        self.fetched.clear();
    }

    /// Whether the driver wants an interrupt for what was released since the last call.
    #[inline]
    pub fn needs_interrupt(&mut self) -> bool {
        mem::take(&mut self.unsignalled) && {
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
