//! A pool's thread: it completes fills, commits, and returns space. It never waits for a channel.

mod reclaim;
mod watch;

use std::collections::HashMap;
use std::mem;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bdev::{Bdev, IoError};

use crate::journal::Journal;
use crate::map::Gap;
use crate::pool::Catalog;
use crate::shared::{Shared, lock};
use crate::store::{Disk, Store, Transfer, assemble, load};
use crate::volume::VolumeState;
use crate::{Error, Options};
use reclaim::Reclaim;
use watch::Watch;

/// How long a change stays in the journal if no one flushes, and how long a discard does.
const WRITE_BACK: Duration = Duration::from_secs(5);
const DISCARD_DELAY: Duration = Duration::from_millis(100);

pub(crate) struct Keeper {
    pub(crate) shared: Arc<Shared>,
    pub(crate) catalog: Arc<Mutex<Catalog>>,
    pub(crate) store: Store,
    base: Arc<dyn Bdev>,
    disk: Disk,
    reclaim: Reclaim,
    watch: Watch,
    write_back_at: Option<Instant>,
    discards_at: Option<Instant>,
}

impl Keeper {
    pub(crate) fn open(
        base: Arc<dyn Bdev>,
        mut disk: Disk,
        options: &Options,
    ) -> Result<Self, Error> {
        let mut loaded = load(&mut disk, base.info())?;
        if let Some(dir) = options.journal_dir.as_ref().filter(|_| options.discards_journal) {
            Journal::forget(dir, &loaded.superblocks.newest);
        }
        // A process that was killed may have left its last superblock in a cache.
        if let Err(cause) = disk.run_all([Transfer::Flush]) {
            // A loss is reported once, so the next attempt would know nothing of it.
            let pool = &loaded.superblocks.newest;
            options.journal_dir.iter().for_each(|dir| Journal::forget(dir, pool));
            return Err(Error::Io { action: "flush", cause });
        }

        let repairs = mem::take(&mut loaded.repairs);
        let bad = repairs.len() + usize::from(loaded.superblocks.broken.is_some());
        if bad > 0 {
            let mended = repairs.iter().map(|(at, page)| Transfer::Write { at: *at, page });
            let outcome = disk.run_all(mended).map_or("could not be rewritten", |()| "are mended");
            let label = &options.label;
            tracing::warn!("{label}: {bad} bad copies of metadata {outcome}; check the storage");
        }

        let clusters = loaded.superblocks.geometry.clusters_in(base.info());
        let (shared, catalog, store) = assemble(loaded, clusters, options, disk.new_alarm())?;
        let closing = shared.clone();
        disk.is_hurried = Box::new(move || closing.is_closing.load(Ordering::Acquire));
        let mut this = Self {
            shared,
            catalog: Arc::new(Mutex::new(catalog)),
            store,
            base,
            disk,
            reclaim: Reclaim::default(),
            watch: Watch::default(),
            write_back_at: None,
            discards_at: None,
        };
        // This names the journal, and so voids any other.
        this.commit(&HashMap::new(), true);
        this.shared.health().inspect_err(|_| this.shared.journal.close()).map_err(Error::Failed)?;
        Ok(this)
    }

    /// Works until the pool is closed, and then stores what is left.
    pub(crate) fn run(mut self) {
        loop {
            self.shared.keeper.take();
            if self.shared.is_closing.load(Ordering::Acquire) {
                break;
            }
            let is_busy = self.round();
            if !is_busy {
                let times = [self.write_back_at, self.discards_at, self.watch.next_look()];
                let limit = times.into_iter().flatten().map(|at| at - Instant::now());
                self.disk.nap(&self.shared.keeper, limit.chain(self.reclaim.next_look()).min());
            }
        }
        self.dirty().iter().for_each(|(_, volume)| _ = volume.lock().ask_flush());
        while self.round() {}
        if self.shared.space().has_stale() {
            self.commit(&HashMap::new(), true);
        }
        self.shared.journal.close();
    }

    fn dirty(&self) -> Vec<(u32, Arc<VolumeState>)> {
        lock(&self.catalog).dirty(&self.shared)
    }

    /// Returns whether it has done something, after which there may be more to do.
    fn round(&mut self) -> bool {
        if self.shared.health().is_err() {
            (self.write_back_at, self.discards_at) = (None, None);
            (self.reclaim, self.watch) = Default::default();
            self.ring_all();
            self.shared.announce();
            return false;
        }

        let (dirty, now) = (self.dirty(), Instant::now());
        let is_overdue = self.write_back_at.take_if(|at| *at <= now || dirty.is_empty()).is_some();
        if !dirty.is_empty() {
            self.write_back_at.get_or_insert(now + WRITE_BACK);
        }
        let is_crowded = self.shared.journal.is_crowded();
        if is_overdue || is_crowded {
            let maps = dirty.iter().map(|(_, volume)| volume.lock());
            maps.filter(|map| is_overdue || map.can_use_flush())
                .for_each(|mut it| _ = it.ask_flush());
        }
        if self.shared.has_discards.load(Ordering::Relaxed) {
            self.discards_at.get_or_insert(now + DISCARD_DELAY);
        }

        let mut is_busy = self.complete_fills(&dirty);
        let is_wanted = self.shared.space().is_wanted;
        let (mut flushes, mut would_help) = (HashMap::new(), false);
        for (index, volume) in &dirty {
            let mut map = volume.lock();
            flushes.extend(map.take_ripe_flush().map(|ticket| (*index, ticket)));
            would_help |= is_wanted && map.has_retired() || is_crowded && map.has_slots();
        }
        let is_asked = self.shared.asked.load(Ordering::Acquire)
            > self.shared.committed.load(Ordering::Relaxed);
        let mut has_more_space = is_asked
            || would_help
            || !flushes.is_empty()
            || self.discards_at.is_some_and(|at| at <= now);
        if has_more_space {
            self.commit(&flushes, is_asked);
        }
        has_more_space |= self.reclaim.step(&mut self.disk, &self.shared, &self.catalog);
        has_more_space |= self.watch.look(&*self.base, &self.shared);
        // A channel that finds the pool short after these looks has seen what was returned.
        if has_more_space && self.shared.journal.take_shortage() | self.shared.space().is_wanted {
            self.ring_all();
        }
        is_busy |= has_more_space;
        if is_busy {
            self.shared.announce();
        }
        is_busy
    }

    fn ring_all(&self) {
        self.shared.space().is_wanted = false;
        lock(&self.catalog).all().for_each(|(_, volume)| volume.lock().ring());
    }

    /// Zeroes or copies what is missing of some of the fills that are due.
    fn complete_fills(&mut self, dirty: &[(u32, Arc<VolumeState>)]) -> bool {
        let mut work = Vec::new();
        for (_, volume) in dirty {
            let mut map = volume.lock();
            map.serve_flushes();
            work.extend(Some((volume, map.claim_gaps())).filter(|(_, gaps)| !gaps.is_empty()));
        }
        let gaps = work.iter().flat_map(|(_, gaps)| gaps).enumerate();
        let steps: Vec<_> =
            gaps.flat_map(|(n, gap)| steps_of(gap).map(move |it| (n, it))).collect();
        let mut errors: HashMap<usize, IoError> = HashMap::new();
        self.disk.run(steps.iter().map(|(_, step)| *step), |step, outcome| {
            errors.extend(outcome.err().map(|error| (steps[step].0, error)));
        });

        let mut numbers = 0..;
        for (volume, gaps) in &work {
            let (mut map, mut first_error) = (volume.lock(), None);
            for (gap, number) in gaps.iter().zip(&mut numbers) {
                map.end_claim(gap.offset, gap.len, !errors.contains_key(&number));
                first_error = first_error.or(errors.get(&number).copied());
            }
            map.gaps_ended(first_error);
        }
        !work.is_empty()
    }

    fn commit(&mut self, flushes: &HashMap<u32, u64>, is_forced: bool) {
        let shared = &*self.shared;
        let number = if is_forced { &shared.asked } else { &shared.committed };
        let number = number.load(Ordering::Acquire);
        shared.has_discards.store(false, Ordering::Relaxed);
        self.discards_at = None;
        let staged = shared
            .health()
            .and_then(|()| self.store.stage(&mut lock(&self.catalog), flushes, is_forced, shared));
        match staged.and_then(|commit| self.store.write(commit, &mut self.disk, shared)) {
            Ok(retired) => {
                self.reclaim.add(retired, is_forced.then_some(number), shared);
                shared.committed.store(number, Ordering::Release);
                shared.announce();
            }
            Err(error) => shared.fail(error),
        }
    }
}

fn steps_of(gap: &Gap) -> impl Iterator<Item = Transfer<'static>> {
    let Gap { from, to, len, .. } = *gap;
    let step = if from.is_some() { Disk::STEP } else { len as usize };
    (0..len as usize).step_by(step).map(move |skip| match from {
        Some(from) => Transfer::Copy {
            from: from + skip as u64,
            to: to + skip as u64,
            len: step.min(len as usize - skip),
        },
        None => Transfer::Zero { at: to, len: len.into() },
    })
}
