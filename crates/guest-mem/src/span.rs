//! Single buffers, for frames: too small and too many to give each a list of its own.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ptr::NonNull;

use zerocopy::{FromBytes, IntoBytes};

use crate::lease::Entry;
use crate::scatter::Segment;
use crate::{GuestAddr, MemoryMap, Unmapped, View, kernels};

/// A run of bytes in guest memory or in a borrowed buffer, which is only ever copied to and from.
///
/// No method fails: each goes as far as the span reaches.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Span<'a>(Segment, PhantomData<&'a [Cell<u8>]>);

impl<'a> From<&'a mut [u8]> for Span<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self(Segment { start: bytes.as_mut_ptr(), len: bytes.len() }, PhantomData)
    }
}

impl Default for Span<'_> {
    #[inline]
    fn default() -> Self {
        Self(Segment { start: NonNull::dangling().as_ptr(), len: 0 }, PhantomData)
    }
}

impl Span<'_> {
    /// The length in bytes.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.len
    }

    /// Whether the length is zero.
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.0.len == 0
    }

    /// What follows the first `count` bytes.
    #[inline(always)]
    #[must_use]
    pub fn skip(self, count: usize) -> Self {
        let count = count.min(self.0.len);
        Self(Segment { start: self.0.start.wrapping_add(count), len: self.0.len - count }, self.1)
    }

    /// The first `count` bytes.
    #[inline(always)]
    #[must_use]
    pub fn take(self, count: usize) -> Self {
        Self(Segment { start: self.0.start, len: count.min(self.0.len) }, self.1)
    }

    /// Copies bytes out, once: what the guest does afterwards cannot change them. Returns how many.
    #[inline(always)]
    pub fn read(self, bytes: &mut [u8]) -> usize {
        let len = bytes.len().min(self.0.len);
        // SAFETY: both have `len` bytes, and no reference to a span's bytes exists.
        unsafe { kernels::copy_frame(self.0.start, bytes.as_mut_ptr(), len) };
        std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
        len
    }

    /// Copies bytes in, and returns how many.
    #[inline(always)]
    pub fn write(self, bytes: &[u8]) -> usize {
        let len = bytes.len().min(self.0.len);
        // SAFETY: as for `read`.
        unsafe { kernels::copy_frame(bytes.as_ptr(), self.0.start, len) };
        len
    }

    /// Copies a value out, once, if the span has room for one.
    #[inline(always)]
    pub fn get<T: FromBytes>(self) -> Option<T> {
        // SAFETY: the span has that many bytes, and any of them make a value.
        let read = || unsafe { self.0.start.cast::<T>().read_unaligned() };
        let value = (size_of::<T>() <= self.0.len).then(read);
        std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
        value
    }

    /// Writes a value, if the span has room for it.
    #[inline(always)]
    pub fn set<T: IntoBytes>(self, value: T) {
        if size_of::<T>() <= self.0.len {
            // SAFETY: the span has that many bytes, and the value has no padding.
            unsafe { self.0.start.cast::<T>().write_unaligned(value) }
        }
    }

    /// Writes a value, if the span has room for it and holds another. A cache line that is not
    /// written stays with its reader.
    #[doc(hidden)]
    #[inline(always)]
    pub fn update<T: FromBytes + IntoBytes + PartialEq>(self, value: T) {
        let place = self.0.start.cast::<T>();
        // SAFETY: as for `get`, and the value has no padding.
        unsafe {
            if size_of::<T>() <= self.0.len && place.read_unaligned() != value {
                place.write_unaligned(value);
            }
        }
    }

    /// Copies from another span, and returns how many bytes that was.
    #[inline(always)]
    pub fn copy_from(self, source: Span<'_>) -> usize {
        let len = source.0.len.min(self.0.len);
        // SAFETY: both have `len` bytes. They may overlap.
        unsafe { kernels::copy_frame(source.0.start, self.0.start, len) };
        len
    }

    /// Starts loading the byte at `offset` into the cache. One out of range is harmless.
    #[doc(hidden)]
    #[inline(always)]
    pub fn prefetch(self, offset: usize) {
        kernels::prefetch(self.0.start.wrapping_add(offset));
    }

    /// Like [`prefetch`](Self::prefetch), for a byte that will be written.
    #[doc(hidden)]
    #[inline(always)]
    pub fn prefetch_for_write(self, offset: usize) {
        kernels::prefetch_for_write(self.0.start.wrapping_add(offset));
    }

    /// The span as the kernel takes it.
    #[inline]
    pub fn as_iovec(self) -> libc::iovec {
        libc::iovec { iov_base: self.0.start.cast(), iov_len: self.0.len }
    }

    pub(crate) fn start(self) -> *mut u8 {
        self.0.start
    }
}

/// A list of buffers in one guest's memory, which it keeps mapped. It can move between threads.
#[derive(Debug)]
pub struct Spans {
    /// No segment is empty, and each is within one region of `memory`.
    segments: Vec<Segment>,
    memory: View,
}

// SAFETY: the segments point into `memory`, whose pages any thread may access at any time.
unsafe impl Send for Spans {}

impl Spans {
    /// An empty list that takes `capacity` spans without allocating.
    pub fn new(memory: &MemoryMap, capacity: usize) -> Self {
        Self { segments: Vec::with_capacity(capacity), memory: memory.view() }
    }

    /// Appends a buffer if it is one span, as nearly all are, and returns that.
    #[inline(always)]
    pub fn push_whole(&mut self, addr: GuestAddr, len: usize) -> Option<Span<'_>> {
        let segment = Segment { start: self.memory.contiguous(addr, len)?, len };
        self.segments.push(segment);
        Some(Span(segment, PhantomData))
    }

    /// Appends up to `most` buffers that `nth_buffer` gives, for as long as each is one span and
    /// there is capacity, and shows each to `added`. Returns how many that was.
    #[inline(always)]
    pub fn extend_whole(
        &mut self,
        most: usize,
        mut nth_buffer: impl FnMut(usize) -> Option<(GuestAddr, usize)>,
        mut added: impl FnMut(Span<'_>),
    ) -> usize {
        let places = self.segments.spare_capacity_mut();
        let (most, mut count, mut region) = (most.min(places.len()), 0, Entry::EMPTY);
        while count < most
            && let Some((addr, len)) = nth_buffer(count)
        {
            let mut start = region.contiguous(addr, len);
            if start.is_none() {
                region = region_of(&self.memory, addr).copied().unwrap_or(Entry::EMPTY);
                start = region.contiguous(addr, len);
            }
            let Some(start) = start else { break };
            added(Span(*places[count].write(Segment { start, len }), PhantomData));
            count += 1;
        }
        // SAFETY: that many more have been written.
        unsafe { self.segments.set_len(self.segments.len() + count) };
        count
    }

    /// Appends any buffer, as a span for each region that it is in. On an error, a first part of
    /// it may have been appended.
    #[inline]
    pub fn push(&mut self, addr: GuestAddr, len: usize) -> Result<(), Unmapped> {
        if self.push_whole(addr, len).is_some() {
            return Ok(());
        }
        let mut push = |start, len| self.segments.push(Segment { start, len });
        self.memory.for_each_piece(addr, len, &mut push)
    }

    /// Keeps only the first `count` spans.
    #[inline]
    pub fn truncate(&mut self, count: usize) {
        self.segments.truncate(count);
    }

    /// The spans.
    #[inline(always)]
    pub fn as_slice(&self) -> &[Span<'_>] {
        // SAFETY: a span is a segment, and these stay mapped while `self` is borrowed.
        unsafe { std::slice::from_raw_parts(self.segments.as_ptr().cast(), self.segments.len()) }
    }
}

/// This is out of line, so that a loop keeps only its last region in registers.
#[cold]
#[inline(never)]
fn region_of(memory: &View, addr: GuestAddr) -> Option<&Entry> {
    memory.find(addr.0)
}
