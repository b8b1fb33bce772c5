//! SHA-1's compression function (FIPS 180-4, 6.1.2).

use std::arch::x86_64::*;

use super::sha_lanes::{Compress, Packed};
use super::vector::{Binary, Vector};
use crate::Hash;

const CONSTANTS: [u32; 4] = [0x5a827999, 0x6ed9eba1, 0x8f1bbcdc, 0xca62c1d6];

pub(super) struct Sha1;

impl Compress for Sha1 {
    const HASH: Hash = Hash::Sha1;

    #[inline(always)]
    unsafe fn across<V: Vector>(state: &mut [V; 8], mut w: [V; 16]) {
        let [mut a, mut b, mut c, mut d, mut e, ..] = *state;
        unroll!(stage in [0 1 2 3] {
            let constant = V::splat32(CONSTANTS[stage]);
            unroll!(step in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19] {
                let t = 20 * stage + step;
                if t >= 16 {
                    let early = w[t % 16].xor3(w[(t + 2) % 16], w[(t + 8) % 16]);
                    w[t % 16] = early.xor(w[(t + 13) % 16]).rol32(1);
                }
                let mixed = match stage {
                    0 => b.choose(c, d),
                    2 => b.majority(c, d),
                    _ => d.xor3(c, b),
                };
                let sum = e.add32(w[t % 16].add32(constant)).add32(mixed).add32(a.rol32(5));
                (a, b, c, d, e) = (sum, a, b.rol32(30), c, d);
            });
        });
        for (word, new) in state.iter_mut().zip([a, b, c, d, e]) {
            *word = word.add32(new);
        }
    }

    #[inline(always)]
    unsafe fn pair(states: [Packed; 2], mut words: [[__m128i; 4]; 2]) -> [Packed; 2] {
        let mut abcd = [states[0][0], states[1][0]];
        let mut earlier = abcd;
        unroll!(t in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19] {
            unroll!(side in [0 1] {
                let w = &mut words[side];
                if t >= 4 {
                    let partial = _mm_sha1msg1_epu32(w[t % 4], w[(t + 1) % 4]).xor(w[(t + 2) % 4]);
                    w[t % 4] = _mm_sha1msg2_epu32(partial, w[(t + 3) % 4]);
                }
                let e = match t {
                    0 => states[side][1].add32(w[0]),
                    _ => _mm_sha1nexte_epu32(earlier[side], w[t % 4]),
                };
                earlier[side] = abcd[side];
                abcd[side] = match t / 5 {
                    0 => _mm_sha1rnds4_epu32::<0>(abcd[side], e),
                    1 => _mm_sha1rnds4_epu32::<1>(abcd[side], e),
                    2 => _mm_sha1rnds4_epu32::<2>(abcd[side], e),
                    _ => _mm_sha1rnds4_epu32::<3>(abcd[side], e),
                };
            });
        });
        let zero = Vector::zero();
        [
            [abcd[0], _mm_sha1nexte_epu32(earlier[0], zero)],
            [abcd[1], _mm_sha1nexte_epu32(earlier[1], zero)],
        ]
    }

    #[inline(always)]
    unsafe fn pack([abcd, e]: [__m128i; 2]) -> Packed {
        [Self::arrange(abcd), _mm_bslli_si128::<12>(e)]
    }

    #[inline(always)]
    unsafe fn unpack([abcd, e]: Packed) -> [__m128i; 2] {
        [Self::arrange(abcd), _mm_bsrli_si128::<12>(e)]
    }

    #[inline(always)]
    unsafe fn arrange(words: __m128i) -> __m128i {
        _mm_shuffle_epi32::<0x1b>(words)
    }
}
