//! What a meter knows of its guest: whether it is let in, and what it has written.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::{EPOCH, Meter, State, units};
use crate::disk::admission::{Admission, Verdict};
use crate::disk::fingerprint::{MAX_SAMPLES, block_at};

/// What the guest has written, apart from what the counters show.
#[derive(Debug, Default)]
pub(super) struct History {
    /// The blocks that it wrote last under another process.
    blocks: Vec<u64>,
    /// The count of changes when it came from there.
    changes_before: u64,
    /// As for the fields of these names in the counters.
    changed_at: u64,
    flushed_from: u64,
}

impl State {
    fn changes(&self) -> u64 {
        self.seats.iter().map(|(counters, _)| counters.changes.count.load(Relaxed)).sum()
    }
}

impl Meter {
    /// Looks at or changes the admission, and has the channels take up a change.
    pub(in crate::disk) fn admit<T>(&self, act: impl FnOnce(&mut Admission) -> T) -> T {
        let (mut state, on_error) = (self.lock(), self.policy.get());
        let before = state.admission.entry(on_error);
        let output = act(&mut state.admission);
        if state.admission.entry(on_error) != before {
            self.renew(&state);
        }
        output
    }

    /// Whether a guest is served only the disk that it had. Turning that off lets in one that waits.
    pub(crate) fn set_verified(&self, is_verified: bool) {
        self.admit(|admission| {
            admission.is_unverified = !is_verified;
            if !is_verified {
                admission.judge(Verdict::Passed);
                admission.guest.other_disk.take().inspect(|_| admission.changed());
            }
        });
    }

    /// Has the guest's next flush fail.
    pub(crate) fn lose_writes(&self) {
        self.admit(|admission| {
            admission.guest.has_lost_writes = true;
            admission.changed();
        });
    }

    /// Whether a flush is the one that must fail.
    pub(super) fn take_lost_writes(&self) -> bool {
        self.admit(|admission| {
            admission.changed();
            std::mem::take(&mut admission.guest.has_lost_writes)
        })
    }

    /// How many writes and discards guests have completed.
    pub(in crate::disk) fn changes(&self) -> u64 {
        self.lock().changes()
    }

    /// Up to `most` different blocks, among them the last that each queue has written.
    pub(in crate::disk) fn last_written(&self, most: usize) -> Vec<u64> {
        let state = self.lock();
        let latest = |age| state.seats.iter().filter_map(move |(it, _)| it.changes.offset(age));
        let own = (0..MAX_SAMPLES).flat_map(latest).filter_map(block_at);
        let since = state.changes() - state.history.changes_before;
        let own = own.take(since.try_into().unwrap_or(usize::MAX));
        let mut blocks = Vec::new();
        for block in own.chain(state.history.blocks.iter().copied()) {
            if blocks.len() < most && !blocks.contains(&block) {
                blocks.push(block);
            }
        }
        blocks
    }

    /// Takes over what the guest has written under another process.
    pub(in crate::disk) fn inherit(&self, blocks: Vec<u64>, is_unflushed: bool) {
        let mut state = self.lock();
        (state.history.blocks, state.history.changes_before) = (blocks, state.changes());
        if is_unflushed {
            state.history.changed_at = units(EPOCH.elapsed()).max(1);
        }
    }

    /// Whether a change has completed that no flush is known to have covered.
    pub(in crate::disk) fn is_unflushed(&self) -> bool {
        let state = self.lock();
        let History { mut changed_at, mut flushed_from, .. } = state.history;
        for (counters, _) in &state.seats {
            changed_at = changed_at.max(counters.changes.changed_at.load(Relaxed));
            flushed_from = flushed_from.max(counters.changes.flushed_from.load(Relaxed));
        }
        changed_at > flushed_from
    }

    /// Records the success of a flush that was not the guest's, and was submitted at `start`.
    pub(in crate::disk) fn was_flushed(&self, start: Instant) {
        self.lock().history.flushed_from = units(start - *EPOCH);
    }
}
