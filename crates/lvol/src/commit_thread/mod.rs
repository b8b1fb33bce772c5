//! A pool's thread, which copies subclusters, commits, and frees space. It never waits for a
//! channel.

mod commits;
mod copies;
mod maintenance;
mod reclaim;
mod recovery;
mod space_watch;

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bdev::Bdev;
use parking_lot::Mutex;

use crate::backing::measure;
use crate::format::Superblock;
use crate::pool::Catalog;
use crate::shared::Shared;
use crate::store::{Assembled, Disk, Store, Transfer, assemble, load};
use crate::volume::VolumeState;
use crate::{Error, Options};
use commits::{Goal, Retry};
use maintenance::Maintenance;
use reclaim::Reclaim;
use recovery::Recovery;
use space_watch::SpaceWatch;

/// How long a change waits for a checkpoint.
const WRITE_BACK: Duration = Duration::from_secs(5);
/// How long a discard stays in the journal.
const DISCARD_DELAY: Duration = Duration::from_millis(100);

pub(crate) struct CommitThread {
    pub(crate) shared: Arc<Shared>,
    pub(crate) catalog: Arc<Mutex<Catalog>>,
    pub(crate) store: Store,
    base: Arc<dyn Bdev>,
    disk: Disk,
    reclaim: Reclaim,
    space_watch: SpaceWatch,
    retry: Retry,
    recovery: Recovery,
    maintenance: Maintenance,
    write_back_at: Option<Instant>,
    discards_at: Option<Instant>,
    /// When to look again whether the writes have ended for which copies wait.
    copies_at: Option<Instant>,
}

impl CommitThread {
    pub(crate) fn open(
        base: Arc<dyn Bdev>,
        mut disk: Disk,
        options: &Options,
    ) -> Result<Self, Error> {
        let mut loaded = load(&mut disk, base.info())?;
        let repairs = mem::take(&mut loaded.repairs);
        let bad = repairs.len() + usize::from(loaded.superblocks.broken.is_some());
        if bad > 0 {
            let repaired = repairs.iter().map(|(at, page)| Transfer::Write { at: *at, page });
            let outcome =
                disk.run_all(repaired).map_or("could not be rewritten", |()| "are repaired");
            let label = &options.label;
            tracing::warn!("{label}: {bad} bad copies of metadata {outcome}; check the storage");
        }

        let Assembled {
            shared,
            catalog,
            store,
            pending_discards,
            has_undiscarded_parts,
            has_inherited_writes,
        } = assemble(loaded, &*base, options, &mut disk)?;
        let closing = shared.clone();
        disk.is_draining = Box::new(move || closing.is_draining.load(Ordering::Acquire));
        let mut this = Self {
            shared,
            catalog: Arc::new(Mutex::new(catalog)),
            store,
            base,
            disk,
            reclaim: Reclaim::new(pending_discards, has_undiscarded_parts),
            space_watch: SpaceWatch::default(),
            retry: Retry::default(),
            recovery: Recovery::new(has_inherited_writes),
            maintenance: Maintenance::new(),
            write_back_at: None,
            discards_at: None,
            copies_at: None,
        };
        this.back_metadata();
        measure(&*this.base, &this.shared);
        // This commit names the journal, and so voids any other. Its first flush covers what a
        // process that was killed has left in a cache.
        this.run_with_recovery(|this| this.commit(Goal::Superblock));
        match this.shared.health.failure().filter(|_| !this.shared.health.is_marked_open()) {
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
            self.shared.commit_thread.take();
            if self.shared.is_closing.load(Ordering::Acquire) {
                break;
            }
            if !self.round() {
                let limit = self.next_look().map(|at| at - Instant::now());
                self.disk.sleep(&self.shared.commit_thread, limit);
            }
        }
        self.close();
    }

    fn next_look(&self) -> Option<Instant> {
        if self.shared.health.is_suspended() {
            return Some(self.recovery.next_look());
        }
        let commit_at =
            self.retry.at().or(self.discards_at.into_iter().chain(self.write_back_at).min());
        let is_open = self.shared.health.is_marked_open();
        let reclaim_at = self.reclaim.next_look().filter(|_| is_open);
        [
            commit_at,
            self.copies_at,
            reclaim_at,
            self.maintenance.next_look(),
            self.space_watch.next_look(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    fn close(&mut self) {
        self.run_with_recovery(|this| {
            this.retry.retry_now();
            this.catalog
                .lock()
                .listed(&this.shared.copying)
                .iter()
                .for_each(|(_, it)| it.lock().cancel_copies());
            if !this.dirty().is_empty() || !this.shared.changed.lock().is_empty() {
                this.shared.ask_commit();
            }
            while this.round() {}
        });
        let (health, journal) = (&self.shared.health, &self.shared.journal);
        // Without a journal, only the next user's cache epoch can tell of a loss.
        let mut is_closed = health.failure().is_none()
            && self.dirty().is_empty()
            && (journal.is_working() || journal.is_empty());
        if is_closed {
            self.store.superblock.flags &= !Superblock::IS_OPEN;
            self.commit(Goal::Superblock);
            self.recover();
            is_closed = self.shared.health.failure().is_none();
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
    fn run_with_recovery(&mut self, work: impl Fn(&mut Self)) {
        let losses = self.shared.health.losses();
        work(self);
        self.recover();
        if self.shared.health.losses() != losses {
            work(self);
            self.recover();
        }
    }

    fn dirty(&self) -> Vec<(u32, Arc<VolumeState>)> {
        self.catalog.lock().listed(&self.shared.dirty)
    }

    /// Does one round of all the thread's work. Returns whether there was any, and so may be more.
    fn round(&mut self) -> bool {
        if self.shared.health.is_suspended() {
            return self.recover();
        }

        let (shared, now) = (&self.shared, Instant::now());
        if shared.changed.lock().is_empty() || shared.health.defers_conversion() {
            self.write_back_at = None;
        } else {
            self.write_back_at.get_or_insert(now + WRITE_BACK);
        }
        if shared.has_discards.load(Ordering::Relaxed) && !shared.health.defers_conversion() {
            self.discards_at.get_or_insert(now + DISCARD_DELAY);
        }

        let mut is_busy = self.copy();
        let mut has_more_space = self.commit_if_due();
        if self.shared.health.is_suspended() {
            return true;
        }
        // Until the pool is marked open, an older superblock may be the one on the disk.
        if self.shared.health.is_marked_open() {
            has_more_space |=
                self.reclaim.step(&mut self.disk, &*self.base, &self.shared, &self.catalog);
            self.compact_after_deletions();
        }
        has_more_space |= self.maintain();
        has_more_space |= self.space_watch.look(&*self.base, &self.shared);
        // A channel that finds the pool full after this check has seen the space that was freed.
        if has_more_space && self.shared.journal.take_shortage() | self.shared.space().is_wanted {
            self.notify_channels();
        }
        is_busy |= has_more_space;
        if is_busy {
            self.shared.notify_waiters();
        }
        is_busy
    }

    fn notify_channels(&self) {
        self.shared.space().is_wanted = false;
        self.catalog.lock().all().for_each(|(_, volume)| volume.lock().notify());
    }
}
