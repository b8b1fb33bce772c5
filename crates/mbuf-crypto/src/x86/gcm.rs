//! GCM in one pass, with GHASH stitched between the rounds of AES.
//!
//! With its blocks reversed, GHASH is POLYVAL (RFC 8452, appendix A), whose Montgomery
//! product needs no reflection of bits. A run of blocks is multiplied by falling powers
//! of the key, and reduced once.

use std::arch::x86_64::*;

use super::aes::{Cipher, GROUP};
use super::vector::{Binary, Vector, reversal};
use crate::aes::{BLOCK, Block, HashPowers, RoundKeys};
use crate::in_out::Span;

/// The field's polynomial, less its highest term.
const POLYNOMIAL: u128 = 0xc2 << 120 | 1;

/// A sum of products, not yet reduced.
struct Sum<V> {
    low: V,
    middle: V,
    high: V,
}

impl<V: Vector> Sum<V> {
    #[inline(always)]
    unsafe fn new() -> Self {
        Self { low: V::zero(), middle: V::zero(), high: V::zero() }
    }

    /// Adds the product with the powers from `index` on, in Karatsuba's three multiplications:
    /// they, and not the extra XORs, compete with AES for the processor.
    #[inline(always)]
    unsafe fn add(&mut self, factor: V, powers: &HashPowers, index: usize) {
        let power = V::load(powers.whole.as_ptr().add(index));
        let folded = V::load(powers.folded.as_ptr().add(index));
        self.low = self.low.xor(factor.clmul::<0x00>(power));
        self.middle = self.middle.xor(factor.xor(factor.swap_halves()).clmul::<0x00>(folded));
        self.high = self.high.xor(factor.clmul::<0x11>(power));
    }

    /// Divides by x^128, 64 bits at a time.
    #[inline(always)]
    unsafe fn reduce(self) -> __m128i {
        let (Self { low, middle, high }, polynomial) = (self, V::splat(Vector::load(&POLYNOMIAL)));
        let middle = middle.xor3(low, high).xor3(low.swap_halves(), low.clmul::<0x10>(polynomial));
        high.xor3(middle.swap_halves(), middle.clmul::<0x10>(polynomial)).fold()
    }
}

#[inline(always)]
pub(super) unsafe fn powers(key: &Block, powers: &mut HashPowers) {
    let key = u128::from_be_bytes(*key);
    let times_x = (key << 1) ^ ((key.cast_signed() >> 127).cast_unsigned() & POLYNOMIAL);
    let mut power = __m128i::load(&times_x);
    for index in (0..HashPowers::HIGHEST).rev() {
        power.store(&raw mut powers.whole[index]);
        power.xor(power.swap_halves()).store(&raw mut powers.folded[index]);
        let mut product = Sum::new();
        product.add(power, powers, HashPowers::HIGHEST - 1);
        power = product.reduce();
    }
}

/// GHASH of a run of blocks, whose number is known from the start.
struct Run<'a, V> {
    sum: Sum<V>,
    /// The hash so far, until it has gone into the run's first block.
    carried: V,
    powers: &'a HashPowers,
    index: usize,
}

impl<'a, V: Vector> Run<'a, V> {
    #[inline(always)]
    unsafe fn new(powers: &'a HashPowers, so_far: __m128i, blocks: usize) -> Self {
        Self {
            sum: Sum::new(),
            carried: V::widen(so_far),
            powers,
            index: HashPowers::HIGHEST - blocks,
        }
    }

    /// Hashes `blocks` blocks, which zeros follow if they do not fill the vector.
    #[inline(always)]
    unsafe fn add(&mut self, vector: V, blocks: usize) {
        self.sum.add(vector.shuffle_bytes(reversal()).xor(self.carried), self.powers, self.index);
        (self.carried, self.index) = (V::zero(), self.index + blocks);
    }

    #[inline(always)]
    unsafe fn add_padded(&mut self, bytes: &[u8]) {
        for bytes in bytes.chunks(V::BYTES) {
            self.add(V::load_first(bytes.as_ptr(), bytes.len()), bytes.len().div_ceil(BLOCK));
        }
    }
}

/// Counter blocks, kept reversed so that they can be added to.
struct Counter<V>(V);

impl<V: Vector> Counter<V> {
    /// The next `N` vectors of counter blocks, with the first round key.
    #[inline(always)]
    #[expect(clippy::cast_possible_truncation, reason = "a small constant")]
    unsafe fn next<const N: usize>(&mut self, first_key: V) -> [V; N] {
        let mut state = [V::zero(); N];
        for vector in &mut state {
            *vector = self.0.shuffle_bytes(reversal()).xor(first_key);
            self.0 = self.0.add32(V::splat(_mm_cvtsi32_si128(V::BLOCKS as i32)));
        }
        state
    }
}

/// Finishes `state`'s key stream and applies it to `span`. Returns the ciphertext.
#[inline(always)]
unsafe fn apply<V: Vector, const SEAL: bool, const N: usize>(
    cipher: &Cipher<'_, V, false>,
    mut state: [V; N],
    span: Span,
) -> [V; N] {
    for index in 0..N {
        let input = V::load(span.input.add(index * V::BYTES));
        let output = cipher.finish(state[index], input);
        output.store(span.output.add(index * V::BYTES));
        state[index] = if SEAL { output } else { input };
    }
    state
}

/// Applies the key stream to a vector or less, whose ciphertext goes straight into `run`.
#[inline(always)]
unsafe fn apply_part<V: Vector, const SEAL: bool>(
    cipher: &Cipher<'_, V, false>,
    state: V,
    Span { input, output, len }: Span,
    run: &mut Run<'_, V>,
) {
    let before = V::load_first(input, len);
    let after = cipher.finish(state, before);
    after.store_first(output, len);
    run.add(if SEAL { after.keep_first(len) } else { before }, len.div_ceil(BLOCK));
}

/// The middle rounds of one group, and between them the hashing of the group before.
#[inline(always)]
unsafe fn stitch<V: Vector>(
    cipher: &Cipher<'_, V, false>,
    mut state: [V; GROUP],
    unhashed: &[V; GROUP],
    run: &mut Run<'_, V>,
) -> [V; GROUP] {
    unroll!(index in [0 1 2 3 4 5 6 7] {
        cipher.round(index + 1, &mut state);
        run.add(unhashed[index], V::BLOCKS);
    });
    cipher.later_rounds(&mut state);
    state
}

#[inline(always)]
pub(super) unsafe fn message<V: Vector, const SEAL: bool>(
    keys: &RoundKeys,
    powers: &HashPowers,
    nonce: &[u8; 12],
    associated: &[u8],
    span: &Span,
) -> Block {
    let (cipher, mut span) = (Cipher::<V, false>::new(keys), *span);
    let (group_blocks, group_bytes) = (GROUP * V::BLOCKS, GROUP * V::BYTES);
    let lengths = _mm_set_epi64x(associated.len() as i64 * 8, span.len as i64 * 8);

    // The nonce is read word by word, as it may well have just been written, so that the stores can
    // be forwarded.
    let words = nonce.as_chunks().0;
    let word = |index: usize| i32::from_ne_bytes(words[index]);
    let first = _mm_setr_epi32(word(0), word(1), word(2), 1i32.to_be());
    let mask = cipher.apply(V::splat(first), V::zero()).block(0);
    let offsets = V::load([1u128, 2, 3, 4].as_ptr());
    let mut counter = Counter(V::splat(first.shuffle_bytes(reversal())).add32(offsets));

    // A short header joins the data's first run, which is a group or else all that there is.
    let (long, short) =
        associated.split_at(if associated.len() > 3 * BLOCK { associated.len() } else { 0 });
    let mut hash = __m128i::zero();
    for part in long.chunks(group_bytes) {
        let mut run = Run::<V>::new(powers, hash, part.len().div_ceil(BLOCK));
        run.add_padded(part);
        hash = run.sum.reduce();
    }
    let last_blocks = (span.len % group_bytes).div_ceil(BLOCK) + 1;
    let first_blocks = if span.len >= group_bytes { group_blocks } else { last_blocks };
    let mut run = Run::new(powers, hash, short.len().div_ceil(BLOCK) + first_blocks);
    run.add_padded(short);

    if span.len >= group_bytes {
        let state = cipher.middle(counter.next::<GROUP>(cipher.first));
        let mut unhashed = apply::<V, SEAL, GROUP>(&cipher, state, span.take(group_bytes));
        while span.len >= group_bytes {
            let state = stitch(&cipher, counter.next(cipher.first), &unhashed, &mut run);
            unhashed = apply::<V, SEAL, GROUP>(&cipher, state, span.take(group_bytes));
            run = Run::new(powers, run.sum.reduce(), group_blocks);
        }
        if V::BLOCKS > 1 && span.len > 5 * V::BYTES {
            // Most of a group is worth the key stream of a whole one.
            let state = stitch(&cipher, counter.next(cipher.first), &unhashed, &mut run);
            run = Run::new(powers, run.sum.reduce(), last_blocks);
            for vector in apply::<V, SEAL, 5>(
                &cipher,
                *state.first_chunk().expect("5 of 8"),
                span.take(5 * V::BYTES),
            ) {
                run.add(vector, V::BLOCKS);
            }
            unroll!(index in [5 6 7] {
                if span.len > 0 {
                    apply_part::<V, SEAL>(&cipher, state[index], span.take(V::BYTES), &mut run);
                }
            });
        } else {
            unroll!(index in [0 1 2 3 4 5 6 7] { run.add(unhashed[index], V::BLOCKS) });
            run = Run::new(powers, run.sum.reduce(), last_blocks);
        }
    }

    if span.len >= group_bytes / 2 {
        let state = cipher.middle(counter.next::<{ GROUP / 2 }>(cipher.first));
        for vector in apply::<V, SEAL, _>(&cipher, state, span.take(group_bytes / 2)) {
            run.add(vector, V::BLOCKS);
        }
    }
    while span.len > 0 {
        let [state] = cipher.middle(counter.next(cipher.first));
        apply_part::<V, SEAL>(&cipher, state, span.take(V::BYTES), &mut run);
    }
    run.add(V::widen(lengths.shuffle_bytes(reversal())), 1);

    let mut tag = [0; BLOCK];
    run.sum.reduce().shuffle_bytes(reversal()).xor(mask).store(&raw mut tag);
    tag
}
