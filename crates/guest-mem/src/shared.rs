//! Arrays of atomics in shared memory.

use std::ops::{Deref, Range};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use crate::{Mapping, OutOfRange, kernels};

mod sealed {
    pub trait Sealed {}
}

/// An unsigned atomic integer or an array of them: any bits are valid, and all of them may change.
pub trait Atomic: sealed::Sealed + Send + Sync {}

impl<T: sealed::Sealed + Send + Sync> Atomic for T {}
impl sealed::Sealed for AtomicU8 {}
impl sealed::Sealed for AtomicU16 {}
impl sealed::Sealed for AtomicU32 {}
impl sealed::Sealed for AtomicU64 {}
impl<T: sealed::Sealed, const N: usize> sealed::Sealed for [T; N] {}

/// A slice of atomics in a [`Mapping`], which it keeps alive.
#[derive(Debug)]
pub struct Shared<T> {
    items: *const [T],
    mapping: Arc<Mapping>,
}

// SAFETY: this is a `&[T]` of atomics, together with the owner of its memory.
unsafe impl<T: Atomic> Send for Shared<T> {}
// SAFETY: as above.
unsafe impl<T: Atomic> Sync for Shared<T> {}

impl<T: Atomic> Shared<T> {
    /// `count` items at `offset`, which must be aligned, writable and within the mapping.
    pub fn new(mapping: &Arc<Mapping>, offset: usize, count: usize) -> Result<Self, OutOfRange> {
        let len = count.checked_mul(size_of::<T>()).ok_or(OutOfRange)?;
        let start = mapping.writable_range(offset, len)?.cast::<T>();
        if !start.is_aligned() {
            return Err(OutOfRange);
        }
        Ok(Self { items: std::ptr::slice_from_raw_parts(start, count), mapping: mapping.clone() })
    }

    /// Some of the items, if the range lies within them.
    pub fn part(&self, range: Range<usize>) -> Option<Self> {
        Some(Self { items: self.get(range)?, mapping: self.mapping.clone() })
    }

    /// Starts loading an item into the cache. An index out of range is harmless.
    #[inline]
    pub fn prefetch(&self, index: usize) {
        kernels::prefetch(self.items.cast::<T>().wrapping_add(index).cast());
    }

    /// Starts loading an item that will be written into the cache.
    #[doc(hidden)]
    #[inline]
    pub fn prefetch_for_write(&self, index: usize) {
        kernels::prefetch_for_write(self.items.cast::<T>().wrapping_add(index).cast());
    }
}

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self { items: self.items, mapping: self.mapping.clone() }
    }
}

impl<T: Atomic> Deref for Shared<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: `new` checked bounds and alignment, `mapping` keeps the pages, and atomics are
        // valid with any bits and may change under a shared reference.
        unsafe { &*self.items }
    }
}
