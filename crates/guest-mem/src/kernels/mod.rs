//! Copies and cache hints, tuned for x86-64 and plain elsewhere.

#[cfg(not(target_arch = "x86_64"))]
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(not(target_arch = "x86_64"))]
pub(crate) use portable::*;
#[cfg(target_arch = "x86_64")]
pub(crate) use x86::*;

/// Copies shared bytes so that the compiler cannot read the source again in place of the copy.
///
/// # Safety
///
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
pub(crate) unsafe fn snapshot(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { from.copy_to_nonoverlapping(to, len) };
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
}

/// Copies a frame or a part of one. Up to a cache line takes no call.
///
/// # Safety
///
/// As for [`std::ptr::copy`].
#[inline(always)]
pub(crate) unsafe fn copy_frame(from: *const u8, to: *mut u8, len: usize) {
    const WORD: usize = size_of::<u128>();
    // SAFETY: the caller's promise; the four words cover `len` bytes and no more.
    unsafe {
        if (2 * WORD..=4 * WORD).contains(&len) {
            let load = |at: usize| from.add(at).cast::<u128>().read_unaligned();
            let store = |at: usize, word| to.add(at).cast::<u128>().write_unaligned(word);
            let (third, fourth) = (len - 2 * WORD, len - WORD);
            let words = (load(0), load(WORD), load(third), load(fourth));
            store(0, words.0);
            store(WORD, words.1);
            store(third, words.2);
            store(fourth, words.3);
        } else {
            from.copy_to(to, len);
        }
    }
}
