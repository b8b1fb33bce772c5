//! Returns the clusters that a commit has dropped to the free list, and discards them from the
//! base.

use std::collections::VecDeque;
use std::iter;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bdev::{Bdev, IoError};
use parking_lot::Mutex;

use crate::backing::{back, measure};
use crate::format::{PAGE, SCRATCH};
use crate::map::Retired;
use crate::pool::Catalog;
use crate::shared::{Shared, backoff};
use crate::space::Runs;
use crate::store::{Disk, Transfer};

/// The most discards between two chances to commit.
const DISCARDS: usize = 32;
/// The most bytes discarded between two chances to commit.
const DISCARD_BYTES: u64 = 256 << 20;

/// How long pending discards wait: for the pool's settings after it has opened, or for the base to return.
const PAUSE: Duration = Duration::from_secs(1);

struct Batch {
    retired: Retired,
    /// Requests of this epoch may still reach the batch's clusters.
    epoch: u64,
    /// The number of the batch's commit, if a caller asked for that commit.
    number: Option<u64>,
    since: Instant,
}

pub(super) struct Reclaim {
    batches: VecDeque<Batch>,
    /// Clusters that are yet to be discarded from the base. Each is counted once, so that the
    /// bitmap has it and the pool's next user can take over.
    unused: Runs,
    /// Clusters that were freed without a discard.
    pending_discards: Runs,
    /// When to discard those of `pending_discards` that are still free.
    pending_discards_at: Instant,
    /// The number of the last commit whose batch has been released.
    released: Option<u64>,
    /// Whether what is discarded from the base reads as zeros, once that has been tried.
    discards_zero: Option<bool>,
}

impl Reclaim {
    pub(super) fn new(pending_discards: Runs) -> Self {
        Self {
            batches: VecDeque::new(),
            unused: Runs::default(),
            pending_discards,
            pending_discards_at: Instant::now() + PAUSE,
            released: None,
            discards_zero: None,
        }
    }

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

    /// When to look again whether the channels have moved on, or to do the pending discards.
    pub(super) fn next_look(&self) -> Option<Instant> {
        let batch_at = self.batches.front().map(|batch| Instant::now() + backoff(batch.since));
        let pending_discards_at =
            (self.pending_discards.count() > 0).then_some(self.pending_discards_at);
        batch_at.into_iter().chain(pending_discards_at).min()
    }

    /// Releases and discards some clusters, and returns whether anything has changed.
    pub(super) fn step(
        &mut self,
        disk: &mut Disk,
        base: &dyn Bdev,
        shared: &Shared,
        catalog: &Mutex<Catalog>,
    ) -> bool {
        let mut has_changed = self.release(shared);
        let is_wanted = shared.space().is_wanted;
        if has_changed && is_wanted {
            catalog.lock().recount();
        }
        if shared.is_closing.load(Ordering::Relaxed) {
            return has_changed;
        }

        has_changed |= self.keep_backed(base, shared);
        let runs = take_some(&mut self.unused, shared);
        for (run, is_zeroed) in self.discard(runs, disk, shared) {
            free(&run, shared);
            is_zeroed.then(|| shared.space().note_zeroed(run));
            has_changed = true;
        }
        let is_due = self.pending_discards_at <= Instant::now();
        let runs = if is_due { take_some(&mut self.pending_discards, shared) } else { Vec::new() };
        has_changed |= !runs.is_empty();
        let mut runs = Vec::from_iter(runs.into_iter().flat_map(|run| shared.space().lend(run)));
        if runs.is_empty() {
            runs.extend(lend_surplus(shared));
        }
        for (run, is_zeroed) in self.discard(runs, disk, shared) {
            is_zeroed.then(|| shared.space().note_zeroed(run.clone()));
            shared.space().give_back(run, false);
            has_changed = true;
        }

        if has_changed {
            return true;
        }
        let Some(number) = self.released.take() else { return false };
        measure(base, shared);
        shared.reclaimed.store(number, Ordering::Release);
        true
    }

    /// Stops counting the references that no request can have seen any more.
    fn release(&mut self, shared: &Shared) -> bool {
        let (mut clusters, before) = (Vec::new(), self.batches.len());
        let has_passed = |batch: &mut Batch| shared.epochs.has_passed(batch.epoch, |_| true);
        while let Some(batch) = self.batches.pop_front_if(has_passed) {
            batch.retired.release(shared, &mut clusters);
            self.released = batch.number.or(self.released);
        }
        clusters.iter().for_each(|&cluster| shared.space().share(cluster));
        Runs::from_iter(clusters).iter().for_each(|run| self.unused.insert(run));
        self.batches.len() < before
    }

    /// Keeps in the base the unused clusters that thick volumes or metadata need.
    fn keep_backed(&mut self, base: &dyn Bdev, shared: &Shared) -> bool {
        let lacking = shared.space().unbacked().min(shared.geometry.locate(DISCARD_BYTES).0);
        let Some(run) = self.unused.take_lowest(lacking) else { return false };
        free(&run, shared);
        let parts = shared.space().lend(run);
        for part in parts {
            // What the base cannot allocate in full is discarded after all.
            back(base, shared, part.clone()).unwrap_or_else(|_| self.pending_discards.insert(part));
        }
        true
    }

    /// Discards the runs, and returns each run with whether it now reads as zeros. A base that
    /// cannot discard merely keeps the space, and one that is away is asked again.
    fn discard(
        &mut self,
        runs: Vec<Range<u32>>,
        disk: &mut Disk,
        shared: &Shared,
    ) -> Vec<(Range<u32>, bool)> {
        let mut outcomes = Vec::from_iter(runs.iter().map(|run| (run.clone(), false)));
        if runs.is_empty() || !shared.passes_discards.load(Ordering::Relaxed) {
            return outcomes;
        }
        let discards = runs.iter().map(|run| Transfer::discard(shared.geometry.span(run)));
        disk.run(discards, |number, outcome| {
            outcomes[number].1 = outcome.is_ok();
            if outcome.is_err_and(IoError::is_transient) {
                self.pending_discards.insert(runs[number].clone());
                self.pending_discards_at = Instant::now() + PAUSE;
            }
        });
        if outcomes.iter().any(|&(_, is_done)| is_done) {
            self.discards_zero = self.discards_zero.or_else(|| try_discard(disk).ok());
        }
        outcomes.iter_mut().for_each(|outcome| outcome.1 &= self.discards_zero == Some(true));
        outcomes
    }
}

/// Takes as many of the lowest clusters as are discarded between two chances to commit.
pub(super) fn take_some(from: &mut Runs, shared: &Shared) -> Vec<Range<u32>> {
    let mut left = shared.geometry.locate(DISCARD_BYTES).0;
    let next = || from.take_lowest(left).inspect(|run| left -= run.end - run.start);
    iter::from_fn(next).take(DISCARDS).collect()
}

/// Takes some backed clusters that nothing needs.
fn lend_surplus(shared: &Shared) -> Vec<Range<u32>> {
    let most = shared.geometry.locate(DISCARD_BYTES).0;
    let mut space = shared.space();
    space.take_surplus(most).map(|run| space.lend(run)).unwrap_or_default()
}

fn free(run: &Range<u32>, shared: &Shared) {
    let mut space = shared.space();
    run.clone().for_each(|cluster| _ = space.unshare(cluster));
    space.free(run.clone());
}

/// Whether the base has zeros where it has discarded, as a file does and a cipher does not.
fn try_discard(disk: &mut Disk) -> Result<bool, IoError> {
    let (at, mut page) = (SCRATCH.start, [0xff; PAGE]);
    disk.run_all([Transfer::Write { at, page: &page }])?;
    disk.run_all([Transfer::discard(SCRATCH)])?;
    let mut outcome = Ok(());
    disk.run([Transfer::Read { at, len: PAGE }], |_, data| {
        outcome = data.and_then(|data| Ok(data.read_into(0, &mut page)?));
    });
    outcome.map(|()| page == [0; PAGE])
}
