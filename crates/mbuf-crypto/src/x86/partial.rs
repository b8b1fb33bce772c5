//! Loads and stores of a vector's first bytes, which touch no others.

use std::arch::x86_64::*;

use super::vector::{Binary, Vector};

/// In each method, `len` is from one byte to a whole vector. Whole blocks are touched only once.
pub(super) trait Partial: Sized {
    /// Loads the first `len` bytes, and zeroes the rest.
    unsafe fn load_first(from: *const u8, len: usize) -> Self;
    unsafe fn store_first(self, to: *mut u8, len: usize);
    /// Keeps the first `len` bytes, and zeroes the rest.
    unsafe fn keep_first(self, len: usize) -> Self;
}

/// A window on this has any number of ones, and then zeros.
static ONES_THEN_ZEROS: [[u8; 32]; 2] = [[0xff; 32], [0; 32]];

#[inline(always)]
unsafe fn ones<V: Vector>(len: usize) -> V {
    V::load(ONES_THEN_ZEROS.as_flattened().as_ptr().add(32 - len))
}

/// Two accesses that overlap cover any length from one `$word` to two.
macro_rules! by_length {
    ($len:ident, $word:ident => $body:expr) => {
        match $len {
            8.. => by_length!(@ u64, $word => $body),
            4.. => by_length!(@ u32, $word => $body),
            2.. => by_length!(@ u16, $word => $body),
            _ => by_length!(@ u8, $word => $body),
        }
    };
    (@ $type:ty, $word:ident => $body:expr) => {{
        type $word = $type;
        $body
    }};
}

impl Partial for __m128i {
    #[inline(always)]
    unsafe fn load_first(from: *const u8, len: usize) -> Self {
        if len == 16 {
            return Self::load(from);
        }
        let value = by_length!(len, Word => {
            let last = len - size_of::<Word>();
            let high = u128::from(from.add(last).cast::<Word>().read_unaligned());
            u128::from(from.cast::<Word>().read_unaligned()) | high << (8 * last)
        });
        std::mem::transmute::<u128, Self>(value)
    }

    #[inline(always)]
    #[expect(clippy::cast_possible_truncation, reason = "each store takes a part of the value")]
    unsafe fn store_first(self, to: *mut u8, len: usize) {
        if len == 16 {
            return self.store(to);
        }
        let value = std::mem::transmute::<Self, u128>(self);
        by_length!(len, Word => {
            let last = len - size_of::<Word>();
            to.cast::<Word>().write_unaligned(value as Word);
            to.add(last).cast::<Word>().write_unaligned((value >> (8 * last)) as Word);
        });
    }

    #[inline(always)]
    unsafe fn keep_first(self, len: usize) -> Self {
        self.and(ones(len))
    }
}

impl Partial for __m256i {
    #[inline(always)]
    unsafe fn load_first(from: *const u8, len: usize) -> Self {
        match len {
            32 => Self::load(from),
            17.. => {
                _mm256_set_m128i(Partial::load_first(from.add(16), len - 16), Vector::load(from))
            }
            _ => Self::widen(Partial::load_first(from, len)),
        }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut u8, len: usize) {
        match len {
            32 => self.store(to),
            17.. => {
                self.block(0).store(to);
                self.block(1).store_first(to.add(16), len - 16);
            }
            _ => self.block(0).store_first(to, len),
        }
    }

    #[inline(always)]
    unsafe fn keep_first(self, len: usize) -> Self {
        self.and(ones(len))
    }
}

impl Partial for __m512i {
    #[inline(always)]
    unsafe fn load_first(from: *const u8, len: usize) -> Self {
        _mm512_maskz_loadu_epi8(u64::MAX >> (64 - len), from.cast())
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut u8, len: usize) {
        _mm512_mask_storeu_epi8(to.cast(), u64::MAX >> (64 - len), self);
    }

    #[inline(always)]
    unsafe fn keep_first(self, len: usize) -> Self {
        _mm512_maskz_mov_epi8(u64::MAX >> (64 - len), self)
    }
}
