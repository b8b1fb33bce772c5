//! A list of buffers, seen as one run of bytes.

use std::io;
use std::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{GuestAddr, Lease, Mapping, MemoryMap, OutOfRange, Region, Unmapped, kernels};

/// A run of host memory, laid out as the kernel's `iovec`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Segment {
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
}

const _: () = assert!(
    size_of::<Segment>() == size_of::<libc::iovec>()
        && std::mem::offset_of!(Segment, len) == std::mem::offset_of!(libc::iovec, iov_len)
);

/// Buffers in guest memory or in pages of our own, which stay mapped while the list lives.
///
/// The list is a view: writing through it needs no `&mut`. It keeps its capacity when it is
/// refilled, so one that is reused stops allocating.
#[derive(Debug, Default)]
pub struct Scatter {
    /// No segment is empty, and each is within one region of `lease`.
    segments: Vec<Segment>,
    len: usize,
    lease: Option<Lease>,
}

impl Scatter {
    /// An empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty list that takes `segments` buffers without allocating.
    pub fn with_capacity(segments: usize) -> Self {
        Self { segments: Vec::with_capacity(segments), len: 0, lease: None }
    }

    /// One new, page-aligned buffer of zeros that no guest can reach.
    pub fn allocate(len: usize) -> io::Result<Self> {
        Self::of_mapping(Mapping::anonymous(len)?)
    }

    /// One buffer that is all of `mapping`.
    #[doc(hidden)]
    pub fn of_mapping(mapping: Mapping) -> io::Result<Self> {
        let len = mapping.size();
        let region = Region::new(GuestAddr(0), mapping);
        let mut scatter = Self::new();
        scatter.reset(&MemoryMap::new().with(region).map_err(io::Error::other)?.lease());
        scatter.push(GuestAddr(0), len).map_err(io::Error::other)?;
        Ok(scatter)
    }

    /// Empties the list.
    #[inline]
    pub fn clear(&mut self) {
        self.segments.clear();
        self.len = 0;
    }

    /// Empties the list, and makes `lease` the memory that [`push`](Self::push) refers to.
    #[inline]
    pub fn reset(&mut self, lease: &Lease) {
        self.clear();
        if !self.lease.as_ref().is_some_and(|held| held.is(lease)) {
            self.lease = Some(lease.clone());
        }
    }

    /// Appends a guest buffer. On an error, a first part of it may have been appended.
    #[inline(always)]
    pub fn push(&mut self, addr: GuestAddr, len: usize) -> Result<(), Unmapped> {
        let Some(start) = self.lease.as_ref().and_then(|lease| lease.contiguous(addr, len)) else {
            return self.push_pieces(addr, len);
        };
        self.segments.push(Segment { start, len });
        self.len += len;
        Ok(())
    }

    #[cold]
    fn push_pieces(&mut self, addr: GuestAddr, len: usize) -> Result<(), Unmapped> {
        let lease = self.lease.as_ref().ok_or(Unmapped::new(addr, len))?;
        lease.for_each_piece(addr, len, &mut |start, len| {
            self.segments.push(Segment { start, len });
            self.len += len;
        })
    }

    /// Makes this list a view of a part of `source`.
    #[inline(always)]
    pub fn assign(&mut self, source: &Self, part: Range<usize>) -> Result<(), OutOfRange> {
        match &source.lease {
            Some(lease) => self.reset(lease),
            None => self.clear(),
        }
        source.for_each_piece(part.start, part.len(), |piece| self.segments.push(piece))?;
        self.len = part.len();
        Ok(())
    }

    /// The total length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the total length is zero.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Copies a value out, once: what the guest does afterwards cannot change it.
    #[inline]
    pub fn read<T: FromBytes + IntoBytes>(&self, offset: usize) -> Result<T, OutOfRange> {
        let mut value = T::new_zeroed();
        let (to, len) = (value.as_mut_bytes(), size_of::<T>());
        match self.segments.first().and_then(|first| first.after(offset)) {
            // SAFETY: both have `len` bytes. With a constant length, this is a load or two.
            Some(from) if len <= from.len => unsafe {
                kernels::snapshot(from.start, to.as_mut_ptr(), len);
            },
            _ => self.read_into(offset, to)?,
        }
        Ok(value)
    }

    /// Fills `bytes` from the list.
    pub fn read_into(&self, offset: usize, bytes: &mut [u8]) -> Result<(), OutOfRange> {
        let mut to = bytes.as_mut_ptr();
        self.for_each_piece(offset, bytes.len(), |piece| {
            // SAFETY: the piece is mapped, and the pieces add up to the length of `bytes`.
            unsafe { kernels::snapshot(piece.start, to, piece.len) };
            to = to.wrapping_add(piece.len);
        })
    }

    /// Copies `bytes` into the list.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), OutOfRange> {
        let mut from = bytes.as_ptr();
        self.for_each_piece(offset, bytes.len(), |piece| {
            // SAFETY: the piece is mapped, and the pieces add up to the length of `bytes`.
            unsafe { from.copy_to_nonoverlapping(piece.start, piece.len) };
            from = from.wrapping_add(piece.len);
        })
    }

    /// Copies a small value in.
    #[inline]
    pub fn put<T: Immutable + IntoBytes>(
        &self,
        offset: usize,
        value: &T,
    ) -> Result<(), OutOfRange> {
        let (from, len) = (value.as_bytes(), size_of::<T>());
        match self.segments.first().and_then(|first| first.after(offset)) {
            // SAFETY: both have `len` bytes. With a constant length, this is a store or two.
            Some(to) if len <= to.len => unsafe {
                from.as_ptr().copy_to_nonoverlapping(to.start, len)
            },
            _ => self.write(offset, from)?,
        }
        Ok(())
    }

    /// Copies from the start of `source` to the start of this list, until either ends.
    pub fn copy_from(&self, source: &Self) {
        let (mut targets, mut sources) = (self.segments.iter(), source.segments.iter());
        let (mut to, mut from) = (targets.next().copied(), sources.next().copied());
        while let (Some(target), Some(source)) = (to, from) {
            let len = target.len.min(source.len);
            // SAFETY: both segments are mapped and at least `len` long. They may overlap.
            unsafe { source.start.copy_to(target.start, len) };
            to = target.after(len).or_else(|| targets.next().copied());
            from = source.after(len).or_else(|| sources.next().copied());
        }
    }

    /// Sets every byte to zero.
    pub fn zero(&self) {
        for segment in &self.segments {
            // SAFETY: the segment is mapped and writable.
            unsafe { segment.start.write_bytes(0, segment.len) };
        }
    }

    /// Whether every buffer's address and length are multiples of these powers of two.
    #[doc(hidden)]
    #[inline]
    pub fn is_aligned(&self, address: usize, len: usize) -> bool {
        let stray = |s: &Segment| (s.start.addr() & (address - 1)) | (s.len & (len - 1));
        self.segments.iter().all(|segment| stray(segment) == 0)
    }

    /// Starts loading the first byte into the cache.
    #[doc(hidden)]
    #[inline]
    pub fn prefetch_first(&self) {
        if let Some(first) = self.segments.first() {
            kernels::prefetch(first.start);
        }
    }

    /// Starts taking the first byte's cache line for writing.
    #[doc(hidden)]
    #[inline]
    pub fn prefetch_first_for_write(&self) {
        if let Some(first) = self.segments.first() {
            kernels::prefetch_for_write(first.start);
        }
    }

    /// Starts taking the last byte's cache line for writing.
    #[doc(hidden)]
    #[inline]
    pub fn prefetch_last_for_write(&self) {
        if let Some(last) = self.segments.last() {
            kernels::prefetch_for_write(last.last_byte());
        }
    }

    /// Whether the list's memory [is faulted](crate::Mapping::is_faulted), so that what was read
    /// from it may have been zeros, and what was written to it lost.
    #[doc(hidden)]
    #[inline]
    pub fn is_faulted(&self) -> bool {
        crate::sigbus::is_any_tripped()
            && !self.is_empty()
            && self.lease.as_ref().is_some_and(|lease| lease.is_faulted())
    }

    /// Sets the last byte, and returns false if there is none.
    #[doc(hidden)]
    #[inline]
    pub fn set_last(&self, value: u8) -> bool {
        // SAFETY: the byte is mapped and writable.
        self.segments.last().map(|last| unsafe { last.last_byte().write(value) }).is_some()
    }

    /// The buffers as the kernel takes them, valid until the list is changed or dropped.
    #[inline]
    pub fn as_iovecs(&self) -> &[libc::iovec] {
        // SAFETY: `Segment` has the layout of `iovec`.
        unsafe { std::slice::from_raw_parts(self.segments.as_ptr().cast(), self.segments.len()) }
    }

    #[inline]
    pub(crate) fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// Looks each buffer up backwards, so that nothing is kept for this while no one asks.
    pub(crate) fn for_each_guest_range(
        &self,
        part: Range<usize>,
        mut visit: impl FnMut(GuestAddr, usize),
    ) {
        let len = part.end.min(self.len).saturating_sub(part.start);
        // The only error left is a start past the end, where there is nothing to visit.
        let _ = self.for_each_piece(part.start, len, |piece| {
            if let Some(addr) =
                self.lease.as_ref().and_then(|lease| lease.guest_address(piece.start))
            {
                visit(addr, piece.len);
            }
        });
    }

    /// Visits the parts of segments that make up `len` bytes at `offset`.
    #[inline(always)]
    pub(crate) fn for_each_piece(
        &self,
        offset: usize,
        len: usize,
        mut visit: impl FnMut(Segment),
    ) -> Result<(), OutOfRange> {
        if offset > self.len || len > self.len - offset {
            return Err(OutOfRange);
        }
        let (mut skip, mut left) = (offset, len);
        let mut segments = self.segments.iter();
        while left > 0
            && let Some(segment) = segments.next()
        {
            let Some(rest) = segment.after(skip) else {
                skip -= segment.len;
                continue;
            };
            let piece = Segment { start: rest.start, len: left.min(rest.len) };
            visit(piece);
            (skip, left) = (0, left - piece.len);
        }
        Ok(())
    }
}

impl Segment {
    #[inline(always)]
    fn last_byte(self) -> *mut u8 {
        self.start.wrapping_add(self.len - 1)
    }

    /// What is left after `skip` bytes, if anything.
    #[inline(always)]
    pub(crate) fn after(self, skip: usize) -> Option<Self> {
        (skip < self.len)
            .then(|| Self { start: self.start.wrapping_add(skip), len: self.len - skip })
    }
}
