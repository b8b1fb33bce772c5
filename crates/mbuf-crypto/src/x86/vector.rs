//! The three widths of vector, behind one trait.

use std::arch::x86_64::*;

use super::partial::Partial;

/// Declares operations on two vectors, and their intrinsics from the narrowest up.
macro_rules! binary {
    ($($name:ident: $xmm:ident $ymm:ident $zmm:ident;)*) => {
        /// Operations that work on each 16-byte block by itself.
        pub(super) trait Binary: Copy {
            $(unsafe fn $name(self, other: Self) -> Self;)*
        }
        binary!(__m128i, $($name $xmm)*);
        binary!(__m256i, $($name $ymm)*);
        binary!(__m512i, $($name $zmm)*);
    };
    ($vector:ty, $($name:ident $intrinsic:ident)*) => {
        impl Binary for $vector {
            $(#[inline(always)]
            unsafe fn $name(self, other: Self) -> Self {
                $intrinsic(self, other)
            })*
        }
    };
}

binary! {
    xor: _mm_xor_si128 _mm256_xor_si256 _mm512_xor_si512;
    and: _mm_and_si128 _mm256_and_si256 _mm512_and_si512;
    add32: _mm_add_epi32 _mm256_add_epi32 _mm512_add_epi32;
    add64: _mm_add_epi64 _mm256_add_epi64 _mm512_add_epi64;
    sub64: _mm_sub_epi64 _mm256_sub_epi64 _mm512_sub_epi64;
    shuffle_bytes: _mm_shuffle_epi8 _mm256_shuffle_epi8 _mm512_shuffle_epi8;
    zip_low32: _mm_unpacklo_epi32 _mm256_unpacklo_epi32 _mm512_unpacklo_epi32;
    zip_high32: _mm_unpackhi_epi32 _mm256_unpackhi_epi32 _mm512_unpackhi_epi32;
    zip_low64: _mm_unpacklo_epi64 _mm256_unpacklo_epi64 _mm512_unpacklo_epi64;
    zip_high64: _mm_unpackhi_epi64 _mm256_unpackhi_epi64 _mm512_unpackhi_epi64;
    encrypt: _mm_aesenc_si128 _mm256_aesenc_epi128 _mm512_aesenc_epi128;
    encrypt_last: _mm_aesenclast_si128 _mm256_aesenclast_epi128 _mm512_aesenclast_epi128;
    decrypt: _mm_aesdec_si128 _mm256_aesdec_epi128 _mm512_aesdec_epi128;
    decrypt_last: _mm_aesdeclast_si128 _mm256_aesdeclast_epi128 _mm512_aesdeclast_epi128;
}

/// One, two or four 16-byte blocks. Counts are constants once inlined, and compile to immediates.
pub(super) trait Vector: Binary + Partial {
    const BYTES: usize = size_of::<Self>();
    const BLOCKS: usize = Self::BYTES / 16;
    const WORDS: usize = Self::BYTES / 4;

    #[inline(always)]
    unsafe fn zero() -> Self {
        std::mem::zeroed()
    }

    #[inline(always)]
    unsafe fn load<T>(from: *const T) -> Self {
        from.cast::<Self>().read_unaligned()
    }

    #[inline(always)]
    unsafe fn store<T>(self, to: *mut T) {
        to.cast::<Self>().write_unaligned(self);
    }

    #[inline(always)]
    unsafe fn splat32(word: u32) -> Self {
        Self::load([word; 16].as_ptr())
    }

    #[inline(always)]
    unsafe fn rol32(self, count: i32) -> Self {
        self.shl32(count).xor(self.shr32(32 - count))
    }

    #[inline(always)]
    unsafe fn xor3(self, b: Self, c: Self) -> Self {
        self.xor(b).xor(c)
    }

    /// Each bit from `b` where this has a one, and otherwise from `c`.
    #[inline(always)]
    unsafe fn choose(self, b: Self, c: Self) -> Self {
        b.xor(c).and(self).xor(c)
    }

    #[inline(always)]
    unsafe fn majority(self, b: Self, c: Self) -> Self {
        self.xor(b).and(b.xor(c)).xor(b)
    }

    /// The XOR of the blocks.
    #[inline(always)]
    unsafe fn fold(self) -> __m128i {
        let mut sum = self.block(0);
        for index in 1..Self::BLOCKS {
            sum = sum.xor(self.block(index));
        }
        sum
    }

    #[inline(always)]
    unsafe fn block(self, index: usize) -> __m128i {
        (&raw const self).cast::<__m128i>().add(index).read()
    }

    /// [`Self::gather`] for each of the first four blocks.
    #[inline(always)]
    unsafe fn gather_four(from: &[*const u8]) -> [Self; 4] {
        [
            Self::gather(from, 0),
            Self::gather(from, 16),
            Self::gather(from, 32),
            Self::gather(from, 48),
        ]
    }

    unsafe fn splat(block: __m128i) -> Self;
    /// `block`, followed by zeros.
    unsafe fn widen(block: __m128i) -> Self;
    /// Words, each extended to 64 bits.
    unsafe fn load_extended(from: *const u32) -> Self;
    /// A block at `offset` from each of the first pointers.
    unsafe fn gather(from: &[*const u8], offset: usize) -> Self;
    /// The last block of `previous`, followed by all but the last of these.
    unsafe fn after(self, previous: Self) -> Self;
    unsafe fn shl32(self, count: i32) -> Self;
    unsafe fn shr32(self, count: i32) -> Self;
    /// Shifts each 64 bits left by `count` plus their block's index. Also returns what fell out.
    unsafe fn shl64_rising(self, count: i64) -> (Self, Self);
    /// Shifts each block left by a byte.
    unsafe fn shl_byte(self) -> Self;
    /// Shifts each block left by `BLOCKS` bytes. Also returns what fell out.
    unsafe fn shl_bytes(self) -> (Self, Self);
    unsafe fn shl64(self, count: i32) -> Self;
    unsafe fn swap_halves(self) -> Self;
    unsafe fn clmul<const HALVES: i32>(self, other: Self) -> Self;
}

/// Implements methods whose bodies are one expression each.
macro_rules! methods {
    ($(fn $name:ident $(<const $constant:ident>)? ($($args:tt)*) -> $result:ty = $body:expr;)*) => {
        $(#[inline(always)]
        unsafe fn $name $(<const $constant: i32>)? ($($args)*) -> $result {
            $body
        })*
    };
}

impl Vector for __m128i {
    methods! {
        fn splat(block: __m128i) -> Self = block;
        fn widen(block: __m128i) -> Self = block;
        fn load_extended(from: *const u32) -> Self = _mm_cvtepu32_epi64(_mm_loadl_epi64(from.cast()));
        fn gather(from: &[*const u8], offset: usize) -> Self =
            Self::load(from[0].wrapping_add(offset));
        fn after(self, previous: Self) -> Self = previous;
        fn shl32(self, count: i32) -> Self = _mm_sll_epi32(self, _mm_cvtsi32_si128(count));
        fn shr32(self, count: i32) -> Self = _mm_srl_epi32(self, _mm_cvtsi32_si128(count));
        fn shl64_rising(self, count: i64) -> (Self, Self) = (
            _mm_sll_epi64(self, _mm_cvtsi64_si128(count)),
            _mm_srl_epi64(self, _mm_cvtsi64_si128(64 - count)),
        );
        fn shl_bytes(self) -> (Self, Self) = (_mm_bslli_si128::<1>(self), _mm_bsrli_si128::<15>(self));
        fn shl_byte(self) -> Self = _mm_bslli_si128::<1>(self);
        fn shl64(self, count: i32) -> Self = _mm_sll_epi64(self, _mm_cvtsi32_si128(count));
        fn swap_halves(self) -> Self = _mm_shuffle_epi32::<0x4e>(self);
        fn clmul<const HALVES>(self, other: Self) -> Self = _mm_clmulepi64_si128::<HALVES>(self, other);
    }
}

impl Vector for __m256i {
    methods! {
        fn splat(block: __m128i) -> Self = _mm256_broadcastsi128_si256(block);
        fn widen(block: __m128i) -> Self = _mm256_zextsi128_si256(block);
        fn load_extended(from: *const u32) -> Self = _mm256_cvtepu32_epi64(Vector::load(from));
        fn gather(from: &[*const u8], offset: usize) -> Self =
            _mm256_loadu2_m128i(from[1].wrapping_add(offset).cast(), from[0].wrapping_add(offset).cast());
        fn after(self, previous: Self) -> Self = _mm256_permute2x128_si256::<0x21>(previous, self);
        fn shl32(self, count: i32) -> Self = _mm256_sll_epi32(self, _mm_cvtsi32_si128(count));
        fn shr32(self, count: i32) -> Self = _mm256_srl_epi32(self, _mm_cvtsi32_si128(count));
        fn shl64_rising(self, count: i64) -> (Self, Self) = {
            let counts = _mm256_add_epi64(_mm256_set1_epi64x(count), _mm256_setr_epi64x(0, 0, 1, 1));
            let rest = _mm256_sub_epi64(_mm256_set1_epi64x(64), counts);
            (_mm256_sllv_epi64(self, counts), _mm256_srlv_epi64(self, rest))
        };
        fn shl_bytes(self) -> (Self, Self) =
            (_mm256_bslli_epi128::<2>(self), _mm256_bsrli_epi128::<14>(self));
        fn shl_byte(self) -> Self = _mm256_bslli_epi128::<1>(self);
        fn shl64(self, count: i32) -> Self = _mm256_sll_epi64(self, _mm_cvtsi32_si128(count));
        fn swap_halves(self) -> Self = _mm256_shuffle_epi32::<0x4e>(self);
        fn clmul<const HALVES>(self, other: Self) -> Self =
            _mm256_clmulepi64_epi128::<HALVES>(self, other);
    }
}

impl Vector for __m512i {
    methods! {
        fn splat(block: __m128i) -> Self = _mm512_broadcast_i32x4(block);
        fn widen(block: __m128i) -> Self = _mm512_zextsi128_si512(block);
        fn load_extended(from: *const u32) -> Self = _mm512_cvtepu32_epi64(Vector::load(from));
        fn gather(from: &[*const u8], offset: usize) -> Self = {
            let low = _mm512_castsi256_si512(__m256i::gather(from, offset));
            _mm512_inserti64x4::<1>(low, __m256i::gather(&from[2..], offset))
        };
        fn gather_four(from: &[*const u8]) -> [Self; 4] = {
            let (a, b) = (Self::load(from[0]), Self::load(from[1]));
            let (c, d) = (Self::load(from[2]), Self::load(from[3]));
            let low = (_mm512_shuffle_i64x2::<0x44>(a, b), _mm512_shuffle_i64x2::<0x44>(c, d));
            let high = (_mm512_shuffle_i64x2::<0xee>(a, b), _mm512_shuffle_i64x2::<0xee>(c, d));
            [
                _mm512_shuffle_i64x2::<0x88>(low.0, low.1),
                _mm512_shuffle_i64x2::<0xdd>(low.0, low.1),
                _mm512_shuffle_i64x2::<0x88>(high.0, high.1),
                _mm512_shuffle_i64x2::<0xdd>(high.0, high.1),
            ]
        };
        fn after(self, previous: Self) -> Self = _mm512_alignr_epi64::<6>(self, previous);
        fn shl32(self, count: i32) -> Self = _mm512_sll_epi32(self, _mm_cvtsi32_si128(count));
        fn shr32(self, count: i32) -> Self = _mm512_srl_epi32(self, _mm_cvtsi32_si128(count));
        fn rol32(self, count: i32) -> Self = _mm512_rolv_epi32(self, _mm512_set1_epi32(count));
        fn xor3(self, b: Self, c: Self) -> Self = _mm512_ternarylogic_epi32::<0x96>(self, b, c);
        fn choose(self, b: Self, c: Self) -> Self = _mm512_ternarylogic_epi32::<0xca>(self, b, c);
        fn majority(self, b: Self, c: Self) -> Self = _mm512_ternarylogic_epi32::<0xe8>(self, b, c);
        fn shl64_rising(self, count: i64) -> (Self, Self) = {
            let indices = _mm512_setr_epi64(0, 0, 1, 1, 2, 2, 3, 3);
            let counts = _mm512_add_epi64(_mm512_set1_epi64(count), indices);
            let rest = _mm512_sub_epi64(_mm512_set1_epi64(64), counts);
            (_mm512_sllv_epi64(self, counts), _mm512_srlv_epi64(self, rest))
        };
        fn shl_bytes(self) -> (Self, Self) =
            (_mm512_bslli_epi128::<4>(self), _mm512_bsrli_epi128::<12>(self));
        fn shl_byte(self) -> Self = _mm512_bslli_epi128::<1>(self);
        fn shl64(self, count: i32) -> Self = _mm512_sll_epi64(self, _mm_cvtsi32_si128(count));
        fn swap_halves(self) -> Self = _mm512_shuffle_epi32::<0x4e>(self);
        fn clmul<const HALVES>(self, other: Self) -> Self =
            _mm512_clmulepi64_epi128::<HALVES>(self, other);
    }
}

/// The shuffle that reverses each block.
#[inline(always)]
pub(super) unsafe fn reversal<V: Vector>() -> V {
    V::splat(_mm_set_epi8(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15))
}

/// The shuffle that reverses each 32-bit word.
#[inline(always)]
pub(super) unsafe fn word_reversal<V: Vector>() -> V {
    V::splat(_mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3))
}

/// The least of the first `count` values.
#[inline(always)]
pub(super) unsafe fn least(values: &[u32; 16], count: usize) -> u32 {
    let mut least = u32::MAX;
    for &value in &values[..count] {
        least = least.min(value);
    }
    least
}

/// Takes `step` from the first `count` values, in fours. Returns a bit for each that it used up.
#[inline(always)]
pub(super) unsafe fn count_down(values: &mut [u32; 16], count: usize, step: u32) -> u32 {
    let (step, mut more) = (__m128i::splat32(step), 0);
    for first in (0..count).step_by(4) {
        let left = _mm_sub_epi32(__m128i::load(values[first..].as_ptr()), step);
        left.store(values[first..].as_mut_ptr());
        more |= _mm_movemask_ps(_mm_castsi128_ps(_mm_cmpgt_epi32(left, Vector::zero()))) << first;
    }
    // Without the hint, the compiler would put this off until after the kernel's work.
    std::hint::black_box(!more.cast_unsigned())
}
