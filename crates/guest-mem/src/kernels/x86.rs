//! AVX2 copies, Intel's string moves, and the C library's for older processors. AVX-512 measured
//! no faster.

use std::arch::asm;
use std::arch::x86_64::{
    __cpuid, __cpuid_count, __m256i, _MM_HINT_T0, _MM_HINT_T1, _mm_prefetch, _mm_sfence,
    _mm256_loadu_si256, _mm256_storeu_si256, _mm256_stream_si256,
};
use std::sync::LazyLock;

/// The bytes in a cache line.
const LINE: usize = 64;

/// Once this much of a page is asked for, Intel's own prefetcher fetches the rest.
const LEAD: usize = 8 * LINE;

/// On an Ice Lake, `rep movsb` copies pages from memory a fifth faster than vectors do, though not
/// frames. On AMD's cores it has not been measured.
static HAS_FAST_STRINGS: LazyLock<bool> = LazyLock::new(|| {
    const FAST_SHORT_REP_MOV: u32 = 1 << 4;
    let vendor = __cpuid(0);
    [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes).as_flattened() == b"GenuineIntel"
        && vendor.eax >= 7
        && __cpuid_count(7, 0).edx & FAST_SHORT_REP_MOV != 0
});

#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}

#[inline(always)]
pub(crate) fn prefetch_for_write(address: *const u8) {
    // SAFETY: a prefetch never faults, and processors without this one take it as a no-op.
    unsafe { asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags)) }
}

/// Orders this thread's [`stream`]s before its later stores.
#[inline(always)]
pub(crate) fn fence_streams() {
    // SAFETY: every x86-64 processor has SSE.
    unsafe { _mm_sfence() }
}

/// Copies, and prefetches about as much from `ahead` on, which may be any address.
///
/// # Safety
///
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline]
pub(crate) unsafe fn copy_prefetching(from: *const u8, to: *mut u8, len: usize, ahead: *const u8) {
    // SAFETY: the caller's promise, and the feature check.
    unsafe {
        if *HAS_FAST_STRINGS {
            for at in (0..LEAD).step_by(LINE) {
                _mm_prefetch::<_MM_HINT_T1>(ahead.wrapping_add(at).cast());
            }
            move_string(from, to, len);
        } else if is_x86_feature_detected!("avx2") {
            copy_prefetching_avx2(from, to, len, ahead);
        } else {
            from.copy_to_nonoverlapping(to, len);
        }
    }
}

/// Copies without reading the destination into the cache.
///
/// # Safety
///
/// As for [`std::ptr::copy_nonoverlapping`]. Call [`fence_streams`] before telling anyone.
#[inline]
pub(crate) unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise, and the feature check.
    unsafe {
        if is_x86_feature_detected!("avx2") {
            stream_avx2(from, to, len);
        } else {
            from.copy_to_nonoverlapping(to, len);
        }
    }
}

#[inline(always)]
unsafe fn move_string(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: it touches `len` bytes of each, upwards, and later stores are ordered after its own.
    unsafe {
        asm!(
            "rep movsb",
            inout("rsi") from => _, inout("rdi") to => _, inout("rcx") len => _,
            options(nostack, preserves_flags),
        );
    }
}

#[target_feature(enable = "avx2")]
unsafe fn copy_prefetching_avx2(from: *const u8, to: *mut u8, len: usize, ahead: *const u8) {
    let whole = len / LINE * LINE;
    // SAFETY: every access is within the first `len` bytes of `from` and `to`.
    unsafe {
        for at in (0..whole).step_by(LINE) {
            prefetch(ahead.wrapping_add(at));
            let (from, to) = (from.add(at).cast::<__m256i>(), to.add(at).cast::<__m256i>());
            _mm256_storeu_si256(to, _mm256_loadu_si256(from));
            _mm256_storeu_si256(to.add(1), _mm256_loadu_si256(from.add(1)));
        }
        if whole < len {
            from.add(whole).copy_to_nonoverlapping(to.add(whole), len - whole);
        }
    }
}

#[target_feature(enable = "avx2")]
unsafe fn stream_avx2(from: *const u8, to: *mut u8, len: usize) {
    let head = to.align_offset(LINE).min(len);
    let tail = head + (len - head) / LINE * LINE;
    // SAFETY: every access is within the first `len` bytes of `from` and `to`, and `head` aligns
    // the streaming stores.
    unsafe {
        if head > 0 {
            from.copy_to_nonoverlapping(to, head);
        }
        for at in (head..tail).step_by(LINE) {
            let (from, to) = (from.add(at).cast::<__m256i>(), to.add(at).cast::<__m256i>());
            _mm256_stream_si256(to, _mm256_loadu_si256(from));
            _mm256_stream_si256(to.add(1), _mm256_loadu_si256(from.add(1)));
        }
        if tail < len {
            from.add(tail).copy_to_nonoverlapping(to.add(tail), len - tail);
        }
    }
}
