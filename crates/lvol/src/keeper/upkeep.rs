//! What the keeper sees to now and then: the base's space, and a journal that could not be made.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::Keeper;
use crate::backing::{back, back_some, fill_holes, measure};
use crate::format::Kind;
use crate::shared::lock;
use crate::space::Runs;

const INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Upkeep {
    /// When to look again, if anything may change by itself.
    at: Option<Instant>,
    has_reported_journal: bool,
}

impl Upkeep {
    pub(super) fn new() -> Self {
        Self { at: Some(Instant::now()), has_reported_journal: false }
    }

    pub(super) fn next_look(&self) -> Option<Instant> {
        self.at
    }
}

impl Keeper {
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

    /// Returns whether it has backed some clusters, after which it may have more to back.
    pub(super) fn keep_up(&mut self) -> bool {
        let (shared, now) = (self.shared.clone(), Instant::now());
        if shared.is_closing.load(Ordering::Acquire) {
            return false;
        }
        let is_due = self.upkeep.at.take_if(|at| *at <= now).is_some();
        let backing = &shared.backing;
        let mut has_backed = false;
        // A manager that has the turn backs all that is lacking.
        if (is_due || !backing.is_short.load(Ordering::Relaxed))
            && let Ok(turn) = backing.turn.try_lock()
        {
            let (audited, backed) = (self.audit(), back_some(&*self.base, &shared, &turn));
            backing.is_short.store(!audited || backed.is_err(), Ordering::Relaxed);
            has_backed = backed.unwrap_or(false);
        }
        if is_due {
            measure(&*self.base, &shared);
        }
        if shared.journal.is_missing() {
            self.mend_journal(is_due);
        }
        if backing.free_space().is_some()
            || backing.is_short.load(Ordering::Relaxed)
            || shared.journal.is_missing()
        {
            self.upkeep.at.get_or_insert(now + INTERVAL);
        }
        has_backed
    }

    /// Has the base allocate what should be allocated already, if that is in doubt, as in a pool
    /// that was copied or that an earlier release has made. Returns false if the base is full.
    fn audit(&self) -> bool {
        let mut space = self.shared.space();
        if !std::mem::take(&mut space.needs_audit) {
            return true;
        }
        let (metadata, backed) = (Runs::from_iter(space.metadata()), space.backed());
        drop(space);
        let volumes = Vec::from_iter(lock(&self.catalog).all().map(|(_, it)| it.clone()));
        let thick = volumes.iter().filter(|it| it.lock().record.kind == Kind::Thick);
        let owned = thick.flat_map(|volume| Vec::from_iter(volume.owned().iter()));
        let runs = metadata.iter().chain(backed).chain(owned);
        let is_whole = fill_holes(&*self.base, &self.shared, runs).is_ok();
        self.shared.space().needs_audit |= !is_whole;
        is_whole
    }

    fn mend_journal(&mut self, is_due: bool) {
        let (journal, label) = (&self.shared.journal, &self.shared.label);
        if !std::mem::replace(&mut self.upkeep.has_reported_journal, true) {
            tracing::warn!("{label}: there is no space for its journal, so first writes are slow");
            self.dirty().iter().for_each(|(_, volume)| _ = volume.lock().ask_flush());
        }
        if is_due && journal.make_file(self.store.superblock.generation.get()).is_ok() {
            self.upkeep.has_reported_journal = journal.is_missing();
            // The superblock is to say that the journal counts again.
            journal.is_working().then(|| self.shared.ask_commit());
        }
    }
}
