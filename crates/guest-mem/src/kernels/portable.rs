//! The C library's copy, and no hints. Each function's contract is that of its x86-64 twin.

#[inline(always)]
pub(crate) fn prefetch(_: *const u8) {}

#[inline(always)]
pub(crate) fn prefetch_for_write(_: *const u8) {}

#[inline(always)]
pub(crate) fn fence_streams() {}

#[inline]
pub(crate) unsafe fn copy_prefetching(from: *const u8, to: *mut u8, len: usize, _: *const u8) {
    // SAFETY: the caller's promise.
    unsafe { from.copy_to_nonoverlapping(to, len) }
}

#[inline]
pub(crate) unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { from.copy_to_nonoverlapping(to, len) }
}
