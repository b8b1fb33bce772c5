//! Which sequence numbers have been received (RFC 4303, 3.4.3), as a ring of bits (RFC 6479).

use serde::{Deserialize, Serialize};

const WORDS: usize = 64;
const BITS: u64 = u64::BITS as u64;

/// How far behind the highest number one may arrive. One word is always being reused.
pub(super) const SIZE: u64 = (WORDS as u64 - 1) * BITS;

pub(super) struct Window {
    top: u64,
    seen: [u64; WORDS],
}

/// A window as it is passed to another process.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct SavedWindow {
    top: u64,
    seen: Vec<u64>,
}

#[inline]
fn word(sequence: u64) -> usize {
    (sequence / BITS) as usize % WORDS
}

impl Window {
    /// A window that has seen every number up to `top`.
    pub(super) fn after(top: u64) -> Self {
        let mut seen = [u64::MAX; WORDS];
        seen[word(top)] >>= BITS - 1 - top % BITS;
        Self { top, seen }
    }

    pub(super) fn save(&self) -> SavedWindow {
        SavedWindow { top: self.top, seen: self.seen.into() }
    }

    /// The saved window, unless it is malformed.
    pub(super) fn restore(saved: &SavedWindow) -> Option<Self> {
        Some(Self { top: saved.top, seen: saved.seen[..].try_into().ok()? })
    }

    #[inline]
    pub(super) fn top(&self) -> u64 {
        self.top
    }

    /// The number with this low half that is nearest to the highest. The window's own edge would
    /// do (RFC 4303, A2.2), but then an old replay would pass for a forgery, and cost as much.
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "low halves wrap")]
    pub(super) fn extend(&self, low: u32) -> u64 {
        let bottom = self.top.saturating_sub(1 << (u32::BITS - 1));
        bottom + u64::from(low.wrapping_sub(bottom as u32))
    }

    #[inline]
    pub(super) fn is_new(&self, sequence: u64) -> bool {
        sequence > self.top
            || self.top - sequence < SIZE && self.seen[word(sequence)] >> (sequence % BITS) & 1 == 0
    }

    /// Takes a number, if it is new.
    #[inline]
    pub(super) fn insert(&mut self, sequence: u64) -> bool {
        if !self.is_new(sequence) {
            return false;
        }
        for entered in (self.top / BITS + 1..=sequence / BITS).take(WORDS) {
            self.seen[word(entered * BITS)] = 0;
        }
        self.top = self.top.max(sequence);
        self.seen[word(sequence)] |= 1 << (sequence % BITS);
        true
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn it_takes_just_the_numbers_that_are_new_and_not_too_old() {
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let start = [0, 63, 64, 5000, u64::from(u32::MAX) - 9000][rng.usize(..5)];
            let (mut window, mut top, mut seen) = (Window::after(start), start, HashSet::new());
            for _ in 0..3000 {
                let reach = [3, 70, SIZE + 2, 3 * SIZE][rng.usize(..4)];
                let sequence = rng.u64(top.saturating_sub(reach)..=top + reach / 2);
                assert_eq!(window.extend((sequence & 0xffff_ffff).try_into().unwrap()), sequence);
                let is_new = sequence > start && sequence + SIZE > top && seen.insert(sequence);
                assert_eq!(window.insert(sequence), is_new, "seed {seed}: {sequence} at {top}");
                top = top.max(sequence);
            }
        }
    }
}
