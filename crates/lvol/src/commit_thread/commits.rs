//! When the commit thread commits, and what it does when a commit fails.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bdev::IoError;

use super::CommitThread;
use crate::Error;
use crate::store::{Commit, Transfer, flush};
use crate::volume::VolumeState;

/// The first pause after a failed commit. It doubles with each failure, up to `LONGEST_PAUSE`.
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// How much of the volumes that are being deleted is discarded to make room for the commit that
/// deletes them.
const ROOM: u64 = 64 << 20;

/// What a commit is for.
pub(super) enum Goal {
    /// To answer the flushes of these volumes, which a record of the log may do.
    Flushes(Vec<Arc<VolumeState>>),
    /// To store all changes, and to free what they have retired.
    Checkpoint,
    /// To make a checkpoint that writes the superblock even if nothing has changed.
    Superblock,
}

#[derive(Default)]
pub(super) struct Retry {
    /// When to try again, if the last commit has failed.
    at: Option<Instant>,
    pause: Duration,
    /// A commit whose superblock may or may not be on the disk. No other comes before it.
    pending: Option<Commit>,
}

impl Retry {
    pub(super) fn at(&self) -> Option<Instant> {
        self.at
    }

    pub(super) fn retry_now(&mut self) {
        self.at = self.at.map(|_| Instant::now());
    }

    pub(super) fn is_pending(&self) -> bool {
        self.pending.is_some()
    }
}

impl CommitThread {
    /// Commits if anything calls for it, and returns whether it tried.
    pub(super) fn commit_if_due(&mut self) -> bool {
        let (shared, now) = (&self.shared, Instant::now());
        if self.retry.at.is_some_and(|at| at > now) {
            return false;
        }
        let (health, is_wanted, is_crowded) =
            (&shared.health, shared.space().is_wanted, shared.journal.is_crowded());
        let would_help = || {
            self.catalog.lock().listed(&shared.changed).iter().any(|(_, volume)| {
                let map = volume.lock();
                is_wanted && map.has_retired() || is_crowded && map.has_slots()
            })
        };
        let goal = if self.retry.at.is_some()
            || shared.asked.load(Ordering::Acquire) > shared.committed.load(Ordering::Relaxed)
            || !health.is_marked_open() && !health.defers_conversion()
        {
            Goal::Superblock
        } else if health.defers_conversion() {
            return false;
        } else if [self.discards_at, self.write_back_at].iter().flatten().any(|at| *at <= now)
            || (is_wanted || is_crowded) && would_help()
        {
            Goal::Checkpoint
        } else {
            let dirty = self.dirty().into_iter().map(|(_, volume)| volume);
            match Vec::from_iter(dirty.filter(|volume| volume.lock().pending_ticket().is_some())) {
                none if none.is_empty() => return false,
                // A journal that is missing can be made only while no entry waits for a checkpoint.
                _ if shared.journal.is_missing() => Goal::Checkpoint,
                flushing => Goal::Flushes(flushing),
            }
        };
        self.commit(goal);
        true
    }

    pub(super) fn commit(&mut self, goal: Goal) {
        let (shared, is_forced) = (self.shared.clone(), matches!(goal, Goal::Superblock));
        let number = if is_forced { &shared.asked } else { &shared.committed };
        let number = number.load(Ordering::SeqCst);

        let was_open = shared.health.is_marked_open();
        let without_checkpoint = match goal {
            _ if shared.health.defers_conversion() => Some(flush(&mut self.disk, &shared)),
            Goal::Flushes(volumes) => self.store.append(&volumes, &mut self.disk, &shared),
            _ => None,
        };
        let outcome =
            without_checkpoint.unwrap_or_else(|| self.checkpoint(is_forced.then_some(number)));
        if outcome.is_ok() {
            self.recovery.note_flush();
        }
        if outcome == Err(IoError::NoSpace)
            && !self.retry.is_pending()
            && !shared.health.defers_conversion()
        {
            // If that fails too, the error that is reported stays true.
            let _ = self.serve_overwrites();
        }

        let was_failing = self.retry.at.is_some();
        match outcome {
            Ok(()) => {
                self.retry = Retry::default();
                shared.committed.store(number, Ordering::Release);
                shared.health.set_failure(None);
                if was_failing {
                    tracing::info!("{}: changes are stored again", shared.label);
                }
            }
            Err(error) => {
                self.retry.pause = (2 * self.retry.pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
                self.retry.at = Some(Instant::now() + self.retry.pause);
                shared.health.set_failure(Some((error, number)));
                // After lost writes, the recovery decides which volumes' flushes fail.
                if error != IoError::WritesLost || !shared.health.is_suspended() {
                    self.dirty().iter().for_each(|(_, it)| it.lock().refuse_flushes(error));
                }
                if !was_failing {
                    tracing::error!("{}: {}", shared.label, Error::Failed(error));
                }
            }
        }
        if was_failing || outcome.is_err() || !was_open {
            self.notify_channels();
        }
        shared.notify_waiters();
    }

    /// Makes a checkpoint. A forced one has a `number`.
    fn checkpoint(&mut self, number: Option<u64>) -> Result<(), IoError> {
        self.shared.has_discards.store(false, Ordering::Relaxed);
        (self.discards_at, self.write_back_at) = (None, None);
        match self.try_checkpoint(number) {
            Err(IoError::NoSpace) if self.make_room() => self.try_checkpoint(number),
            outcome => outcome,
        }
    }

    fn try_checkpoint(&mut self, number: Option<u64>) -> Result<(), IoError> {
        if let Some(pending) = self.retry.pending.take() {
            self.conclude(pending, None)?;
        }
        let shared = &*self.shared;
        let commit = self.store.stage(&mut self.catalog.lock(), number.is_some(), shared)?;
        if let Err(error) = self.store.write_pages(&commit, &mut self.disk, shared) {
            self.store.unstage(commit, &mut self.catalog.lock(), shared);
            return Err(error);
        }
        self.conclude(commit, number)
    }

    /// Does what needs no page, so that volumes can be overwritten and flushed while the base has no
    /// room for a commit: it marks the pool as open, and flushes the volumes whose maps are stored.
    fn serve_overwrites(&mut self) -> Result<(), IoError> {
        let (shared, dirty) = (self.shared.clone(), self.dirty());
        let waiting = dirty.iter().filter_map(|(_, volume)| {
            let map = volume.lock();
            map.ticket_for_overwrites().map(|ticket| (volume, ticket, map.mark()))
        });
        let (waiting, is_open) = (Vec::from_iter(waiting), shared.health.is_marked_open());
        // To name a journal that has no file would drop the last user's, and its entries with it.
        let has_only_copy = shared.journal.is_missing() && !shared.journal.is_empty();
        if is_open && waiting.is_empty() || !is_open && has_only_copy {
            return Ok(());
        }
        let commit = self.store.stage_bare(&shared);
        self.store.write_pages(&commit, &mut self.disk, &shared)?;
        for (volume, ticket, mark) in waiting {
            let mut map = volume.lock();
            map.flushed(mark);
            map.committed(Some(ticket));
        }
        if is_open { Ok(()) } else { self.conclude(commit, None) }
    }

    /// Finishes a commit whose pages are durable.
    fn conclude(&mut self, commit: Commit, number: Option<u64>) -> Result<(), IoError> {
        let shared = &*self.shared;
        self.recovery.note_flush();
        if let Err(error) = self.store.write_superblock(&commit, &mut self.disk, shared) {
            self.retry.pending = Some(commit);
            return Err(error);
        }
        let retired = self.store.finish(commit, &mut self.disk, shared);
        self.reclaim.add(retired, number, shared);
        shared.journal.remove_if_faulted();
        Ok(())
    }

    /// Discards some data of the volumes that are being deleted, if there are any. That is the only
    /// way out for a pool whose base filled up before its metadata was allocated.
    fn make_room(&mut self) -> bool {
        let (geometry, catalog) = (self.shared.geometry, self.catalog.lock());
        let deleting = catalog.deleted.iter().flat_map(|it| it.changes.retired.sole(&self.shared));
        let mut room = 0;
        let spans =
            Vec::from_iter(deleting.flat_map(|part| geometry.spans(part)).take_while(|span| {
                room += span.end - span.start;
                room - (span.end - span.start) < ROOM
            }));
        drop(catalog);
        let discards = spans.iter().cloned().map(Transfer::discard);
        !spans.is_empty()
            && self.shared.passes_discards.load(Ordering::Relaxed)
            && self.disk.run_all(discards).is_ok()
    }
}
