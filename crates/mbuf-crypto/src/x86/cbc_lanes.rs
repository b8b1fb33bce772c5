//! CBC encryption of one buffer in each lane.

use super::vector::{Vector, count_down, least};
use crate::aes::{BLOCK, CbcRegisters, LAST_ROUND_KEY};
use crate::kernels::{LaneSet, MAX_LANES, lanes_of};

/// Gives idle lanes something harmless to do, and returns the fewest blocks that any lane has left.
#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "a small constant")]
unsafe fn begin<V: Vector>(registers: &mut CbcRegisters, lanes: usize, busy: LaneSet) -> u32 {
    for lane in lanes_of(((1 << lanes) - 1) & !busy) {
        let idle = registers.idle.as_mut_ptr().cast::<u8>().wrapping_sub(registers.position);
        (registers.input[lane], registers.output[lane]) = (idle, idle);
        registers.left[lane] = CbcRegisters::IDLE_BLOCKS as u32;
        if V::BLOCKS == 1 {
            registers.key_of[lane] = registers.key_of[busy.trailing_zeros() as usize % 16];
        }
    }
    least(&registers.left, lanes)
}

/// Records `blocks` of progress. Returns the position before it, and the lanes that it ends.
/// This comes before the work, so that the scheduler's branches need not wait for AES.
#[inline(always)]
unsafe fn book(registers: &mut CbcRegisters, lanes: usize, blocks: u32) -> (usize, LaneSet) {
    let start = registers.position;
    registers.position = start.wrapping_add(blocks as usize * BLOCK);
    (start, count_down(&mut registers.left, lanes, blocks))
}

/// Where each vector of lanes has its round keys.
struct Keys<V, const N: usize>([*const V; N]);

impl<V: Vector, const N: usize> Keys<V, N> {
    #[inline(always)]
    unsafe fn of(registers: &CbcRegisters) -> Self {
        let mut firsts = [std::ptr::null(); N];
        for index in 0..N {
            firsts[index] = match V::BLOCKS {
                1 => (*registers.key_of[index]).encrypt.0.as_ptr().cast(),
                _ => registers.keys.as_ptr().cast::<V>().add(index),
            };
        }
        Self(firsts)
    }

    #[inline(always)]
    unsafe fn get(&self, round: usize, index: usize) -> V {
        let stride = if V::BLOCKS == 1 { 1 } else { MAX_LANES / V::BLOCKS };
        self.0[index].add(round * stride).read()
    }
}

/// `N` vectors of lanes, a block at a time. `HELD` vectors of keys stay in registers,
/// since it is loads that set the pace.
#[inline(always)]
pub(super) unsafe fn encrypt<V: Vector, const N: usize, const HELD: usize>(
    registers: &mut CbcRegisters,
    busy: LaneSet,
) -> LaneSet {
    let blocks = begin::<V>(registers, N * V::BLOCKS, busy);
    let (mut at, ended) = book(registers, N * V::BLOCKS, blocks);
    let mut chain = registers.chain.as_ptr().cast::<[V; N]>().read();
    let (keys, rounds) = (Keys::<V, N>::of(registers), registers.rounds);
    let mut held = [V::zero(); HELD];
    for index in 0..HELD {
        held[index] = keys.get(1 + index / N, index % N);
    }
    macro_rules! rounds {
        ($($round:literal)*) => {
            unroll!(round in [$($round)*] {
                for index in 0..N {
                    chain[index] = chain[index].encrypt(match held.get((round - 1) * N + index) {
                        Some(&key) => key,
                        None => keys.get(round, index),
                    });
                }
            })
        };
    }
    for index in 0..N {
        let plain = V::gather(&registers.input[index * V::BLOCKS..], at);
        chain[index] = chain[index].xor3(plain, keys.get(0, index));
    }
    let last = at.wrapping_add((blocks as usize - 1) * BLOCK);
    loop {
        rounds!(1 2 3 4 5 6 7 8 9);
        if rounds > 10 {
            rounds!(10 11);
            if rounds > 12 {
                rounds!(12 13);
            }
        }
        if at == last {
            break;
        }
        // Each vector goes straight on to its next block, so that the AES units never wait for all.
        let next = opaque(at.wrapping_add(BLOCK));
        unroll!(index in [0 1 2 3 4 5 6 7] {
            if let Some(state) = chain.get_mut(index) {
                let mask = V::gather(&registers.input[index * V::BLOCKS..], next).xor(keys.get(0, index));
                let ciphertext = state.encrypt_last(keys.get(LAST_ROUND_KEY, index));
                scatter(ciphertext, &registers.output[index * V::BLOCKS..], at);
                *state = ciphertext.xor(mask);
            }
        });
        at = next;
    }
    for index in 0..N {
        let ciphertext = chain[index].encrypt_last(keys.get(LAST_ROUND_KEY, index));
        scatter(ciphertext, &registers.output[index * V::BLOCKS..], at);
        ciphertext.store(registers.chain.as_mut_ptr().add(index * V::BLOCKS));
    }
    ended & busy
}

/// Hides a loop's counter from the compiler, which would add it to each lane's pointer in an
/// instruction of its own. On Intel's cores, those take turns from AES.
#[inline(always)]
unsafe fn opaque(mut value: usize) -> usize {
    std::arch::asm!("/* {} */", inout(reg) value, options(pure, nomem, nostack, preserves_flags));
    value
}

#[inline(always)]
unsafe fn scatter<V: Vector>(vector: V, to: &[*mut u8], offset: usize) {
    for block in 0..V::BLOCKS {
        vector.block(block).store(to[block].wrapping_add(offset));
    }
}
