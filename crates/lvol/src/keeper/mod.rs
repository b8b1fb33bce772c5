//! A pool's thread: it completes fills, commits, and returns space. It never waits for a channel.

mod commits;
mod fills;
mod reclaim;
mod recovery;
mod upkeep;
mod watch;

use std::collections::HashMap;
use std::mem;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bdev::Bdev;

use crate::backing::measure;
use crate::format::Superblock;
use crate::pool::Catalog;
use crate::shared::{Shared, lock};
use crate::store::{Assembled, Disk, Store, Transfer, assemble, load};
use crate::volume::VolumeState;
use crate::{Error, Options};
use commits::Retry;
use reclaim::Reclaim;
use recovery::Recovery;
use upkeep::Upkeep;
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
    retry: Retry,
    recovery: Recovery,
    upkeep: Upkeep,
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
        let repairs = mem::take(&mut loaded.repairs);
        let bad = repairs.len() + usize::from(loaded.superblocks.broken.is_some());
        if bad > 0 {
            let mended = repairs.iter().map(|(at, page)| Transfer::Write { at: *at, page });
            let outcome = disk.run_all(mended).map_or("could not be rewritten", |()| "are mended");
            let label = &options.label;
            tracing::warn!("{label}: {bad} bad copies of metadata {outcome}; check the storage");
        }

        let Assembled { shared, catalog, store, leftovers, has_inherited_writes } =
            assemble(loaded, &*base, options, disk.new_alarm())?;
        let closing = shared.clone();
        disk.is_hurried = Box::new(move || closing.is_hurried.load(Ordering::Acquire));
        let mut this = Self {
            shared,
            catalog: Arc::new(Mutex::new(catalog)),
            store,
            base,
            disk,
            reclaim: Reclaim::new(leftovers),
            watch: Watch::default(),
            retry: Retry::default(),
            recovery: Recovery::new(has_inherited_writes),
            upkeep: Upkeep::new(),
            write_back_at: None,
            discards_at: None,
        };
        this.back_metadata();
        measure(&*this.base, &this.shared);
        // This commit names the journal, and so voids any other. Its first flush covers what a
        // process that was killed has left in a cache.
        this.insist(|this| this.commit(&HashMap::new(), true));
        match this.shared.health.trouble().filter(|_| !this.shared.health.is_marked_open()) {
            Some(cause) if !cause.is_transient() => {
                this.leave_journal(false);
                Err(Error::Io { action: "write to", cause })
            }
            _ => Ok(this),
        }
    }

    /// Works until the pool is closed, and then stores what is left.
    pub(crate) fn run(mut self) {
        loop {
            self.shared.keeper.take();
            if self.shared.is_closing.load(Ordering::Acquire) {
                break;
            }
            if !self.round() {
                let limit = self.next_look().map(|at| at - Instant::now());
                self.disk.nap(&self.shared.keeper, limit);
            }
        }
        self.close();
    }

    fn next_look(&self) -> Option<Instant> {
        if self.shared.health.is_suspended() {
            return Some(self.recovery.next_look());
        }
        let commit_at = self.retry.at().or(self.discards_at);
        let is_open = self.shared.health.is_marked_open();
        let chores =
            [self.reclaim.next_look(), self.upkeep.next_look()].map(|at| at.filter(|_| is_open));
        [self.write_back_at, commit_at, self.watch.next_look()]
            .into_iter()
            .chain(chores)
            .flatten()
            .min()
    }

    fn close(&mut self) {
        self.insist(|this| {
            this.retry.hasten();
            this.dirty().iter().for_each(|(_, volume)| _ = volume.lock().ask_flush());
            while this.round() {}
        });
        let (health, journal) = (&self.shared.health, &self.shared.journal);
        // Without a journal, only the next user's cache epoch can tell of a loss.
        let mut is_closed = health.trouble().is_none()
            && self.dirty().is_empty()
            && (journal.is_working() || journal.is_empty());
        if is_closed {
            self.store.superblock.flags &= !Superblock::IS_OPEN;
            self.commit(&HashMap::new(), true);
            self.recover();
            is_closed = self.shared.health.trouble().is_none();
        }
        self.leave_journal(is_closed);
    }

    /// Removes the journal, unless the next user needs it or a superblock may name it.
    fn leave_journal(&self, is_closed: bool) {
        let journal = &self.shared.journal;
        let may_be_named = self.shared.health.is_marked_open()
            || journal.is_inherited()
            || self.retry.is_pending();
        if is_closed && journal.is_empty() || !may_be_named {
            journal.remove();
        }
    }

    /// Does `work` while no channel is open, and once more if a flush has failed in it.
    fn insist(&mut self, work: impl Fn(&mut Self)) {
        let losses = self.shared.health.losses();
        work(self);
        self.recover();
        if self.shared.health.losses() != losses {
            work(self);
            self.recover();
        }
    }

    fn dirty(&self) -> Vec<(u32, Arc<VolumeState>)> {
        lock(&self.catalog).dirty(&self.shared)
    }

    /// Returns whether it has done something, after which there may be more to do.
    fn round(&mut self) -> bool {
        if self.shared.health.is_suspended() {
            return self.recover();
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
        let mut has_more_space = self.commit_if_due(&dirty, is_crowded);
        if self.shared.health.is_suspended() {
            return true;
        }
        // Until then, an older superblock may be the one on the disk.
        if self.shared.health.is_marked_open() {
            has_more_space |=
                self.reclaim.step(&mut self.disk, &*self.base, &self.shared, &self.catalog);
            has_more_space |= self.keep_up();
        }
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
}
