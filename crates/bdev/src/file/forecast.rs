//! Predicts which writes a flush will soon follow, from the writes between the last flushes.
//!
//! The disk can then work while the guest learns that its write has ended, or while the next writes
//! are copied. That is wasted on a guest that does not flush, whose writes a cache would have
//! merged or absorbed. A wrong forecast costs only time.

/// Small writes start early only if a flush follows this few. More are better submitted together.
const FEW_WRITES: u64 = 4;

/// A write of this size is an efficient request to the disk by itself.
pub(super) const LARGE_WRITE: usize = 128 << 10;

/// Large writes start early only if a flush follows at most this many bytes.
const MOST_BYTES: u64 = 256 << 20;

/// After this many flushes in a row that each followed one write, the same is expected again.
const STREAK: u32 = 8;

/// What was written between two flushes.
#[derive(Clone, Copy, Debug, Default)]
struct Interval {
    writes: u64,
    bytes: u64,
}

/// When a write is expected to be flushed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Flushed {
    Later,
    Soon,
    /// The flush is the next request, and is for this write alone.
    Next,
}

#[derive(Debug, Default)]
pub(super) struct Forecast {
    last: Option<Interval>,
    current: Interval,
    streak: u32,
}

impl Forecast {
    /// Counts a write of `len` bytes.
    pub(super) fn write(&mut self, len: usize) -> Flushed {
        let current = &mut self.current;
        current.writes += 1;
        current.bytes = current.bytes.saturating_add(len as u64);
        match self.last {
            _ if self.streak >= STREAK && current.writes == 1 => Flushed::Next,
            Some(last) if last.writes.max(current.writes) <= FEW_WRITES => Flushed::Soon,
            Some(last) if len >= LARGE_WRITE && last.bytes.max(current.bytes) <= MOST_BYTES => {
                Flushed::Soon
            }
            _ => Flushed::Later,
        }
    }

    pub(super) fn flush(&mut self) {
        if self.current.writes > 0 {
            self.streak = if self.current.writes == 1 { self.streak.saturating_add(1) } else { 0 };
            self.last = Some(std::mem::take(&mut self.current));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of `count` writes of `len` bytes get the `expected` forecast. A flush follows them.
    fn count_of(expected: Flushed, forecast: &mut Forecast, count: u64, len: usize) -> u64 {
        let matching = (0..count).map(|_| u64::from(forecast.write(len) == expected)).sum();
        forecast.flush();
        matching
    }

    #[test]
    fn small_writes_start_early_only_while_each_few_are_flushed() {
        let mut forecast = Forecast::default();
        let soon = |count| count_of(Flushed::Soon, &mut forecast, count, 4096);
        assert_eq!([1, 1, 2, 1000, 1000, 1, 1].map(soon), [0, 1, 2, FEW_WRITES, 0, 0, 1]);
    }

    #[test]
    fn large_writes_stay_in_the_cache_once_the_flushes_stop() {
        let mut forecast = Forecast::default();
        let soon = |count| count_of(Flushed::Soon, &mut forecast, count, 1 << 20);
        assert_eq!([32, 32, 1000, 32, 32].map(soon), [0, 32, MOST_BYTES >> 20, 0, 32]);
    }

    #[test]
    fn a_flush_is_expected_next_only_after_a_streak_which_one_miss_ends() {
        let mut forecast = Forecast::default();
        let mut next = |count| count_of(Flushed::Next, &mut forecast, count, 4096);
        assert_eq!((0..STREAK).map(|_| next(1)).sum::<u64>(), 0);
        assert_eq!([1, 1, 5, 1].map(next), [1, 1, 1, 0]);
    }
}
