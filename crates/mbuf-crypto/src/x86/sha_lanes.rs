//! Hashing of one message in each lane: a lane to each word of a vector, or a pair with SHA-NI.

use std::arch::x86_64::*;

use super::vector::{Binary, Vector, count_down, least, word_reversal};
use crate::Hash;
use crate::kernels::{LaneSet, lanes_of};
use crate::sha::{BLOCK, InnerRegisters, OuterRegisters, State};

/// A state as the SHA instructions take it.
pub(super) type Packed = [__m128i; 2];

/// A hash's compression function, in both forms.
pub(super) trait Compress {
    const HASH: Hash;
    const WORDS: usize = Self::HASH.digest_len() / 4;

    /// Each vector has the same word of every lane.
    unsafe fn across<V: Vector>(state: &mut [V; 8], block: [V; 16]);

    /// Two lanes at once, so that each hides the other's latency.
    unsafe fn pair(states: &mut [Packed; 2], blocks: [[__m128i; 4]; 2]);
    unsafe fn pack(state: State) -> Packed;
    unsafe fn unpack(packed: Packed) -> State;
    /// Puts four words in the order that `pair` takes.
    unsafe fn arrange(words: __m128i) -> __m128i;
}

/// The block that HMAC's outer hash takes, but for the inner digest at its start.
#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "a small constant")]
fn outer_padding<C: Compress>() -> [u32; 16] {
    let mut block = [0; 16];
    block[C::WORDS] = 1 << 31;
    block[15] = 8 * (BLOCK + 4 * C::WORDS) as u32;
    block
}

#[inline(always)]
pub(super) unsafe fn inner_across<V: Vector, C: Compress>(
    registers: &mut InnerRegisters,
    busy: LaneSet,
) -> LaneSet {
    // Idle lanes read what a busy one does.
    let model = busy.trailing_zeros() as usize % 16;
    for lane in lanes_of(((1 << V::WORDS) - 1) & !busy) {
        registers.left[lane] = registers.left[model];
        registers.tail_blocks[lane] = registers.tail_blocks[model];
        registers.message_end[lane] = registers.message_end[model];
        registers.tail_end[lane] = registers.tail_end[model];
    }
    let (blocks, mut state) = (least(&registers.left, V::WORDS), [V::zero(); 8]);
    for word in 0..C::WORDS {
        state[word] = V::load(&registers.states.0[word]);
    }
    for done in 0..blocks {
        let mut sources = [std::ptr::null(); 16];
        for lane in 0..V::WORDS {
            sources[lane] = registers.block(lane, registers.left[lane] - done);
        }
        C::across(&mut state, transposed(&sources));
    }
    for word in 0..C::WORDS {
        state[word].store(&raw mut registers.states.0[word]);
    }
    count_down(&mut registers.left, V::WORDS, blocks) & busy
}

/// A block from each lane, as big-endian words.
#[inline(always)]
unsafe fn transposed<V: Vector>(sources: &[*const u8; 16]) -> [V; 16] {
    let mut words = [V::zero(); 16];
    unroll!(quarter in [0 1 2 3] {
        let mut rows = [V::zero(); 4];
        unroll!(row in [0 1 2 3] {
            rows[row] = V::gather(&sources[row..], 4, 16 * quarter).shuffle_bytes(word_reversal());
        });
        let [a, b, c, d] = rows;
        let (ab_low, cd_low) = (a.zip_low32(b), c.zip_low32(d));
        let (ab_high, cd_high) = (a.zip_high32(b), c.zip_high32(d));
        words[4 * quarter] = ab_low.zip_low64(cd_low);
        words[4 * quarter + 1] = ab_low.zip_high64(cd_low);
        words[4 * quarter + 2] = ab_high.zip_low64(cd_high);
        words[4 * quarter + 3] = ab_high.zip_high64(cd_high);
    });
    words
}

#[inline(always)]
pub(super) unsafe fn outer_across<V: Vector, C: Compress>(
    registers: &mut OuterRegisters,
    count: usize,
) {
    for first in (0..count.min(16)).step_by(V::WORDS) {
        let (mut state, mut block) = ([V::zero(); 8], [V::zero(); 16]);
        for (vector, word) in block.iter_mut().zip(outer_padding::<C>()) {
            *vector = V::splat32(word);
        }
        for word in 0..C::WORDS {
            state[word] = V::load(registers.states.0[word].as_ptr().add(first));
            block[word] = V::load(registers.digests.0[word].as_ptr().add(first));
        }
        C::across(&mut state, block);
        for word in 0..C::WORDS {
            state[word].store(registers.states.0[word].as_mut_ptr().add(first));
        }
    }
}

/// Takes the first two of the `busy` lanes, of which there must be as many.
#[inline(always)]
pub(super) unsafe fn inner_pair<C: Compress>(
    registers: &mut InnerRegisters,
    busy: LaneSet,
) -> LaneSet {
    let lanes = [busy, busy & (busy - 1)].map(|set| set.trailing_zeros() as usize % 16);
    let left = lanes.map(|lane| registers.left[lane]);
    let (blocks, mut states) = (left[0].min(left[1]), [[Vector::zero(); 2]; 2]);
    for side in 0..2 {
        states[side] = C::pack(registers.states.get(C::HASH, lanes[side]));
    }
    for done in 0..blocks {
        let mut words = [[Vector::zero(); 4]; 2];
        for side in 0..2 {
            let block = registers.block(lanes[side], left[side] - done);
            for quarter in 0..4 {
                let bytes = __m128i::load(block.add(16 * quarter));
                words[side][quarter] = C::arrange(bytes.shuffle_bytes(word_reversal()));
            }
        }
        C::pair(&mut states, words);
    }
    let mut ended = 0;
    for side in 0..2 {
        registers.states.set(C::HASH, lanes[side], &C::unpack(states[side]));
        registers.left[lanes[side]] = left[side] - blocks;
        ended |= LaneSet::from(left[side] == blocks) << lanes[side];
    }
    ended
}

#[inline(always)]
pub(super) unsafe fn outer_pairs<C: Compress>(registers: &mut OuterRegisters, count: usize) {
    for first in (0..count.min(16).div_ceil(2)).map(|pair| 2 * pair) {
        let (mut states, mut words) = ([[Vector::zero(); 2]; 2], [[Vector::zero(); 4]; 2]);
        for side in 0..2 {
            states[side] = C::pack(registers.states.get(C::HASH, first + side));
            let (mut block, digest) =
                (outer_padding::<C>(), registers.digests.get(C::HASH, first + side));
            block[..C::WORDS].copy_from_slice(&digest[..C::WORDS]);
            for quarter in 0..4 {
                let word = |index: usize| block[4 * quarter + index].cast_signed();
                words[side][quarter] =
                    C::arrange(_mm_setr_epi32(word(0), word(1), word(2), word(3)));
            }
        }
        C::pair(&mut states, words);
        for side in 0..2 {
            registers.states.set(C::HASH, first + side, &C::unpack(states[side]));
        }
    }
}
