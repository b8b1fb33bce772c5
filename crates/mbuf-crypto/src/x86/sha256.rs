//! SHA-256's compression function (FIPS 180-4, 6.2.2).

use std::arch::x86_64::*;

use super::sha_lanes::{Compress, Packed};
use super::vector::{Binary, Vector};
use crate::Hash;

/// The round constants (4.2.2).
const CONSTANTS: [u32; 64] = [
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
];

/// The XOR of three rotations to the right: the capital sigmas of 4.1.2.
#[inline(always)]
unsafe fn rotations<V: Vector>(x: V, [a, b, c]: [i32; 3]) -> V {
    x.rol32(32 - a).xor3(x.rol32(32 - b), x.rol32(32 - c))
}

/// The XOR of two rotations and a shift: the small sigmas.
#[inline(always)]
unsafe fn rotations_and_shift<V: Vector>(x: V, [a, b, c]: [i32; 3]) -> V {
    x.rol32(32 - a).xor3(x.rol32(32 - b), x.shr32(c))
}

pub(super) struct Sha256;

impl Compress for Sha256 {
    const HASH: Hash = Hash::Sha256;

    #[inline(always)]
    unsafe fn across<V: Vector>(state: &mut [V; 8], mut w: [V; 16]) {
        let [mut a, mut b, mut c, mut d, mut e, mut f, mut g, mut h] = *state;
        macro_rules! sixteen_rounds {
            ($stage:expr, expand: $expand:literal) => {
                unroll!(t in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] {
                    if $expand {
                        let early = rotations_and_shift(w[(t + 1) % 16], [7, 18, 3]);
                        let late = rotations_and_shift(w[(t + 14) % 16], [17, 19, 10]);
                        w[t] = w[t].add32(early).add32(w[(t + 9) % 16]).add32(late);
                    }
                    let input = h.add32(w[t].add32(V::splat32(CONSTANTS[16 * $stage + t])));
                    let t1 = input.add32(e.choose(f, g)).add32(rotations(e, [6, 11, 25]));
                    let t2 = a.majority(b, c).add32(rotations(a, [2, 13, 22]));
                    (a, b, c, d, e, f, g, h) = (t1.add32(t2), a, b, c, d.add32(t1), e, f, g);
                });
            };
        }
        sixteen_rounds!(0, expand: false);
        // Narrower vectors take twice the instructions, which unrolled would overflow their cache.
        if V::BLOCKS == 4 {
            unroll!(stage in [1 2 3] { sixteen_rounds!(stage, expand: true); });
        } else {
            for stage in 1..4 {
                sixteen_rounds!(stage, expand: true);
            }
        }
        for (word, new) in state.iter_mut().zip([a, b, c, d, e, f, g, h]) {
            *word = word.add32(new);
        }
    }

    #[inline(always)]
    unsafe fn pair(mut working: [Packed; 2], mut words: [[__m128i; 4]; 2]) -> [Packed; 2] {
        unroll!(t in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] {
            let constants = Vector::load(CONSTANTS[4 * t..].as_ptr());
            let inputs = [words[0][t % 4].add32(constants), words[1][t % 4].add32(constants)];
            // The slow expansion runs four steps ahead of its use, one side after each pair of
            // rounds.
            unroll!(half in [0 1] {
                unroll!(side in [0 1] {
                    let [abef, cdgh] = working[side];
                    let input = if half == 0 { inputs[side] } else { inputs[side].swap_halves() };
                    working[side] = [_mm_sha256rnds2_epu32(cdgh, abef, input), abef];
                });
                if t < 12 {
                    let w = &mut words[half];
                    let seventh_last = _mm_alignr_epi8::<4>(w[(t + 3) % 4], w[(t + 2) % 4]);
                    let partial = _mm_sha256msg1_epu32(w[t % 4], w[(t + 1) % 4]).add32(seventh_last);
                    w[t % 4] = _mm_sha256msg2_epu32(partial, w[(t + 3) % 4]);
                }
            });
        });
        working
    }

    #[inline(always)]
    unsafe fn pack([abcd, efgh]: [__m128i; 2]) -> Packed {
        let (badc, fehg) = (_mm_shuffle_epi32::<0xb1>(abcd), _mm_shuffle_epi32::<0xb1>(efgh));
        [fehg.zip_low64(badc), fehg.zip_high64(badc)]
    }

    #[inline(always)]
    unsafe fn unpack([feba, hgdc]: Packed) -> [__m128i; 2] {
        let (badc, fehg) = (feba.zip_high64(hgdc), feba.zip_low64(hgdc));
        [_mm_shuffle_epi32::<0xb1>(badc), _mm_shuffle_epi32::<0xb1>(fehg)]
    }

    #[inline(always)]
    unsafe fn arrange(words: __m128i) -> __m128i {
        words
    }
}
