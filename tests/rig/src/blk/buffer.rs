//! Scatters a request's data over its buffer, with poison in between, and
//! inspects the buffer when the back end is done with it.

use std::ops::Range;

use anyhow::{Result, bail, ensure};

use crate::rng::Rng;

pub(super) const MAX_REQUEST: usize = 256 << 10;
pub(super) const MAX_SEGMENTS: usize = 16;
const MAX_GAP: usize = 1024;
/// Room for the largest request and the gaps around its segments.
pub(super) const BUFFER_LEN: usize = MAX_REQUEST + (MAX_SEGMENTS + 1) * MAX_GAP;
const POISON: u8 = 0xa5;

/// The shapes that a request's segments may have.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    /// Addresses and lengths are multiples of this.
    pub(super) align: usize,
    pub(super) count: usize,
    pub(super) len: usize,
}

/// Where a request's data lies in its buffer.
pub(super) struct Layout(Vec<Range<usize>>);

impl Layout {
    /// Cuts `len` bytes at random. Half of all layouts have as few segments as possible.
    pub(super) fn random(len: usize, limits: Limits, rng: &mut Rng) -> Self {
        let Limits { align, count: most, len: longest } = limits;
        let wanted = if rng.one_in(2) { 1 } else { 1 + rng.below(most) };
        let count = wanted.min(len / align).max(len.div_ceil(longest));
        let (mut left, mut end) = (len, 0);
        let cut = |still_to_come: usize| {
            let low = left.saturating_sub(still_to_come * longest).max(align);
            let high = (left - still_to_come * align).min(longest);
            let size = low + rng.below((high - low) / align + 1) * align;
            let start = end + rng.below(MAX_GAP / align + 1) * align;
            (left, end) = (left - size, start + size);
            start..end
        };
        Self((0..count).rev().map(cut).collect())
    }

    pub(super) fn segments(&self) -> &[Range<usize>] {
        &self.0
    }

    /// Fills the segments from `data`, and the rest of `buffer` with poison.
    pub(super) fn lay_out(&self, mut data: &[u8], buffer: &mut [u8]) {
        buffer.fill(POISON);
        for segment in &self.0 {
            let (part, rest) = data.split_at(segment.len());
            buffer[segment.clone()].copy_from_slice(part);
            data = rest;
        }
    }

    /// Checks that `buffer` is as [`lay_out`](Self::lay_out) would leave it.
    pub(super) fn inspect(&self, data: &[u8], buffer: &[u8]) -> Result<()> {
        let poisoned = |gap: &[u8]| gap.iter().fold(0, |bad, byte| bad | (byte ^ POISON)) == 0;
        let (mut at, mut end) = (0, 0);
        for segment in &self.0 {
            let (got, want) = (&buffer[segment.clone()], &data[at..][..segment.len()]);
            if got != want {
                let same = got.iter().zip(want).take_while(|(got, want)| got == want).count();
                bail!("byte {} is {:#04x}, not {:#04x}", at + same, got[same], want[same]);
            }
            ensure!(poisoned(&buffer[end..segment.start]), "bytes before a segment changed");
            (at, end) = (at + segment.len(), segment.end);
        }
        ensure!(poisoned(&buffer[end..]), "bytes after the last segment changed");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layouts_hold_the_whole_request_within_the_limits() {
        let mut rng = Rng::new(1);
        for align in [1, 512].repeat(2000) {
            let limits = Limits { align, count: MAX_SEGMENTS, len: 32 << 10 };
            let len = (1 + rng.below(MAX_REQUEST / 512)) * 512;
            let Layout(segments) = Layout::random(len, limits, &mut rng);
            assert_eq!(segments.iter().map(Range::len).sum::<usize>(), len);
            assert!(segments.len() <= limits.count);
            assert!(segments.is_sorted_by(|a, b| a.end <= b.start));
            for segment in segments {
                assert!((1..=limits.len).contains(&segment.len()) && segment.end <= BUFFER_LEN);
                assert!(segment.start % align == 0 && segment.end % align == 0);
            }
        }
    }

    #[test]
    fn a_change_to_any_byte_of_the_buffer_is_noticed() {
        let (layout, data) = (Layout(vec![2..5, 9..11]), [1, 2, 3, 4, 5]);
        let mut buffer = [0; 14];
        layout.lay_out(&data, &mut buffer);
        layout.inspect(&data, &buffer).unwrap();
        for at in 0..buffer.len() {
            let mut damaged = buffer;
            damaged[at] ^= 1;
            assert!(layout.inspect(&data, &damaged).is_err(), "byte {at}");
        }
    }
}
