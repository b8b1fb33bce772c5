//! A cache line in AVX2 and AVX-512 registers, and x86's instructions for durability.

#![expect(unsafe_op_in_unsafe_fn, reason = "the contract is that of `loops`")]

use std::arch::asm;
use std::arch::x86_64::*;
use std::sync::LazyLock;

use super::field::{MATRICES, NIBBLES};
use super::loops::{Line, kernels};
use super::{Kernels, LINE};

kernels!(AVX2, "avx2", Ymm, 2, "avx2");
kernels!(AVX512, "avx512", Zmm<false>, 4, "avx512f,avx512bw");
kernels!(GFNI, "avx512-gfni", Zmm<true>, 4, "avx512f,avx512bw,gfni");

/// The x86 kernels that this processor can run, best first.
pub(super) fn available() -> impl Iterator<Item = &'static Kernels> {
    let avx512 = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
    let gfni = avx512 && is_x86_feature_detected!("gfni");
    [(&GFNI, gfni), (&AVX512, avx512), (&AVX2, is_x86_feature_detected!("avx2"))]
        .into_iter()
        .filter_map(|(kernels, usable)| usable.then_some(kernels))
}

#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}

/// Prefetches only into the L2 cache, which can have more misses outstanding.
#[inline(always)]
pub(crate) fn prefetch_far(address: *const u8) {
    // SAFETY: a prefetch never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
}

#[inline(always)]
pub(crate) fn prefetch_for_write(address: *const u8) {
    // SAFETY: a prefetch never faults, and processors without this one take it as a no-op.
    unsafe { asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags)) }
}

#[inline(always)]
pub(super) fn store_fence() {
    // SAFETY: every x86-64 processor has SSE.
    unsafe { _mm_sfence() }
}

/// Starts writing the lines under a range back to memory.
///
/// # Safety
///
/// The range is mapped.
pub(crate) unsafe fn write_back(start: *const u8, len: usize) {
    /// The bits of CLWB and CLFLUSHOPT in leaf 7.
    const CLWB: u32 = 1 << 24;
    const CLFLUSHOPT: u32 = 1 << 23;
    static FEATURES: LazyLock<u32> =
        LazyLock::new(|| if __cpuid(0).eax >= 7 { __cpuid_count(7, 0).ebx } else { 0 });
    let (features, skew) = (*FEATURES, start.addr() % LINE);
    for at in (0..len + skew).step_by(LINE) {
        let line = start.sub(skew).add(at);
        if features & CLWB != 0 {
            asm!("clwb [{}]", in(reg) line, options(nostack, preserves_flags));
        } else if features & CLFLUSHOPT != 0 {
            asm!("clflushopt [{}]", in(reg) line, options(nostack, preserves_flags));
        } else {
            _mm_clflush(line);
        }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
unsafe fn pin_ymm(mut value: __m256i) -> __m256i {
    asm!("/* {} */", inout(ymm_reg) value, options(nomem, nostack, preserves_flags));
    value
}

#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn pin_zmm(mut value: __m512i) -> __m512i {
    asm!("/* {} */", inout(zmm_reg) value, options(nomem, nostack, preserves_flags));
    value
}

#[inline(always)]
unsafe fn nibbles(constant: u8, half: usize) -> __m128i {
    _mm_loadu_si128(NIBBLES[usize::from(constant)][half].as_ptr().cast())
}

#[derive(Clone, Copy)]
struct Ymm(__m256i, __m256i);

impl Ymm {
    /// A shuffle gives 0 for a byte whose top bit is set, so this adds 0x1d just to those.
    #[inline(always)]
    unsafe fn double_half(half: __m256i) -> __m256i {
        let polynomial = _mm256_set1_epi8(0x1d);
        let carry = _mm256_xor_si256(_mm256_shuffle_epi8(polynomial, half), polynomial);
        _mm256_xor_si256(_mm256_add_epi8(half, half), carry)
    }

    #[inline(always)]
    unsafe fn times_half(half: __m256i, factor: Self) -> __m256i {
        let mask = _mm256_set1_epi8(0x0f);
        let high = _mm256_and_si256(_mm256_srli_epi16::<4>(half), mask);
        let low = _mm256_shuffle_epi8(factor.0, _mm256_and_si256(half, mask));
        _mm256_xor_si256(low, _mm256_shuffle_epi8(factor.1, high))
    }
}

impl Line for Ymm {
    type Factor = Self;

    #[inline(always)]
    unsafe fn load(from: *const u8) -> Self {
        Self(_mm256_loadu_si256(from.cast()), _mm256_loadu_si256(from.add(32).cast()))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8) {
        _mm256_storeu_si256(to.cast(), self.0);
        _mm256_storeu_si256(to.add(32).cast(), self.1);
    }

    #[inline(always)]
    unsafe fn stream(self, to: *mut u8) {
        _mm256_stream_si256(to.cast(), self.0);
        _mm256_stream_si256(to.add(32).cast(), self.1);
    }

    #[inline(always)]
    unsafe fn pin(self) -> Self {
        Self(pin_ymm(self.0), pin_ymm(self.1))
    }

    #[inline(always)]
    unsafe fn xor(self, other: Self) -> Self {
        Self(_mm256_xor_si256(self.0, other.0), _mm256_xor_si256(self.1, other.1))
    }

    #[inline(always)]
    unsafe fn double(self) -> Self {
        Self(Self::double_half(self.0), Self::double_half(self.1))
    }

    #[inline(always)]
    unsafe fn factor(constant: u8) -> Self {
        let (low, high) = (nibbles(constant, 0), nibbles(constant, 1));
        Self(_mm256_broadcastsi128_si256(low), _mm256_broadcastsi128_si256(high))
    }

    #[inline(always)]
    unsafe fn times(self, factor: Self) -> Self {
        Self(Self::times_half(self.0, factor), Self::times_half(self.1, factor))
    }
}

/// A cache line in one AVX-512 register. It multiplies by one affine transformation with `GFNI`,
/// and by two shuffles without.
#[derive(Clone, Copy)]
struct Zmm<const GFNI: bool>(__m512i);

impl<const GFNI: bool> Line for Zmm<GFNI> {
    type Factor = [__m512i; 2];

    #[inline(always)]
    unsafe fn load(from: *const u8) -> Self {
        Self(_mm512_loadu_si512(from.cast()))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8) {
        _mm512_storeu_si512(to.cast(), self.0);
    }

    #[inline(always)]
    unsafe fn stream(self, to: *mut u8) {
        _mm512_stream_si512(to.cast(), self.0);
    }

    #[inline(always)]
    unsafe fn pin(self) -> Self {
        Self(pin_zmm(self.0))
    }

    #[inline(always)]
    unsafe fn xor(self, other: Self) -> Self {
        Self(_mm512_xor_si512(self.0, other.0))
    }

    #[inline(always)]
    unsafe fn double(self) -> Self {
        if GFNI {
            return self.times(Self::factor(2));
        }
        let polynomial = _mm512_set1_epi8(0x1d);
        let carry = _mm512_xor_si512(_mm512_shuffle_epi8(polynomial, self.0), polynomial);
        Self(_mm512_xor_si512(_mm512_add_epi8(self.0, self.0), carry))
    }

    #[inline(always)]
    unsafe fn factor(constant: u8) -> [__m512i; 2] {
        if GFNI {
            return [_mm512_set1_epi64(MATRICES[usize::from(constant)].cast_signed()); 2];
        }
        [_mm512_broadcast_i32x4(nibbles(constant, 0)), _mm512_broadcast_i32x4(nibbles(constant, 1))]
    }

    #[inline(always)]
    unsafe fn times(self, factor: [__m512i; 2]) -> Self {
        if GFNI {
            return Self(_mm512_gf2p8affine_epi64_epi8::<0>(self.0, factor[0]));
        }
        let mask = _mm512_set1_epi8(0x0f);
        let high = _mm512_and_si512(_mm512_srli_epi16::<4>(self.0), mask);
        let low = _mm512_shuffle_epi8(factor[0], _mm512_and_si512(self.0, mask));
        Self(_mm512_xor_si512(low, _mm512_shuffle_epi8(factor[1], high)))
    }
}
