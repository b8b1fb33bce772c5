//! The commit thread's periodic work: preallocating in the base, and retrying a journal that could
//! not be made.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use std::{io, mem};

use super::CommitThread;
use super::reclaim::take_some;
use crate::backing::{back, back_some, fill_holes, measure};
use crate::format::Kind;
use crate::space::Runs;

const INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Maintenance {
    /// When to look again, if anything may change by itself.
    at: Option<Instant>,
    has_reported_journal: bool,
    /// The clusters of thick volumes that the audit has yet to reach.
    unaudited: Runs,
}

impl Maintenance {
    pub(super) fn new() -> Self {
        Self { at: Some(Instant::now()), has_reported_journal: false, unaudited: Runs::default() }
    }

    pub(super) fn next_look(&self) -> Option<Instant> {
        self.at
    }
}

impl CommitThread {
    /// Backs the clusters that the next commits may need for their pages, as far as it can.
    pub(super) fn back_metadata(&self) {
        let (base, shared) = (&*self.base, &*self.shared);
        loop {
            let mut space = shared.space();
            let lacking = space.unbacked_metadata();
            let run = space.lend_lowest(lacking);
            drop(space);
            if run.is_none_or(|run| back(base, shared, run).is_err()) {
                return;
            }
        }
    }

    /// Does the periodic work. Returns whether it backed some clusters, after which there may be
    /// more.
    pub(super) fn maintain(&mut self) -> bool {
        let (shared, now) = (self.shared.clone(), Instant::now());
        if shared.is_closing.load(Ordering::Acquire) {
            return false;
        }
        let is_due = self.maintenance.at.take_if(|at| *at <= now).is_some();
        let backing = &shared.backing;
        let is_open = shared.health.is_marked_open();
        let mut has_backed = false;
        // A caller that holds `turn` is already backing all that is lacking.
        if is_open
            && (is_due || !backing.is_short.load(Ordering::Relaxed))
            && let Some(turn) = backing.turn.try_lock()
        {
            let (audited, backed) = (self.audit(), back_some(&*self.base, &shared, &turn));
            shared.space().needs_audit |= audited.is_err();
            backing.is_short.store(audited.is_err() || backed.is_err(), Ordering::Relaxed);
            has_backed = audited.unwrap_or(false) || backed.unwrap_or(false);
        }
        if is_due {
            measure(&*self.base, &shared);
        }
        if is_open && shared.journal.is_missing() {
            self.repair_journal(is_due);
        }
        if backing.free_space().is_some()
            || backing.is_short.load(Ordering::Relaxed)
            || shared.journal.is_missing()
        {
            self.maintenance.at.get_or_insert(now + INTERVAL);
        }
        has_backed
    }

    /// Preallocates some of the clusters that should be allocated already, if that is in doubt, as
    /// in a pool that was copied. Returns whether there were any.
    ///
    /// A filesystem copies what a reflink shares, so this takes steps, and commits go on between them.
    fn audit(&mut self) -> io::Result<bool> {
        let shared = self.shared.clone();
        if self.maintenance.unaudited.count() == 0 {
            if !mem::take(&mut shared.space().needs_audit) {
                return Ok(false);
            }
            self.begin_audit()?;
        }
        let step = take_some(&mut self.maintenance.unaudited, &shared);
        // A volume may have been deleted since the audit began.
        let is_used = |&cluster: &u32| shared.space().count(cluster) > 0;
        let step = Runs::from_iter(step.into_iter().flatten().filter(is_used));
        let filled = fill_holes(&*self.base, &shared, step.iter());
        filled
            .inspect_err(|_| step.iter().for_each(|run| self.maintenance.unaudited.insert(run)))?;
        Ok(true)
    }

    /// Allocates the metadata and the backed clusters, and lists those of thick volumes.
    fn begin_audit(&mut self) -> io::Result<()> {
        let space = self.shared.space();
        let (metadata, backed) = (Runs::from_iter(space.metadata()), space.backed());
        drop(space);
        let log = self.store.superblock.log();
        (!log.is_empty()).then(|| self.base.reserve(log)).transpose()?;
        fill_holes(&*self.base, &self.shared, metadata.iter().chain(backed))?;
        let volumes = Vec::from_iter(self.catalog.lock().all().map(|(_, it)| it.clone()));
        for volume in volumes.iter().filter(|it| it.lock().record.kind == Kind::Thick) {
            volume.owned().iter().for_each(|run| self.maintenance.unaudited.insert(run));
        }
        Ok(())
    }

    fn repair_journal(&mut self, is_due: bool) {
        let (journal, label) = (&self.shared.journal, &self.shared.label);
        if !mem::replace(&mut self.maintenance.has_reported_journal, true) {
            tracing::warn!("{label}: there is no space for its journal, so first writes are slow");
            self.dirty().iter().for_each(|(_, volume)| _ = volume.lock().ask_flush());
        }
        if is_due && journal.make_file(self.store.superblock.generation.get()).is_ok() {
            self.maintenance.has_reported_journal = journal.is_missing();
            // The superblock is to say that the journal counts again.
            journal.is_working().then(|| self.shared.ask_commit());
        }
    }
}
