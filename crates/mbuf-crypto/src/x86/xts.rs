//! XTS on whole sectors of whole blocks.

use std::arch::x86_64::*;

use super::aes::{Cipher, GROUP};
use super::vector::{Binary, Vector};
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

/// Moves the tweaks on by a group. That has a multiple of eight blocks, so they shift by bytes.
#[inline(always)]
unsafe fn next_group<V: Vector>(tweaks: &mut [V; GROUP]) {
    if V::BLOCKS > 1 {
        for tweaks in tweaks {
            let (shifted, overflow) = tweaks.shl_bytes();
            *tweaks = shifted.xor(wrap::<V, 0x00>(overflow));
        }
        return;
    }
    // A multiplication for each block would crowd out AES. But the eight bytes that
    // overflow are all among the first tweak's top bits, and wrap together in 16-bit words.
    let top = tweaks[0].block(0).shuffle_bytes(_mm_set1_epi16(0x0f0e));
    let bytes =
        _mm_srli_epi16::<8>(_mm_mullo_epi16(top, _mm_setr_epi16(1, 2, 4, 8, 16, 32, 64, 128)));
    let wrapped = bytes.xor3(bytes.shl32(1), bytes.shl32(2)).xor(bytes.shl32(7));
    unroll!(index in [0 1 2 3 4 5 6 7] {
        let pick = _mm_set_epi64x(-1, !0xffff | (0x0100 + 0x0202 * index as i64));
        tweaks[index] = tweaks[index].shl_bytes().0.xor(V::widen(wrapped.shuffle_bytes(pick)));
    });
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
                next_group(&mut tweaks);
            }
        }
        while sector.len > 0 {
            let (Span { input, output, len }, tweak) = (sector.take(V::BYTES), tweaks[0]);
            cipher.apply(V::load_first(input, len).xor(tweak), tweak).store_first(output, len);
            unroll!(index in [0 1 2 3 4 5 6] { tweaks[index] = tweaks[index + 1] });
        }
    }
}
