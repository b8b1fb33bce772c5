//! AES itself, and the modes that need nothing else on one buffer.

use std::arch::x86_64::*;

use super::vector::{Binary, Vector};
use crate::aes::{BLOCK, Block, LAST_ROUND_KEY, RoundKeys};
use crate::in_out::Span;

/// How many vectors are in flight: enough to hide a round's latency on two AES units.
pub(super) const GROUP: usize = 8;

/// One direction's round keys, for vectors of type `V`.
#[derive(Clone, Copy)]
pub(super) struct Cipher<'a, V, const DECRYPT: bool> {
    keys: &'a [Block],
    rounds: usize,
    pub(super) first: V,
    pub(super) last: V,
}

impl<'a, V: Vector, const DECRYPT: bool> Cipher<'a, V, DECRYPT> {
    #[inline(always)]
    pub(super) unsafe fn new(keys: &'a RoundKeys) -> Self {
        let (rounds, keys) = (keys.rounds, if DECRYPT { &keys.decrypt.0 } else { &keys.encrypt.0 });
        Self { keys, rounds, first: Self::key(keys, 0), last: Self::key(keys, LAST_ROUND_KEY) }
    }

    #[inline(always)]
    unsafe fn key(keys: &[Block], round: usize) -> V {
        V::splat(_mm_load_si128(keys.as_ptr().add(round).cast()))
    }

    #[inline(always)]
    pub(super) unsafe fn round<const N: usize>(&self, round: usize, state: &mut [V; N]) {
        let key = Self::key(self.keys, round);
        for vector in state {
            *vector = if DECRYPT { vector.decrypt(key) } else { vector.encrypt(key) };
        }
    }

    /// The rounds after the eighth, but for the last.
    #[inline(always)]
    pub(super) unsafe fn later_rounds<const N: usize>(&self, state: &mut [V; N]) {
        self.round(9, state);
        if self.rounds > 10 {
            unroll!(round in [10 11] { self.round(round, state) });
            if self.rounds > 12 {
                unroll!(round in [12 13] { self.round(round, state) });
            }
        }
    }

    /// All but the first key's XOR and the last round, into which modes fold their own XORs.
    #[inline(always)]
    pub(super) unsafe fn middle<const N: usize>(&self, mut state: [V; N]) -> [V; N] {
        unroll!(round in [1 2 3 4 5 6 7 8] { self.round(round, &mut state) });
        self.later_rounds(&mut state);
        state
    }

    /// The last round, and an XOR with `mask` that adds nothing to its latency.
    #[inline(always)]
    pub(super) unsafe fn finish(&self, state: V, mask: V) -> V {
        self.last_round(state, self.last.xor(mask))
    }

    #[inline(always)]
    pub(super) unsafe fn last_round(&self, state: V, key: V) -> V {
        if DECRYPT { state.decrypt_last(key) } else { state.encrypt_last(key) }
    }

    /// The whole cipher on one vector, and an XOR with `mask`.
    #[inline(always)]
    pub(super) unsafe fn apply(&self, vector: V, mask: V) -> V {
        self.finish(self.middle([vector.xor(self.first)])[0], mask)
    }
}

/// Expands a key for both directions (FIPS 197, 5.2 and 5.3.5).
#[inline(always)]
pub(super) unsafe fn expand(key: &[u8], keys: &mut RoundKeys) {
    let (key_words, rounds) = (key.len() / 4, key.len() / 4 + 6);
    keys.rounds = rounds;
    let schedule = keys.encrypt.0.as_flattened_mut();
    schedule[..key.len()].copy_from_slice(key);
    let (words, mut constant) = (schedule.as_chunks_mut().0, 1);
    for index in key_words..4 * (rounds + 1) {
        let mut word = u32::from_le_bytes(words[index - 1]);
        if index % key_words == 0 {
            word = substitute(word).rotate_right(8) ^ constant;
            constant = (constant << 1) ^ ((constant >> 7) * 0x11b);
        } else if key_words == 8 && index % key_words == 4 {
            word = substitute(word);
        }
        words[index] = (word ^ u32::from_le_bytes(words[index - key_words])).to_le_bytes();
    }
    for round in 0..=rounds {
        let key = __m128i::load(&keys.encrypt.0[rounds - round]);
        let key = if round == 0 || round == rounds { key } else { _mm_aesimc_si128(key) };
        key.store(&raw mut keys.decrypt.0[round]);
    }
    for schedule in [&mut keys.encrypt.0, &mut keys.decrypt.0] {
        schedule.swap(rounds, LAST_ROUND_KEY);
    }
}

/// The S-box on each byte. With all columns equal, the last round's shifting of rows does nothing.
#[inline(always)]
unsafe fn substitute(word: u32) -> u32 {
    _mm_cvtsi128_si32(__m128i::splat32(word).encrypt_last(Vector::zero())).cast_unsigned()
}

#[inline(always)]
pub(super) unsafe fn blocks<V: Vector, const DECRYPT: bool>(keys: &RoundKeys, mut span: Span) {
    let cipher = Cipher::<V, DECRYPT>::new(keys);
    // Successive vectors are independent, so the processor overlaps them by itself.
    while span.len > 0 {
        let Span { input, output, len } = span.take(V::BYTES);
        cipher.apply(V::load_first(input, len), V::zero()).store_first(output, len);
    }
}

/// AES-128 has a copy of its own, which loads no more keys than it needs. The fewer instructions a
/// short job takes, the more of the next one the processor overlaps with it.
#[inline(always)]
pub(super) unsafe fn encrypt_cbc(keys: &RoundKeys, iv: &Block, span: &Span) {
    match Cipher::new(keys) {
        cipher if cipher.rounds == 10 => chain(&Cipher { rounds: 10, ..cipher }, iv, *span),
        cipher => chain(&cipher, iv, *span),
    }
}

/// Nothing but rounds is on the chain: one last round makes the ciphertext, and
/// another, with the next block folded into its key, makes the next state.
#[inline(always)]
unsafe fn chain(cipher: &Cipher<__m128i, false>, iv: &Block, Span { input, output, len }: Span) {
    let Some(last) = len.checked_sub(BLOCK) else { return };
    let mut state = cipher.first.xor3(Vector::load(iv), Vector::load(input));
    let mut at = 0;
    loop {
        [state] = cipher.middle([state]);
        let ciphertext = state.encrypt_last(cipher.last);
        if at == last {
            return ciphertext.store(output.add(at));
        }
        state = cipher.finish(state, cipher.first.xor(Vector::load(input.add(at + BLOCK))));
        ciphertext.store(output.add(at));
        at += BLOCK;
    }
}

#[inline(always)]
pub(super) unsafe fn decrypt_cbc<V: Vector>(keys: &RoundKeys, iv: &Block, span: &Span) {
    let (cipher, mut span) = (Cipher::<V, true>::new(keys), *span);
    let mut previous = V::splat(Vector::load(iv));
    while span.len >= GROUP * V::BYTES {
        let Span { input, output, .. } = span.take(GROUP * V::BYTES);
        let (mut ciphertext, mut state) = ([V::zero(); GROUP], [V::zero(); GROUP]);
        for index in 0..GROUP {
            ciphertext[index] = V::load(input.add(index * V::BYTES));
            state[index] = ciphertext[index].xor(cipher.first);
        }
        state = cipher.middle(state);
        for index in 0..GROUP {
            let plaintext = cipher.finish(state[index], ciphertext[index].after(previous));
            plaintext.store(output.add(index * V::BYTES));
            previous = ciphertext[index];
        }
    }
    while span.len > 0 {
        let Span { input, output, len } = span.take(V::BYTES);
        let ciphertext = V::load_first(input, len);
        cipher.apply(ciphertext, ciphertext.after(previous)).store_first(output, len);
        previous = ciphertext;
    }
}
