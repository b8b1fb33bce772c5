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

/// What overflows from each of eight successive tweaks when they shift by a byte, wrapped,
/// in 16-bit words. Those bytes are all among the first tweak's top bits.
#[inline(always)]
unsafe fn wrap_eight(first: __m128i) -> __m128i {
    let top = first.shuffle_bytes(_mm_set1_epi16(0x0f0e));
    let bytes =
        _mm_srli_epi16::<8>(_mm_mullo_epi16(top, _mm_setr_epi16(1, 2, 4, 8, 16, 32, 64, 128)));
    bytes.xor3(bytes.shl32(1), bytes.shl32(2)).xor(bytes.shl32(7))
}

/// The `index`th vector's tweaks a group further on. That is a multiple of eight blocks, so they
/// shift by bytes. With one block to a vector, a multiplication for each would crowd out AES.
#[inline(always)]
unsafe fn advance<V: Vector>(tweaks: V, index: usize, eight_wrapped: __m128i) -> V {
    let (shifted, overflow) = tweaks.shl_bytes();
    let word = _mm_set_epi64x(-1, !0xffff | (0x0100 + 0x0202 * index as i64));
    shifted.xor(match V::BLOCKS {
        1 => V::widen(eight_wrapped.shuffle_bytes(word)),
        _ => wrap::<V, 0x00>(overflow),
    })
}

/// One group of vectors. Between its rounds, the next group's tweaks are made if they are wanted.
#[inline(always)]
unsafe fn group<V: Vector, const DECRYPT: bool>(
    cipher: &Cipher<'_, V, DECRYPT>,
    tweaks: &[V; GROUP],
    mut next: Option<&mut [V; GROUP]>,
    Span { input, output, .. }: Span,
) {
    let (mut state, eight_wrapped) = ([V::zero(); GROUP], wrap_eight(tweaks[0].block(0)));
    for index in 0..GROUP {
        state[index] = V::load(input.add(index * V::BYTES)).xor3(tweaks[index], cipher.first);
    }
    unroll!(index in [0 1 2 3 4 5 6 7] {
        cipher.round(index + 1, &mut state);
        if let Some(next) = &mut next {
            // Volatile, or the compiler would gather these after the rounds and idle the AES units.
            let tweaks = (&raw const tweaks[index]).read_volatile();
            (&raw mut next[index]).write_volatile(advance(tweaks, index, eight_wrapped));
        }
    });
    cipher.later_rounds(&mut state);
    for index in 0..GROUP {
        cipher.finish(state[index], tweaks[index]).store(output.add(index * V::BYTES));
    }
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
    let (mut number, group_bytes) = (sectors.first, GROUP * V::BYTES);
    let mut upcoming = tweaker.apply(_mm_cvtsi64_si128(number.cast_signed()), Vector::zero());
    let [mut tweaks, mut next] = [&mut [V::zero(); GROUP], &mut [V::zero(); GROUP]];
    while span.len > 0 {
        let (first, mut sector) = (V::splat(upcoming), span.take(sectors.size));
        if span.len > 0 {
            // A sector early, so that its latency is hidden.
            number = number.wrapping_add(sectors.step);
            upcoming = tweaker.apply(_mm_cvtsi64_si128(number.cast_signed()), Vector::zero());
        }
        unroll!(index in [0 1 2 3 4 5 6 7] { tweaks[index] = nth(first, index) });
        while sector.len > group_bytes {
            group(&cipher, tweaks, Some(next), sector.take(group_bytes));
            (tweaks, next) = (next, tweaks);
        }
        if sector.len == group_bytes {
            group(&cipher, tweaks, None, sector);
            continue;
        }
        for &tweak in &tweaks[..sector.len.div_ceil(V::BYTES)] {
            let Span { input, output, len } = sector.take(V::BYTES);
            cipher.apply(V::load_first(input, len).xor(tweak), tweak).store_first(output, len);
        }
    }
}
