//! The chains that a [`Stream`] has looked at since its last release.
//!
//! Most are *plain*: one buffer, in one region. Those that come before any other kind need no more
//! than a span and an [`Entry`] each, and are fetched, filled and released in tight loops.

use guest_mem::{MemoryMap, Span, Spans};

use crate::chain::{Fill, MAX_PIECES};
use crate::descriptor::{Descriptor, Flags};
use crate::{MAX_DESCRIPTORS, RingError, Stream};

/// What the driver is told of a chain. It is one word, laid out like a packed descriptor's second.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Entry(u64);

#[expect(clippy::cast_possible_truncation, reason = "these pick fields out of a word")]
impl Entry {
    #[inline(always)]
    fn new(id: u16, slots: u16) -> Self {
        Self(u64::from(id) << 32 | u64::from(slots) << 48)
    }

    #[inline(always)]
    pub(crate) fn written(self) -> u32 {
        self.0 as u32
    }

    /// The chain's head on a split ring, its buffer ID on a packed one.
    #[inline(always)]
    pub(crate) fn id(self) -> u16 {
        (self.0 >> 32) as u16
    }

    /// The places that the chain takes in the ring.
    #[inline(always)]
    pub(crate) fn slots(self) -> u16 {
        (self.0 >> 48) as u16
    }

    /// Records the bytes written. `written` is at most the chain's length, which has 32 bits.
    #[inline(always)]
    fn set_written(&mut self, written: usize) {
        self.0 = self.0 & !u64::from(u32::MAX) | u64::from(written as u32);
    }
}

/// Where a chain has its spans, and their length in all.
#[derive(Clone, Copy, Debug)]
struct Shape {
    first_span: u16,
    spans: u16,
    len: u32,
}

#[derive(Debug)]
pub(crate) struct Fetched {
    entries: Box<[Entry; Stream::CAPACITY]>,
    /// How many chains at the start are plain. Each has the span of its own number.
    plain: usize,
    /// The shapes of the chains that follow the plain ones.
    shapes: Vec<Shape>,
    spans: Spans,
    /// The buffers of the chains that were walked. Empty ones leave no span, but take time too.
    walked: usize,
    pub(crate) writable: bool,
}

#[expect(clippy::cast_possible_truncation, reason = "spans are limited to a few thousand")]
impl Fetched {
    pub(crate) fn new(map: &MemoryMap, writable: bool) -> Self {
        Self {
            entries: Box::new([Entry::default(); Stream::CAPACITY]),
            plain: 0,
            shapes: Vec::with_capacity(Stream::CAPACITY),
            spans: Spans::new(map, 2 * MAX_PIECES + Stream::CAPACITY),
            walked: 0,
            writable,
        }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.plain + self.shapes.len()
    }

    #[inline]
    pub(crate) fn clear(&mut self) {
        (self.plain, self.walked) = (0, 0);
        self.shapes.clear();
        self.spans.truncate(0);
    }

    /// The first `count` entries, and whether all of those are known to be plain.
    #[inline(always)]
    pub(crate) fn entries(&self, count: usize) -> (&[Entry], bool) {
        let count = count.min(self.len());
        (&self.entries[..count], count <= self.plain)
    }

    #[inline(always)]
    pub(crate) fn plain(&self) -> &[Span<'_>] {
        &self.spans.as_slice()[..self.plain]
    }

    #[inline(always)]
    pub(crate) fn chain(&self, nth: usize) -> Option<(&[Span<'_>], usize)> {
        let Some(later) = nth.checked_sub(self.plain) else {
            let span = self.spans.as_slice().get(nth)?;
            return Some((std::slice::from_ref(span), span.len()));
        };
        let Shape { first_span, spans, len } = *self.shapes.get(later)?;
        Some((&self.spans.as_slice()[first_span.into()..][..spans.into()], len as usize))
    }

    #[inline(always)]
    pub(crate) fn set_written(&mut self, nth: usize, written: usize) {
        if let Some((_, len)) = self.chain(nth) {
            self.entries[nth].set_written(written.min(len));
        }
    }

    #[inline(always)]
    pub(crate) fn fill_plain(
        &mut self,
        from: usize,
        mut fill: impl FnMut(Span<'_>) -> Option<usize>,
    ) -> usize {
        let Some(entries) = self.entries.get_mut(from..self.plain) else { return 0 };
        let spans = &self.spans.as_slice()[from..self.plain];
        for (nth, (entry, &span)) in entries.iter_mut().zip(spans).enumerate() {
            let Some(written) = fill(span) else { return nth };
            entry.set_written(written.min(span.len()));
        }
        spans.len()
    }

    /// Appends up to `most` chains of one buffer, for as long as all are plain. `nth_chain` gives
    /// each one's ID and buffer. Returns how many that was.
    #[inline(always)]
    pub(crate) fn push_run(
        &mut self,
        most: usize,
        mut nth_chain: impl FnMut(usize) -> Option<(u16, Descriptor)>,
        found: impl FnMut(Span<'_>),
    ) -> usize {
        if !self.shapes.is_empty() {
            return 0;
        }
        let entries = &mut self.entries[self.plain..][..most];
        let nth_buffer = move |nth: usize| {
            let (id, buffer) = nth_chain(nth)?;
            *entries.get_mut(nth)? = Entry::new(id, 1);
            Some((buffer.addr, buffer.len() as usize))
        };
        let count = self.spans.extend_whole(most, nth_buffer, found);
        self.plain += count;
        count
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
        let (walked, len, buffers) = (walk(&mut chain), chain.len, chain.buffers);
        let (id, slots) = walked.inspect_err(|_| self.spans.truncate(first))?;
        self.walked += usize::from(buffers);
        self.entries[self.plain + self.shapes.len()] = Entry::new(id, slots);
        let spans = &self.spans.as_slice()[first..];
        self.shapes.push(Shape { first_span: first as u16, spans: spans.len() as u16, len });
        Ok(Some((slots, spans.first().copied().unwrap_or_default())))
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
