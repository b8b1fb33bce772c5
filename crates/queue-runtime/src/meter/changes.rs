//! What a meter knows of the changes to its disk: their last offsets, and whether all are flushed.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::{EPOCH, Meter, units};

/// How many of each queue's last changes a meter knows the offsets of.
pub const RECENT_CHANGES: usize = 8;

/// The last change and the last flush that went through none of the meter's channels.
#[derive(Debug, Default)]
pub(super) struct History {
    changed_at: u64,
    flushed_from: u64,
}

impl Meter {
    /// How many writes and discards have completed.
    pub fn changes(&self) -> u64 {
        self.lock().channels.iter().map(|(counters, _)| counters.changes.count.load(Relaxed)).sum()
    }

    /// The offsets of each queue's last writes, the newest first.
    pub fn recent_changes(&self) -> Vec<u64> {
        let state = self.lock();
        let at_age = |age| state.channels.iter().filter_map(move |(it, _)| it.changes.offset(age));
        (0..RECENT_CHANGES).flat_map(at_age).collect()
    }

    /// Records that the client has brought unflushed changes from another process.
    pub fn mark_unflushed(&self) {
        self.lock().history.changed_at = units(EPOCH.elapsed()).max(1);
    }

    /// Whether a change has completed that no flush is known to have covered.
    pub fn is_unflushed(&self) -> bool {
        let state = self.lock();
        let History { mut changed_at, mut flushed_from } = state.history;
        for (counters, _) in &state.channels {
            changed_at = changed_at.max(counters.changes.changed_at.load(Relaxed));
            flushed_from = flushed_from.max(counters.changes.flushed_from.load(Relaxed));
        }
        changed_at > flushed_from
    }

    /// Records the success of a flush that was not the client's, and was submitted at `start`.
    pub fn was_flushed(&self, start: Instant) {
        self.lock().history.flushed_from = units(start - *EPOCH);
    }
}
