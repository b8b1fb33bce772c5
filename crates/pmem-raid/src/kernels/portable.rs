//! A cache line as eight words, for any processor.

#![expect(unsafe_op_in_unsafe_fn, reason = "the contract is that of `loops`")]

use std::array::from_fn;
use std::hint::black_box;

use super::loops::{Line, kernels};
use super::{Kernels, LINE, write_back};

kernels!(PORTABLE, "portable", Words, 1);

#[derive(Clone, Copy)]
struct Words([u64; 8]);

impl Line for Words {
    type Factor = u8;

    #[inline(always)]
    unsafe fn load(from: *const u8) -> Self {
        Self(from.cast::<[u64; 8]>().read_unaligned())
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8) {
        to.cast::<[u64; 8]>().write_unaligned(self.0);
    }

    #[inline(always)]
    unsafe fn stream(self, to: *mut u8) {
        self.store(to);
        write_back(to, LINE);
    }

    #[inline(always)]
    unsafe fn pin(self) -> Self {
        black_box(self)
    }

    #[inline(always)]
    unsafe fn xor(self, other: Self) -> Self {
        Self(from_fn(|n| self.0[n] ^ other.0[n]))
    }

    #[inline(always)]
    unsafe fn double(self) -> Self {
        const TOPS: u64 = 0x8080_8080_8080_8080;
        Self(self.0.map(|word| ((word & !TOPS) << 1) ^ (((word & TOPS) >> 7) * 0x1d)))
    }

    #[inline(always)]
    unsafe fn factor(constant: u8) -> u8 {
        constant
    }

    #[inline(always)]
    unsafe fn times(mut self, mut factor: u8) -> Self {
        let mut product = Self([0; 8]);
        while factor != 0 {
            if factor & 1 != 0 {
                product = product.xor(self);
            }
            (self, factor) = (self.double(), factor >> 1);
        }
        product
    }
}
