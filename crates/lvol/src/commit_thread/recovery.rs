//! Recovery from a failed flush of the base, which may have dropped any write since the last one.

use std::time::Instant;

use super::CommitThread;
use crate::shared::backoff;

/// A recovery that waits for the requests in flight.
struct Draining {
    /// How many flushes had failed when the recovery began.
    losses: u64,
    epoch: u64,
    since: Instant,
}

pub(super) struct Recovery {
    draining: Option<Draining>,
    /// Whether the base may have unflushed writes of the pool's last user, to any volume.
    has_inherited_writes: bool,
}

impl Recovery {
    pub(super) fn new(has_inherited_writes: bool) -> Self {
        Self { draining: None, has_inherited_writes }
    }

    pub(super) fn note_flush(&mut self) {
        self.has_inherited_writes = false;
    }

    pub(super) fn next_look(&self) -> Instant {
        let now = Instant::now();
        self.draining.as_ref().map_or(now, |draining| now + backoff(draining.since))
    }
}

impl CommitThread {
    /// Undoes all that no commit has flushed, if a flush has failed, and lets requests go on. Returns
    /// false if there is nothing to do, or if requests are still in flight.
    pub(super) fn recover(&mut self) -> bool {
        let shared = self.shared.clone();
        if !shared.health.is_suspended() {
            return false;
        }
        let &mut Draining { losses, epoch, .. } = self.recovery.draining.get_or_insert_with(|| {
            let losses = shared.health.losses();
            self.catalog.lock().all().for_each(|(_, volume)| volume.lock().protect());
            Draining { losses, epoch: shared.epochs.advance(), since: Instant::now() }
        });
        if !shared.epochs.has_passed(epoch, |_| true) {
            return false;
        }
        self.recovery.draining = None;

        let mut catalog = self.catalog.lock();
        let tentative = catalog.all().map(|(_, it)| it.lock()).filter(|map| map.is_tentative);
        for name in Vec::from_iter(tentative.map(|map| map.record.name.clone())) {
            // Such a snapshot may share subclusters whose data is lost. The call that took it reports
            // the loss.
            let _ = catalog.delete(&name);
        }
        // A kill would bring these volumes back, and must not bring those mappings with them.
        let slots = catalog.deleted.iter().flat_map(|deleted| &deleted.changes.slots);
        slots.for_each(|&slot| shared.journal.cancel(slot));
        for (_, volume) in catalog.all() {
            let mut map = volume.lock();
            if map.roll_back(self.recovery.has_inherited_writes) {
                let (label, name) = (&shared.label, &map.record.name);
                tracing::error!(
                    "{label}: a flush failed, so {name:?} may have lost its last writes"
                );
            }
        }
        drop(catalog);
        self.recovery.has_inherited_writes = false;

        self.base.clear_flush_failure();
        shared.health.resume(losses, &shared.journal);
        // The commit rewrites the superblocks, one of which may have been dropped too.
        shared.ask_commit();
        self.notify_channels();
        shared.notify_waiters();
        true
    }
}
