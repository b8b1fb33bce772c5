//! XTS on whole sectors of whole blocks.

use std::arch::x86_64::*;

use super::aes::{Cipher, GROUP};
use super::vector::Vector;
use crate::aes::{RoundKeys, Sectors};
use crate::in_out::Span;

/// What the bits shifted out of a tweak stand for: x^128 is x^7 + x^2 + x + 1.
#[inline(always)]
unsafe fn wrap<V: Vector, const HALF: i32>(overflow: V) -> V {
    overflow.clmul::<HALF>(V::splat(_mm_cvtsi32_si128(0x87)))
}

/// The tweaks of a sector's `index`th vector, from that of its first block.
#[inline(always)]
unsafe fn nth<V: Vector>(first: V, index: usize) -> V {
    let (shifted, overflow) = first.shl64_rising((index * V::BLOCKS) as i64);
    shifted.xor3(V::zero().zip_low64(overflow), wrap::<V, 0x01>(overflow))
}

/// The tweaks a group further on. A group has a multiple of eight blocks, so this shifts by bytes.
#[inline(always)]
unsafe fn next_group<V: Vector>(tweaks: V) -> V {
    let (shifted, overflow) = tweaks.shl_bytes();
    shifted.xor(wrap::<V, 0x00>(overflow))
}

#[inline(always)]
pub(super) unsafe fn sectors<V: Vector, const DECRYPT: bool>(
    keys: &RoundKeys,
    tweak_keys: &RoundKeys,
    sectors: &Sectors,
    span: &Span,
) {
    let (cipher, mut span) = (Cipher::<V, DECRYPT>::new(keys), *span);
    let tweaker = Cipher::<__m128i, false>::new(tweak_keys);
    let mut number = sectors.first;
    let mut upcoming = tweaker.apply(_mm_cvtsi64_si128(number.cast_signed()), Vector::zero());
    while span.len > 0 {
        let (first, mut sector) = (V::splat(upcoming), span.take(sectors.size));
        if span.len > 0 {
            // A sector early, so that its latency is hidden.
            number = number.wrapping_add(sectors.step);
            upcoming = tweaker.apply(_mm_cvtsi64_si128(number.cast_signed()), Vector::zero());
        }
        let mut tweaks = [V::zero(); GROUP];
        unroll!(index in [0 1 2 3 4 5 6 7] { tweaks[index] = nth(first, index) });

        while sector.len >= GROUP * V::BYTES {
            let Span { input, output, .. } = sector.take(GROUP * V::BYTES);
            let mut state = [V::zero(); GROUP];
            for index in 0..GROUP {
                state[index] =
                    V::load(input.add(index * V::BYTES)).xor3(tweaks[index], cipher.first);
            }
            state = cipher.middle(state);
            for index in 0..GROUP {
                cipher.finish(state[index], tweaks[index]).store(output.add(index * V::BYTES));
            }
            if sector.len > 0 {
                for tweaks in &mut tweaks {
                    *tweaks = next_group(*tweaks);
                }
            }
        }
        while sector.len > 0 {
            let (Span { input, output, len }, tweak) = (sector.take(V::BYTES), tweaks[0]);
            cipher.apply(V::load_first(input, len).xor(tweak), tweak).store_first(output, len);
            unroll!(index in [0 1 2 3 4 5 6] { tweaks[index] = tweaks[index + 1] });
        }
    }
}
