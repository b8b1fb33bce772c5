//! CBC encryption of one buffer in each lane.

use std::arch::x86_64::*;

use super::vector::{Binary, Vector, count_down, least};
use crate::aes::{BLOCK, CbcRegisters};
use crate::kernels::{LaneSet, lanes_of};

/// Gives idle lanes something harmless to do, and returns the fewest blocks that any lane has left.
#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "a small constant")]
unsafe fn begin(registers: &mut CbcRegisters, lanes: usize, busy: LaneSet) -> u32 {
    let idle = registers.idle.as_mut_ptr().cast();
    for lane in lanes_of(((1 << lanes) - 1) & !busy) {
        (registers.input[lane], registers.output[lane]) = (idle, idle);
        registers.left[lane] = CbcRegisters::IDLE_BLOCKS as u32;
    }
    least(&registers.left, lanes)
}

/// Saves the lanes' progress, and returns those that have ended.
#[inline(always)]
unsafe fn end<V: Vector>(registers: &mut CbcRegisters, chain: &[V], blocks: u32) -> LaneSet {
    let (lanes, bytes) = (chain.len() * V::BLOCKS, blocks as usize * BLOCK);
    for (index, vector) in chain.iter().enumerate() {
        vector.store(registers.chain.as_mut_ptr().add(index * V::BLOCKS));
    }
    for lane in 0..lanes {
        registers.input[lane] = registers.input[lane].wrapping_add(bytes);
        registers.output[lane] = registers.output[lane].wrapping_add(bytes);
    }
    count_down(&mut registers.left, lanes, blocks)
}

/// The `index`th vector of one of the registers' rows.
#[inline(always)]
unsafe fn part<V: Vector, T>(row: *const T, index: usize) -> V {
    row.cast::<V>().add(index).read()
}

/// Encrypts the next block of every lane, which `chain` is then the ciphertext of.
#[inline(always)]
unsafe fn step<V: Vector, const N: usize>(
    registers: &CbcRegisters,
    chain: &mut [V; N],
    plain: [V; N],
) {
    let keys = registers.keys.as_ptr();
    for index in 0..N {
        chain[index] = chain[index].xor(plain[index].xor(part(keys, index)));
    }
    macro_rules! rounds {
        ($($round:literal)*) => {
            unroll!(round in [$($round)*] {
                for index in 0..N {
                    chain[index] = chain[index].encrypt(part(keys.add(round), index));
                }
            })
        };
    }
    rounds!(1 2 3 4 5 6 7 8 9);
    if registers.rounds > 10 {
        rounds!(10 11);
        if registers.rounds > 12 {
            rounds!(12 13);
        }
    }
    for index in 0..N {
        chain[index] = chain[index].encrypt_last(part(keys.add(registers.rounds), index));
    }
}

/// Eight vectors of lanes, a block at a time.
#[inline(always)]
pub(super) unsafe fn by_blocks<V: Vector>(registers: &mut CbcRegisters, busy: LaneSet) -> LaneSet {
    const N: usize = 8;
    let blocks = begin(registers, N * V::BLOCKS, busy);
    let mut chain = [V::zero(); N];
    for index in 0..N {
        chain[index] = part(&registers.chain, index);
    }
    for at in (0..blocks as usize).map(|block| block * BLOCK) {
        let mut plain = [V::zero(); N];
        for index in 0..N {
            plain[index] = V::gather(&registers.input[index * V::BLOCKS..], 1, at);
        }
        step(registers, &mut chain, plain);
        for index in 0..N {
            for block in 0..V::BLOCKS {
                chain[index]
                    .block(block)
                    .store(registers.output[index * V::BLOCKS + block].add(at));
            }
        }
    }
    end(registers, &chain, blocks) & busy
}

/// Sixteen lanes, a cache line at a time. Masks let a lane end within a line, so jobs of
/// nearly one length end together. Whole lines also keep sixteen sectors 4 KiB apart,
/// which all fall in one set of the cache, from evicting each other half used.
#[inline(always)]
pub(super) unsafe fn by_lines(registers: &mut CbcRegisters, busy: LaneSet) -> LaneSet {
    type V = __m512i;
    let lines = begin(registers, 16, busy).div_ceil(4);
    let (mut chain, mut left) = ([V::zero(); 4], V::load(&registers.left));
    for index in 0..4 {
        chain[index] = part(&registers.chain, index);
    }
    let longest = _mm512_reduce_max_epu32(left) as usize;
    for at in (0..lines as usize).map(|line| line * V::BYTES) {
        // Four mask bits a block.
        let beyond = _mm512_sllv_epi32(V::splat32(!0), left.shl32(2));
        let mut masks = [0; 16];
        _mm512_cvtepi32_epi16(beyond.xor(V::splat32(!0))).store(&raw mut masks);
        left = _mm512_sub_epi32(left, V::splat32(4));

        let mut data = [[V::zero(); 4]; 4];
        unroll!(index in [0 1 2 3] {
            unroll!(row in [0 1 2 3] {
                let lane = 4 * index + row;
                let line = registers.input[lane].wrapping_add(at).cast();
                data[index][row] = _mm512_maskz_loadu_epi32(masks[lane], line);
            });
            data[index] = transpose(data[index]);
        });
        unroll!(block in [0 1 2 3] {
            if block < longest {
                step(registers, &mut chain, [data[0][block], data[1][block], data[2][block], data[3][block]]);
                [data[0][block], data[1][block], data[2][block], data[3][block]] = chain;
            }
        });
        unroll!(index in [0 1 2 3] {
            let rows = transpose(data[index]);
            unroll!(row in [0 1 2 3] {
                let lane = 4 * index + row;
                let line = registers.output[lane].wrapping_add(at).cast();
                _mm512_mask_storeu_epi32(line, masks[lane], rows[row]);
            });
        });
    }
    end(registers, &chain, 4 * lines) & busy
}

/// Transposes four vectors of four blocks.
#[inline(always)]
unsafe fn transpose([a, b, c, d]: [__m512i; 4]) -> [__m512i; 4] {
    let (ab_low, ab_high) =
        (_mm512_shuffle_i64x2::<0x44>(a, b), _mm512_shuffle_i64x2::<0xee>(a, b));
    let (cd_low, cd_high) =
        (_mm512_shuffle_i64x2::<0x44>(c, d), _mm512_shuffle_i64x2::<0xee>(c, d));
    [
        _mm512_shuffle_i64x2::<0x88>(ab_low, cd_low),
        _mm512_shuffle_i64x2::<0xdd>(ab_low, cd_low),
        _mm512_shuffle_i64x2::<0x88>(ab_high, cd_high),
        _mm512_shuffle_i64x2::<0xdd>(ab_high, cd_high),
    ]
}
