//! Returns what a checkpoint has dropped to the free list, and discards it from the
//! base.

use std::collections::VecDeque;
use std::iter;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bdev::{Bdev, IoError};
use parking_lot::Mutex;

use crate::backing::{back, measure};
use crate::format::{PAGE, Part, SCRATCH};
use crate::map::{Retired, Unused};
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
    /// What is yet to be discarded from the base. Each cluster is counted, so that the bitmap has it
    /// and the pool's next user can take over.
    unused: Unused,
    /// Clusters that were freed without a discard.
    pending_discards: Runs,
    /// The cluster from which on vacant subclusters are to be discarded, since the pool's last user
    /// did not get round to all.
    vacant_from: Option<u32>,
    /// When to discard those of `pending_discards` that are still free.
    pending_discards_at: Instant,
    /// The number of the last commit whose batch has been released.
    released: Option<u64>,
    /// Whether what is discarded from the base reads as zeros, once that has been tried.
    discards_zero: Option<bool>,
}

impl Reclaim {
    pub(super) fn new(pending_discards: Runs, has_undiscarded_parts: bool) -> Self {
        Self {
            batches: VecDeque::new(),
            unused: Unused::default(),
            pending_discards,
            vacant_from: has_undiscarded_parts.then_some(0),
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
        let has_pending = self.pending_discards.count() > 0 || self.vacant_from.is_some();
        let pending_discards_at = has_pending.then_some(self.pending_discards_at);
        batch_at.into_iter().chain(pending_discards_at).min()
    }

    /// Whether all that was retired is free.
    pub(super) fn is_idle(&self) -> bool {
        self.batches.is_empty() && self.unused.parts.is_empty() && self.unused.clusters.count() == 0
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
        let runs = take_some(&mut self.unused.clusters, shared);
        for (run, is_zeroed) in self.discard(runs, disk, shared) {
            shared.space().free(run.clone());
            is_zeroed.then(|| shared.space().note_zeroed(run));
            has_changed = true;
        }
        let is_due = self.pending_discards_at <= Instant::now();
        if is_due && self.unused.parts.is_empty() {
            self.take_vacant(shared);
        }
        has_changed |= self.free_parts(disk, shared);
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
        let before = self.batches.len();
        let has_passed = |batch: &mut Batch| shared.epochs.has_passed(batch.epoch, |_| true);
        while let Some(batch) = self.batches.pop_front_if(has_passed) {
            batch.retired.release(shared, &mut self.unused);
            self.released = batch.number.or(self.released);
        }
        self.batches.len() < before
    }

    /// Keeps in the base the unused clusters that thick volumes or metadata need.
    fn keep_backed(&mut self, base: &dyn Bdev, shared: &Shared) -> bool {
        let lacking = shared.space().unbacked().min(shared.geometry.locate(DISCARD_BYTES).0);
        let Some(run) = self.unused.clusters.take_lowest(lacking) else { return false };
        shared.space().free(run.clone());
        let parts = shared.space().lend(run);
        for part in parts {
            // What the base cannot allocate in full is discarded after all.
            back(base, shared, part.clone()).unwrap_or_else(|_| self.pending_discards.insert(part));
        }
        true
    }

    /// Takes the next vacant subclusters that may still be allocated in the base, as unused ones.
    fn take_vacant(&mut self, shared: &Shared) {
        let Some(from) = self.vacant_from.take() else { return };
        let mut space = shared.space();
        let next = space.with_vacancies(from).next();
        if let Some(cluster) = next.filter(|_| shared.passes_discards.load(Ordering::Relaxed)) {
            let mask = space.vacant(cluster);
            space.share_part(Part { cluster, mask });
            self.unused.parts.insert(cluster, mask);
            self.vacant_from = Some(cluster + 1);
        }
    }

    /// Discards and frees some unused subclusters of clusters that are still in use.
    fn free_parts(&mut self, disk: &mut Disk, shared: &Shared) -> bool {
        let (mut parts, mut spans) = (Vec::new(), Vec::new());
        while spans.len() < DISCARDS
            && let Some((cluster, mask)) = self.unused.parts.pop_first()
        {
            spans.extend(shared.geometry.spans(Part { cluster, mask }));
            parts.push((Part { cluster, mask }, spans.len()));
        }
        let (outcomes, mut first) = (self.discard_spans(&spans, disk, shared), 0);
        for &(part, end) in &parts {
            let is_zeroed = outcomes[first..end].iter().all(|outcome| *outcome == Ok(true));
            shared.space().free_part(part, is_zeroed);
            first = end;
        }
        !parts.is_empty()
    }

    /// Discards the runs, and returns each run with whether it now reads as zeros. A base that
    /// cannot discard merely keeps the space, and one that is away is asked again.
    fn discard(
        &mut self,
        runs: Vec<Range<u32>>,
        disk: &mut Disk,
        shared: &Shared,
    ) -> Vec<(Range<u32>, bool)> {
        let spans = Vec::from_iter(runs.iter().map(|run| shared.geometry.span(run)));
        let outcomes = runs.into_iter().zip(self.discard_spans(&spans, disk, shared));
        Vec::from_iter(outcomes.map(|(run, outcome)| {
            if outcome.is_err_and(IoError::is_transient) {
                self.pending_discards.insert(run.clone());
                self.pending_discards_at = Instant::now() + PAUSE;
            }
            (run, outcome == Ok(true))
        }))
    }

    /// Discards ranges of bytes, and returns for each whether it now reads as zeros.
    fn discard_spans(
        &mut self,
        spans: &[Range<u64>],
        disk: &mut Disk,
        shared: &Shared,
    ) -> Vec<Result<bool, IoError>> {
        let mut outcomes = vec![Ok(false); spans.len()];
        if spans.is_empty() || !shared.passes_discards.load(Ordering::Relaxed) {
            return outcomes;
        }
        let discards = spans.iter().cloned().map(Transfer::discard);
        disk.run(discards, |number, outcome| outcomes[number] = outcome.map(|_| true));
        if outcomes.contains(&Ok(true)) {
            self.discards_zero = self.discards_zero.or_else(|| try_discard(disk).ok());
        }
        outcomes
            .iter_mut()
            .flatten()
            .for_each(|is_zeroed| *is_zeroed = self.discards_zero == Some(true));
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
