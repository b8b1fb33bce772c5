//! Bulk transfers between scatter lists and a mapping that is much larger than the cache.

use std::marker::PhantomData;

use crate::{Mapping, OutOfRange, Scatter, kernels};

/// How far ahead of a copy its source is prefetched.
const STRIDE: usize = 4096;

/// A batch of transfers to and from one [`Mapping`].
///
/// Writes bypass the cache, and other threads are sure to see them only once the copier is
/// dropped: one fence for the batch, where a fence for each 4 KiB would halve the rate.
#[derive(Debug)]
pub struct Copier<'a> {
    mapping: &'a Mapping,
    unfenced: bool,
    /// The fence orders only the thread that wrote.
    _thread: PhantomData<*const ()>,
}

impl<'a> Copier<'a> {
    /// Starts a batch.
    #[inline]
    pub fn new(mapping: &'a Mapping) -> Self {
        Self { mapping, unfenced: false, _thread: PhantomData }
    }

    /// Fills `to` from `offset`, while prefetching the read at `next` that is known to follow.
    #[inline]
    pub fn read(&self, offset: usize, to: &Scatter, next: Option<usize>) -> Result<(), OutOfRange> {
        let mut from = self.mapping.range(offset, to.len())?;
        let end = from.wrapping_add(to.len());
        let next = next.map(|offset| self.mapping.start().wrapping_add(offset));
        for segment in to.segments() {
            let mut rest = Some(*segment);
            while let Some(target) = rest {
                let len = target.len.min(STRIDE);
                let after = from.wrapping_add(len);
                let ahead = if after < end { after } else { next.unwrap_or(from) };
                // SAFETY: both ranges are mapped. They are distinct addresses, since a mapping
                // that is part of a memory map cannot be borrowed for a copier.
                unsafe { kernels::copy_prefetching(from, target.start, len, ahead) };
                (from, rest) = (after, target.after(len));
            }
        }
        Ok(())
    }

    /// Writes `from` at `offset`.
    #[inline]
    pub fn write(&mut self, offset: usize, from: &Scatter) -> Result<(), OutOfRange> {
        let mut to = self.mapping.writable_range(offset, from.len())?;
        self.unfenced = true;
        for segment in from.segments() {
            // SAFETY: as for `read`; `drop` fences.
            unsafe { kernels::stream(segment.start, to, segment.len) };
            to = to.wrapping_add(segment.len);
        }
        Ok(())
    }
}

impl Drop for Copier<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.unfenced {
            kernels::fence_streams();
        }
    }
}
