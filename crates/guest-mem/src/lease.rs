//! Address translation.

use std::ops::Deref;
use std::rc::Rc;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Atomic, GuestAddr, MemoryMap, Shared, kernels, sigbus};

/// Up to this many regions, a scan beats a binary search.
const SCAN_LIMIT: usize = 8;

/// A guest named memory that it does not have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{len} bytes at guest address {addr} are not in guest memory")]
pub struct Unmapped {
    addr: GuestAddr,
    len: usize,
}

impl Unmapped {
    pub(crate) fn new(addr: GuestAddr, len: usize) -> Self {
        Self { addr, len }
    }
}

/// A region, flattened for look-up.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    start: u64,
    size: u64,
    host: *mut u8,
}

impl Entry {
    /// An entry that holds no address.
    pub(crate) const EMPTY: Self = Self { start: 0, size: 0, host: std::ptr::null_mut() };

    /// The host address of a range that is not empty and lies within this region.
    #[inline(always)]
    #[expect(clippy::cast_possible_truncation, reason = "a region's size came from a usize")]
    pub(crate) fn contiguous(self, addr: GuestAddr, len: usize) -> Option<*mut u8> {
        let offset = addr.0.wrapping_sub(self.start);
        let room = self.size.checked_sub(offset)?;
        (len.wrapping_sub(1) < room as usize).then(|| self.host.wrapping_add(offset as usize))
    }
}

/// A [`MemoryMap`], ready for translating addresses.
#[derive(Debug)]
pub struct View {
    /// An entry for each of the map's regions.
    entries: Box<[Entry]>,
    map: MemoryMap,
}

// SAFETY: the entries point into `map`, whose pages any thread may access at any time.
unsafe impl Send for View {}

/// One thread's hold on a [`MemoryMap`]. Cloning it costs no atomic operation.
#[derive(Clone, Debug)]
pub struct Lease(Rc<View>);

impl Lease {
    pub(crate) fn new(map: MemoryMap) -> Self {
        Self(Rc::new(View::new(map)))
    }

    #[inline]
    pub(crate) fn is(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl Deref for Lease {
    type Target = View;

    #[inline(always)]
    fn deref(&self) -> &View {
        &self.0
    }
}

impl View {
    pub(crate) fn new(map: MemoryMap) -> Self {
        let entries = map.regions.iter().map(|region| Entry {
            start: region.start.0,
            size: region.mapping.size() as u64,
            host: region.mapping.start(),
        });
        Self { entries: entries.collect(), map }
    }

    /// Copies a value out of guest memory. It need not be aligned or within one region.
    #[inline]
    pub fn read<T: FromBytes + IntoBytes>(&self, addr: GuestAddr) -> Result<T, Unmapped> {
        let mut value = T::new_zeroed();
        let mut to = value.as_mut_bytes().as_mut_ptr();
        let mut copy = |from: *mut u8, len| {
            // SAFETY: the piece is mapped, and the pieces add up to the size of `value`.
            unsafe { kernels::snapshot(from, to, len) };
            to = to.wrapping_add(len);
        };
        match self.contiguous(addr, size_of::<T>()) {
            Some(from) => copy(from, size_of::<T>()),
            None => self.for_each_piece(addr, size_of::<T>(), &mut copy)?,
        }
        Ok(value)
    }

    /// Copies a value into guest memory. On an error, a first part of it may have been written.
    #[inline]
    pub fn write<T>(&self, addr: GuestAddr, value: &T) -> Result<(), Unmapped>
    where
        T: IntoBytes + Immutable + ?Sized,
    {
        let mut from = value.as_bytes().as_ptr();
        let mut copy = |to: *mut u8, len| {
            // SAFETY: the piece is mapped, and the pieces add up to the size of `value`.
            unsafe { from.copy_to_nonoverlapping(to, len) };
            from = from.wrapping_add(len);
        };
        match self.contiguous(addr, size_of_val(value)) {
            Some(to) => copy(to, size_of_val(value)),
            None => self.for_each_piece(addr, size_of_val(value), &mut copy)?,
        }
        Ok(())
    }

    /// `count` atomics at `addr`, if they are aligned and within one region.
    #[doc(hidden)]
    pub fn shared<T: Atomic>(&self, addr: GuestAddr, count: usize) -> Option<Shared<T>> {
        let region = self.map.regions.iter().rfind(|region| region.start <= addr)?;
        let offset = usize::try_from(addr.0 - region.start.0).ok()?;
        Shared::new(&region.mapping, offset, count).ok()
    }

    /// Starts loading the first and the last of `len` bytes into the cache, if they are mapped.
    #[doc(hidden)]
    #[inline]
    pub fn prefetch_ends(&self, addr: GuestAddr, len: usize) {
        if let Some(start) = self.contiguous(addr, len) {
            crate::kernels::prefetch(start);
            crate::kernels::prefetch(start.wrapping_add(len - 1));
        }
    }

    /// Whether any region [is faulted](crate::Mapping::is_faulted).
    #[inline]
    pub fn is_faulted(&self) -> bool {
        sigbus::is_any_tripped()
            && self.map.regions.iter().any(|region| region.mapping.is_faulted())
    }

    /// The host address of a range that is not empty and lies within one region, as nearly all do.
    #[inline(always)]
    pub(crate) fn contiguous(&self, addr: GuestAddr, len: usize) -> Option<*mut u8> {
        let (host, room) = self.translate(addr.0)?;
        (len.wrapping_sub(1) < room).then_some(host)
    }

    /// Visits the host ranges behind any guest range.
    #[cold]
    pub(crate) fn for_each_piece(
        &self,
        addr: GuestAddr,
        len: usize,
        visit: &mut dyn FnMut(*mut u8, usize),
    ) -> Result<(), Unmapped> {
        let (mut at, mut left) = (addr.0, len);
        while left > 0 {
            let (host, room) = self.translate(at).ok_or(Unmapped::new(addr, len))?;
            let piece = left.min(room);
            visit(host, piece);
            at += piece as u64;
            left -= piece;
        }
        Ok(())
    }

    /// The guest address of a host address in this map.
    pub(crate) fn guest_address(&self, host: *mut u8) -> Option<GuestAddr> {
        self.entries.iter().find_map(|entry| {
            let offset = host.addr().wrapping_sub(entry.host.addr()) as u64;
            (offset < entry.size).then(|| GuestAddr(entry.start + offset))
        })
    }

    /// The host address of `addr`, and the bytes from there to the end of its region.
    #[inline(always)]
    #[expect(clippy::cast_possible_truncation, reason = "a region's size came from a usize")]
    fn translate(&self, addr: u64) -> Option<(*mut u8, usize)> {
        let entry = self.find(addr)?;
        let offset = addr - entry.start;
        Some((entry.host.wrapping_add(offset as usize), (entry.size - offset) as usize))
    }

    #[inline(always)]
    pub(crate) fn find(&self, addr: u64) -> Option<&Entry> {
        let entries = &self.entries[..];
        let candidates = if entries.len() <= SCAN_LIMIT { entries } else { search(entries, addr) };
        candidates.iter().find(|entry| addr.wrapping_sub(entry.start) < entry.size)
    }
}

/// The one entry that may hold `addr`, if any.
#[inline(never)]
fn search(entries: &[Entry], addr: u64) -> &[Entry] {
    let end = entries.partition_point(|entry| entry.start <= addr);
    &entries[end.saturating_sub(1)..end]
}
