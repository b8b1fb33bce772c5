//! Decides which buffered writes start on their way to the disk before the flush that needs them.
//!
//! The disk then works while the guest learns that its write has ended, or while the next writes
//! are copied. That is wasted on a guest that does not flush, whose writes the page cache would
//! have merged or absorbed. So the writes between the last two syncs predict those before the next.

/// Small writes start early only if a sync follows this few. More are better submitted together.
const FEW_WRITES: u64 = 4;

/// A write of this size is an efficient request to the disk by itself.
const LARGE_WRITE: u64 = 128 << 10;

/// Large writes start early only if a sync follows at most this many bytes.
const MOST_BYTES: u64 = 256 << 20;

/// What was written between two syncs.
#[derive(Clone, Copy, Debug, Default)]
struct Interval {
    writes: u64,
    bytes: u64,
}

#[derive(Debug, Default)]
pub(super) struct WriteBack {
    last: Option<Interval>,
    current: Interval,
}

impl WriteBack {
    /// Counts a write of `len` bytes, and says whether to start its write-back.
    pub(super) fn is_due(&mut self, len: u64) -> bool {
        self.current.writes += 1;
        self.current.bytes = self.current.bytes.saturating_add(len);
        self.last.is_some_and(|last| {
            last.writes.max(self.current.writes) <= FEW_WRITES
                || len >= LARGE_WRITE && last.bytes.max(self.current.bytes) <= MOST_BYTES
        })
    }

    pub(super) fn sync_begins(&mut self) {
        if self.current.writes > 0 {
            self.last = Some(std::mem::take(&mut self.current));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of `count` writes of `len` bytes start early. A sync follows them.
    fn early(policy: &mut WriteBack, count: u64, len: u64) -> u64 {
        let early = (0..count).map(|_| u64::from(policy.is_due(len))).sum();
        policy.sync_begins();
        early
    }

    #[test]
    fn small_writes_start_early_only_while_each_few_are_flushed() {
        let mut policy = WriteBack::default();
        let counts = [1, 1, 2, 1000, 1000, 1, 1].map(|count| early(&mut policy, count, 4096));
        assert_eq!(counts, [0, 1, 2, FEW_WRITES, 0, 0, 1]);
    }

    #[test]
    fn large_writes_stay_in_the_cache_once_the_flushes_stop() {
        let mut policy = WriteBack::default();
        let counts = [32, 32, 1000, 32, 32].map(|count| early(&mut policy, count, 1 << 20));
        assert_eq!(counts, [0, 32, MOST_BYTES >> 20, 0, 32]);
    }
}
