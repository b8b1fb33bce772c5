//! Private memory, which members' channels read and write as well.

#![expect(unsafe_code, reason = "it forms slices over a mapping")]

use std::io;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::ops::{Deref, DerefMut, Index, IndexMut, Range, RangeBounds};

use guest_mem::{GuestAddr, Lease, Mapping, MemoryMap, Region, Scatter};

/// Page-aligned zeros, which take memory as they are used.
///
/// Whoever lends a range to a request leaves it alone until the request is back. Indexing borrows
/// only its range, so the rest of the buffer can be indexed meanwhile.
pub(crate) struct Buffer {
    lease: Lease,
    bytes: *mut [u8],
    #[cfg(test)]
    era: u64,
}

impl Buffer {
    pub(crate) fn new(len: usize) -> io::Result<Self> {
        #[cfg(test)]
        if let Some(buffer) = reuse::take(len) {
            return Ok(buffer);
        }
        let region = Region::new(GuestAddr(0), Mapping::anonymous(len)?);
        let lease = MemoryMap::new().with(region).map_err(io::Error::other)?.lease();
        let mut whole = Scatter::new();
        whole.reset(&lease);
        whole.push(GuestAddr(0), len).map_err(io::Error::other)?;
        let start = whole.as_iovecs()[0].iov_base.cast();
        Ok(Self {
            lease,
            bytes: std::ptr::slice_from_raw_parts_mut(start, len),
            #[cfg(test)]
            era: reuse::ERA.get(),
        })
    }

    /// Moves the contents to new memory, and leaves the old memory to abandoned requests.
    pub(crate) fn relocate(&mut self) -> io::Result<()> {
        let mut new = Self::new(self.bytes.len())?;
        let mut old = Scatter::new();
        self.lend(Some(0..self.bytes.len()), &mut old);
        old.read_into(0, &mut new).map_err(io::Error::other)?;
        *self = new;
        Ok(())
    }

    /// Makes `list` a view of these ranges.
    pub(crate) fn lend(&self, ranges: impl IntoIterator<Item = Range<usize>>, list: &mut Scatter) {
        list.reset(&self.lease);
        for range in ranges {
            let pushed = list.push(GuestAddr(range.start as u64), range.len());
            debug_assert!(pushed.is_ok());
        }
    }

    fn part(&self, range: impl RangeBounds<usize>) -> *mut [u8] {
        let start = match range.start_bound() {
            Included(&start) => start,
            Excluded(&before) => before + 1,
            Unbounded => 0,
        };
        let end = match range.end_bound() {
            Included(&last) => last + 1,
            Excluded(&end) => end,
            Unbounded => self.bytes.len(),
        };
        assert!(start <= end && end <= self.bytes.len());
        std::ptr::slice_from_raw_parts_mut(self.bytes.cast::<u8>().wrapping_add(start), end - start)
    }
}

impl<R: RangeBounds<usize>> Index<R> for Buffer {
    type Output = [u8];

    fn index(&self, range: R) -> &[u8] {
        // SAFETY: the lease keeps the private mapping, and no request is changing this part.
        unsafe { &*self.part(range) }
    }
}

impl<R: RangeBounds<usize>> IndexMut<R> for Buffer {
    fn index_mut(&mut self, range: R) -> &mut [u8] {
        // SAFETY: as above, and none is reading it.
        unsafe { &mut *self.part(range) }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self[..]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self[..]
    }
}

/// Reuses buffers in tests, which open 100,000 arrays and would spend half their time in `mmap`.
#[cfg(test)]
pub(super) mod reuse {
    use std::cell::{Cell, RefCell};

    use super::{Buffer, Lease};

    thread_local! {
        static UNUSED: RefCell<Vec<(Lease, *mut [u8])>> = const { RefCell::new(Vec::new()) };
        pub(super) static ERA: Cell<u64> = const { Cell::new(0) };
    }

    /// Bars the buffers that are in use from reuse, since an abandoned request may hold any of
    /// them.
    pub(in crate::stripe) fn spoil() {
        ERA.set(ERA.get() + 1);
    }

    pub(super) fn take(len: usize) -> Option<Buffer> {
        let (lease, bytes) = UNUSED.with_borrow_mut(|unused| {
            Some(unused.swap_remove(unused.iter().position(|(_, bytes)| bytes.len() == len)?))
        })?;
        let mut buffer = Buffer { lease, bytes, era: ERA.get() };
        buffer.fill(0);
        Some(buffer)
    }

    impl Drop for Buffer {
        fn drop(&mut self) {
            if self.bytes.len() <= 512 << 10 && self.era == ERA.get() {
                UNUSED.with_borrow_mut(|unused| unused.push((self.lease.clone(), self.bytes)));
            }
        }
    }
}
