//! Hashing of one message in each lane: a lane to each word of a vector, or a pair with SHA-NI.

use std::arch::x86_64::*;

use super::partial::Partial;
use super::vector::{Binary, Vector, count_down, least, word_reversal};
use crate::Hash;
use crate::kernels::{LaneSet, lanes_of};
use crate::sha::{BLOCK, InnerRegisters, OuterRegisters, States};

/// A state as the SHA instructions take it.
pub(super) type Packed = [__m128i; 2];

/// A hash's compression function, in both forms.
pub(super) trait Compress {
    const HASH: Hash;
    const WORDS: usize = Self::HASH.digest_len() / 4;

    /// Each vector has the same word of every lane.
    unsafe fn across<V: Vector>(state: &mut [V; 8], block: [V; 16]);

    /// The rounds of two lanes at once, so that each hides the other's latency.
    unsafe fn pair(states: [Packed; 2], blocks: [[__m128i; 4]; 2]) -> [Packed; 2];
    /// Packs a state's two halves.
    unsafe fn pack(halves: [__m128i; 2]) -> Packed;
    unsafe fn unpack(packed: Packed) -> [__m128i; 2];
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
    // Progress is recorded before the work, so that the scheduler's branches need not wait for it.
    let blocks = least(&registers.left, V::WORDS);
    let ended = count_down(&mut registers.left, V::WORDS, blocks) & busy;
    let mut state = load_across::<V>(&registers.states, 0);
    locate::<V>(registers, blocks);
    for to_go in (0..blocks).rev() {
        let mut block = [V::zero(); 16];
        let mut quarters = [[V::zero(); 4]; 4];
        unroll!(row in [0 1 2 3] {
            let blocks = V::gather_four(&registers.next[row * V::BLOCKS..]);
            for quarter in 0..4 {
                quarters[quarter][row] = blocks[quarter].shuffle_bytes(word_reversal());
            }
        });
        unroll!(quarter in [0 1 2 3] { block.as_chunks_mut().0[quarter] = transpose(quarters[quarter]) });
        locate::<V>(registers, to_go);
        C::across(&mut state, block);
    }
    store_across::<V, C>(state, &mut registers.states, 0);
    ended
}

/// Does [`InnerRegisters::block`] for every lane at once, `more` before its `left`, into `next`.
#[inline(always)]
unsafe fn locate<V: Vector>(registers: &mut InnerRegisters, more: u32) {
    let tails = V::load([registers.tails.as_ptr(); 8].as_ptr());
    let more = V::load([u64::from(more); 8].as_ptr());
    let top_byte = V::splat(_mm_set_epi64x(0x0f0f_0f0f_0f0f_0f0f, 0x0707_0707_0707_0707));
    for first in [0, V::WORDS / 2] {
        let left = V::load_extended(registers.left[first..].as_ptr()).add64(more);
        let tail_blocks = V::load_extended(registers.tail_blocks[first..].as_ptr());
        let in_message = tail_blocks.sub64(left).shuffle_bytes(top_byte);
        let tail_end = V::load(registers.tail_end[first..].as_ptr()).add64(tails);
        let end = in_message.choose(V::load(registers.message_end[first..].as_ptr()), tail_end);
        end.sub64(left.shl64(6)).store(registers.next[first..].as_mut_ptr());
    }
    // Read back from memory, they cost the vector units nothing.
    std::hint::black_box(&mut registers.next);
}

/// Transposes the four words of each block with the four vectors.
#[inline(always)]
unsafe fn transpose<V: Vector>([a, b, c, d]: [V; 4]) -> [V; 4] {
    let (ab_low, cd_low) = (a.zip_low32(b), c.zip_low32(d));
    let (ab_high, cd_high) = (a.zip_high32(b), c.zip_high32(d));
    let low = [ab_low.zip_low64(cd_low), ab_low.zip_high64(cd_low)];
    [low[0], low[1], ab_high.zip_low64(cd_high), ab_high.zip_high64(cd_high)]
}

/// A vector's worth of lanes from the `first`, word by word.
#[inline(always)]
unsafe fn load_across<V: Vector>(states: &States, first: usize) -> [V; 8] {
    let mut words = [V::zero(); 8];
    for half in 0..2 {
        let rows = states.0[half].as_ptr().add(first).cast();
        words.as_chunks_mut().0[half] = transpose(*rows);
    }
    words
}

#[inline(always)]
unsafe fn store_across<V: Vector, C: Compress>(
    mut words: [V; 8],
    states: &mut States,
    first: usize,
) {
    // What goes in the unused words does not matter, and copies take the fewest shuffles.
    let last = words[C::WORDS - 1];
    words[C::WORDS..].fill(last);
    for half in 0..2 {
        *states.0[half].as_mut_ptr().add(first).cast() = transpose(words.as_chunks().0[half]);
    }
}

#[inline(always)]
pub(super) unsafe fn outer_across<V: Vector, C: Compress>(
    registers: &mut OuterRegisters,
    count: usize,
) {
    for first in (0..count.min(16).div_ceil(V::WORDS)).map(|index| index * V::WORDS) {
        let (mut state, mut block) = (load_across(&registers.states, first), [V::zero(); 16]);
        let (digest, padding) = (load_across(&registers.digests, first), outer_padding::<C>());
        for word in 0..16 {
            block[word] = if word < C::WORDS { digest[word] } else { V::splat32(padding[word]) };
        }
        C::across(&mut state, block);
        store_across::<V, C>(state, &mut registers.states, first);
    }
}

#[inline(always)]
unsafe fn load_lane(states: &States, lane: usize) -> [__m128i; 2] {
    [Vector::load(&states.0[0][lane]), Vector::load(&states.0[1][lane])]
}

#[inline(always)]
unsafe fn store_lane(halves: [__m128i; 2], states: &mut States, lane: usize) {
    for half in 0..2 {
        halves[half].store(&raw mut states.0[half][lane]);
    }
}

#[inline(always)]
unsafe fn compress_pair<C: Compress>(states: &mut [Packed; 2], blocks: [[__m128i; 4]; 2]) {
    // There are no registers for the old states. Left to itself, the compiler would
    // keep the new ones in memory as well, and add two loads' latency to each block.
    let mut old = [__m128i::zero(); 4];
    for index in 0..4 {
        (&raw mut old[index]).write_volatile(states.as_flattened()[index]);
    }
    *states = C::pair(*states, blocks);
    for (index, new) in states.as_flattened_mut().iter_mut().enumerate() {
        *new = new.add32((&raw const old[index]).read_volatile());
    }
}

/// Takes the `busy` lanes two by two. A tail that has only just been stored is slow to load, so
/// several pairs are filled before any runs.
#[inline(always)]
pub(super) unsafe fn inner_pairs<C: Compress>(
    registers: &mut InnerRegisters,
    busy: LaneSet,
) -> LaneSet {
    let (mut lanes, mut ended) = (lanes_of(busy), 0);
    while let (Some(first), Some(second)) = (lanes.next(), lanes.next()) {
        ended |= inner_pair::<C>(registers, [first % 16, second % 16]);
    }
    ended
}

#[inline(always)]
unsafe fn inner_pair<C: Compress>(registers: &mut InnerRegisters, lanes: [usize; 2]) -> LaneSet {
    let left = lanes.map(|lane| registers.left[lane]);
    let (blocks, mut states, mut ended) = (left[0].min(left[1]), [[Vector::zero(); 2]; 2], 0);
    for side in 0..2 {
        states[side] = C::pack(load_lane(&registers.states, lanes[side]));
        registers.left[lanes[side]] = left[side] - blocks;
        ended |= LaneSet::from(left[side] == blocks) << lanes[side];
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
        compress_pair::<C>(&mut states, words);
    }
    for side in 0..2 {
        store_lane(C::unpack(states[side]), &mut registers.states, lanes[side]);
    }
    ended
}

#[inline(always)]
pub(super) unsafe fn outer_pairs<C: Compress>(registers: &mut OuterRegisters, count: usize) {
    let padding = std::mem::transmute::<[u32; 16], [__m128i; 4]>(outer_padding::<C>());
    for first in (0..count.min(16).div_ceil(2)).map(|pair| 2 * pair) {
        let (mut states, mut words) = ([[Vector::zero(); 2]; 2], [padding; 2]);
        for side in 0..2 {
            states[side] = C::pack(load_lane(&registers.states, first + side));
            let [low, high] = load_lane(&registers.digests, first + side);
            words[side][0] = low;
            words[side][1] = high.keep_first(4 * (C::WORDS - 4)).xor(padding[1]);
            for words in &mut words[side] {
                *words = C::arrange(*words);
            }
        }
        compress_pair::<C>(&mut states, words);
        for side in 0..2 {
            store_lane(C::unpack(states[side]), &mut registers.states, first + side);
        }
    }
}
