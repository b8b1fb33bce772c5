//! The way of a cluster from a commit that has dropped it back to the free list.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crate::map::Retired;
use crate::pool::Catalog;
use crate::shared::{Shared, backoff, lock};
use crate::store::{Disk, Transfer};

/// The most discards between two chances to commit, and the most bytes of all of them.
const DISCARDS: usize = 32;
const DISCARD_BYTES: u64 = 256 << 20;

struct Batch {
    retired: Retired,
    /// Requests of this epoch may still reach its clusters.
    epoch: u64,
    /// The number of its commit, if a manager asked for that.
    number: Option<u64>,
    since: Instant,
}

#[derive(Default)]
pub(super) struct Reclaim {
    batches: VecDeque<Batch>,
    /// Runs of clusters that are yet to be discarded from the base.
    unused: Vec<Range<u32>>,
    /// The number of the last commit whose batch has been released.
    released: Option<u64>,
}

impl Reclaim {
    pub(super) fn add(&mut self, retired: Retired, number: Option<u64>, shared: &Shared) {
        if retired.is_empty() {
            match self.batches.back_mut() {
                Some(last) => last.number = number.or(last.number),
                None => self.released = number.or(self.released),
            }
        } else {
            let (epoch, since) = (shared.epochs.advance(), Instant::now());
            self.batches.push_back(Batch { retired, epoch, number, since });
        }
    }

    /// When to look again whether the channels have moved on.
    pub(super) fn next_look(&self) -> Option<Duration> {
        self.batches.front().map(|batch| backoff(batch.since))
    }

    /// Returns whether anything has changed.
    pub(super) fn step(
        &mut self,
        disk: &mut Disk,
        shared: &Shared,
        catalog: &Mutex<Catalog>,
    ) -> bool {
        let (mut clusters, mut has_changed) = (Vec::new(), false);
        let has_passed = |batch: &mut Batch| shared.epochs.has_passed(batch.epoch, |_| true);
        while let Some(batch) = self.batches.pop_front_if(has_passed) {
            batch.retired.release(shared, &mut clusters);
            self.released = batch.number.or(self.released);
            has_changed = true;
        }
        let is_wanted = shared.space().is_wanted;
        if has_changed && is_wanted {
            lock(catalog).recount();
        }

        clusters.sort_unstable();
        let longest = shared.geometry.locate(DISCARD_BYTES).0 as usize;
        let runs = clusters.chunk_by(|a, b| a + 1 == *b).flat_map(|run| run.chunks(longest));
        self.unused.extend(runs.rev().map(|run| run[0]..run[run.len() - 1] + 1));

        // The base's own space matters less than a write that waits, or a pool that closes.
        let passes_down = shared.passes_discards.load(Ordering::Relaxed)
            && !is_wanted
            && !shared.is_closing.load(Ordering::Relaxed);
        let mut first = 0;
        if passes_down {
            let mut total = 0;
            let fits = |run: &&Range<u32>| {
                total += run.len();
                total <= longest
            };
            first = self.unused.len()
                - self.unused.iter().rev().take(DISCARDS).take_while(fits).count();
            let bytes = |cluster: u32| shared.geometry.bytes(cluster);
            let discard = |run: &Range<u32>| Transfer::Discard {
                at: bytes(run.start),
                len: bytes(run.end - run.start),
            };
            // A base that cannot discard merely keeps the space.
            let _ = disk.run_all(self.unused[first..].iter().map(discard));
        }
        for run in self.unused.drain(first..) {
            shared.space().free(run.start, run.end);
            has_changed = true;
        }
        if let Some(number) = self.released.take_if(|_| self.unused.is_empty()) {
            shared.reclaimed.store(number, Ordering::Release);
            has_changed = true;
        }
        has_changed
    }
}
