//! XTS on whole sectors of whole blocks.

use std::arch::x86_64::*;
use std::hint::black_box;
use std::mem::MaybeUninit;

use super::aes::{Cipher, GROUP};
use super::vector::{Binary, Vector};
use crate::aes::{RoundKeys, Sectors};
use crate::in_out::Span;

/// What the bits shifted out of a tweak stand for: x^128 is x^7 + x^2 + x + 1.
#[inline(always)]
unsafe fn wrap<V: Vector, const HALF: i32>(overflow: V) -> V {
    overflow.clmul::<HALF>(V::splat(_mm_cvtsi32_si128(0x87)))
}

/// Reduces the overflow by shifts, for values with seven bits to spare. It needs no wide
/// multiplication.
#[inline(always)]
unsafe fn wrap_small<V: Vector>(overflow: V) -> V {
    overflow.xor3(overflow.shl32(1), overflow.shl32(2)).xor(overflow.shl32(7))
}

/// The tweaks of a sector's `index`th vector, from that of its first block.
#[inline(always)]
unsafe fn nth<V: Vector>(first: V, index: usize) -> V {
    let (shifted, overflow) = first.shl64_rising((index * V::BLOCKS) as i64);
    // The low half overflows into the high. Narrower vectors overflow by at most 15 bits.
    let wrapped = match V::BLOCKS {
        4 => wrap::<V, 0x01>(overflow),
        _ => wrap_small(overflow.zip_high64(V::zero())),
    };
    shifted.xor3(V::zero().zip_low64(overflow), wrapped)
}

/// Loads the line at `ahead` from the group's `index`th vector, if that starts one.
#[inline(always)]
unsafe fn prefetch<V: Vector>(input: *const u8, index: usize, ahead: isize) {
    if (index * V::BYTES).is_multiple_of(64) {
        _mm_prefetch::<_MM_HINT_T0>(input.add(index * V::BYTES).wrapping_offset(ahead).cast());
    }
}

/// A sector with several blocks to a vector. Each group's tweaks are the last group's shifted
/// by whole bytes, and are made between its rounds.
#[inline(always)]
unsafe fn wide_sector<V: Vector, const DECRYPT: bool>(
    cipher: &Cipher<'_, V, DECRYPT>,
    first: __m128i,
    mut span: Span,
    ahead: isize,
) {
    let [mut tweaks, mut next] = [&mut [V::zero(); GROUP], &mut [V::zero(); GROUP]];
    unroll!(index in [0 1 2 3 4 5 6 7] { tweaks[index] = nth(V::splat(first), index) });
    while span.len > GROUP * V::BYTES {
        wide_group(cipher, tweaks, Some(next), span.take(GROUP * V::BYTES), ahead);
        (tweaks, next) = (next, tweaks);
    }
    if span.len == GROUP * V::BYTES {
        return wide_group(cipher, tweaks, None, span, ahead);
    }
    for &tweak in &tweaks[..span.len.div_ceil(V::BYTES)] {
        let Span { input, output, len } = span.take(V::BYTES);
        cipher.apply(V::load_first(input, len).xor(tweak), tweak).store_first(output, len);
    }
}

#[inline(always)]
unsafe fn wide_group<V: Vector, const DECRYPT: bool>(
    cipher: &Cipher<'_, V, DECRYPT>,
    tweaks: &[V; GROUP],
    mut next: Option<&mut [V; GROUP]>,
    Span { input, output, .. }: Span,
    ahead: isize,
) {
    let mut state = [V::zero(); GROUP];
    for index in 0..GROUP {
        state[index] = V::load(input.add(index * V::BYTES)).xor3(tweaks[index], cipher.first);
    }
    unroll!(index in [0 1 2 3 4 5 6 7] {
        cipher.round(index + 1, &mut state);
        prefetch::<V>(input, index, ahead);
        if let Some(next) = &mut next {
            // These accesses are volatile, or the compiler would gather these after the rounds and
            // idle the AES units.
            let (shifted, overflow) = (&raw const tweaks[index]).read_volatile().shl_bytes();
            (&raw mut next[index]).write_volatile(shifted.xor(wrap::<V, 0x00>(overflow)));
        }
    });
    cipher.later_rounds(&mut state);
    for index in 0..GROUP {
        cipher.finish(state[index], tweaks[index]).store(output.add(index * V::BYTES));
    }
}

/// What overflows from each of eight successive tweaks when they shift by a byte, wrapped,
/// in 16-bit words. Those bytes are all among the first tweak's top bits.
#[inline(always)]
unsafe fn wrap_eight(first: __m128i) -> __m128i {
    let top = first.shuffle_bytes(_mm_set1_epi16(0x0f0e));
    let bytes =
        _mm_srli_epi16::<8>(_mm_mullo_epi16(top, _mm_setr_epi16(1, 2, 4, 8, 16, 32, 64, 128)));
    wrap_small(bytes)
}

/// The shuffles that move each of those words to the start of an empty block.
const EACH_WORD: [i128; GROUP] = {
    let (mut shuffles, mut index) = ([!0xffff; GROUP], 0);
    while index < GROUP {
        shuffles[index] |= 0x0100 + 0x0202 * index as i128;
        index += 1;
    }
    shuffles
};

/// A sector with one block to a vector, where any other instruction takes time from AES. So tweaks
/// are made in vectors of type `T`, which may be wider, and stored with the first and last round
/// keys.
#[inline(always)]
unsafe fn narrow_sector<V: Vector, T: Vector, const DECRYPT: bool>(
    cipher: &Cipher<'_, V, DECRYPT>,
    first: __m128i,
    mut span: Span,
    ahead: isize,
) {
    let keys = black_box([T::splat(cipher.first.block(0)), T::splat(cipher.last.block(0))]);
    let (mut tweaks, mut buffers) =
        ([T::zero(); GROUP], MaybeUninit::<[[[T; GROUP]; 2]; 2]>::uninit());
    let mut masks = buffers.as_mut_ptr().cast::<[T; GROUP]>();
    let mut next = masks.add(2);
    unroll!(index in [0 1 2 3 4 5 6 7] {
        if index < GROUP / T::BLOCKS {
            tweaks[index] = nth(T::splat(first), index);
            store_masks(tweaks[index], &keys, masks, index);
        }
    });
    while span.len >= GROUP * V::BYTES {
        let (Span { input, output, .. }, mut state) =
            (span.take(GROUP * V::BYTES), [V::zero(); GROUP]);
        for index in 0..GROUP {
            state[index] = V::load(input.add(index * V::BYTES)).xor(*masks.cast::<V>().add(index));
        }
        let wrapped = T::splat(wrap_eight(tweaks[0].block(0)));
        unroll!(round in [0 1 2 3 4 5 6 7] {
            cipher.round(round + 1, &mut state);
            prefetch::<V>(input, round, ahead);
            if round.is_multiple_of(T::BLOCKS) {
                let (index, shuffle) = (round / T::BLOCKS, T::load(EACH_WORD[round..].as_ptr()));
                tweaks[index] = tweaks[index].shl_byte().xor(wrapped.shuffle_bytes(shuffle));
                store_masks(tweaks[index], &keys, next, index);
            }
        });
        cipher.later_rounds(&mut state);
        for index in 0..GROUP {
            let key = *masks.add(1).cast::<V>().add(index);
            cipher.last_round(state[index], key).store(output.add(index * V::BYTES));
        }
        (masks, next) = (next, masks);
    }
    for index in 0..span.len / V::BYTES {
        let (Span { input, output, .. }, mask) =
            (span.take(V::BYTES), *masks.cast::<V>().add(index));
        cipher
            .finish(cipher.middle([V::load(input).xor(mask)])[0], mask.xor(cipher.first))
            .store(output);
    }
}

#[inline(always)]
unsafe fn store_masks<T: Vector>(tweaks: T, keys: &[T; 2], masks: *mut [T; GROUP], index: usize) {
    for end in 0..2 {
        masks.add(end).cast::<T>().add(index).write_volatile(tweaks.xor(keys[end]));
    }
}

/// `V` is the widest vector that AES takes, and `T` the widest that there is.
#[inline(always)]
pub(super) unsafe fn sectors<V: Vector, T: Vector, const DECRYPT: bool>(
    keys: &RoundKeys,
    tweak_keys: &RoundKeys,
    sectors: &Sectors,
    span: &Span,
) {
    let (cipher, mut span) = (Cipher::<V, DECRYPT>::new(keys), *span);
    let (tweaker, mut number) = (Cipher::<__m128i, false>::new(tweak_keys), sectors.first);
    let mut upcoming = tweaker.apply(_mm_cvtsi64_si128(number.cast_signed()), Vector::zero());
    while span.len > 0 {
        let (first, sector) = (upcoming, span.take(sectors.size));
        if span.len > 0 {
            // The tweak is made a sector early, so that its latency is hidden.
            number = number.wrapping_add(sectors.step);
            upcoming = tweaker.apply(_mm_cvtsi64_si128(number.cast_signed()), Vector::zero());
        }
        if const { V::BLOCKS == 1 } {
            narrow_sector::<V, T, DECRYPT>(&cipher, first, sector, sectors.ahead);
        } else {
            wide_sector(&cipher, first, sector, sectors.ahead);
        }
    }
}
