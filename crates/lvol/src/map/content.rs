//! The content id, which changes whenever a volume's data does.
//!
//! The first change after the id was shown replaces it. The new id goes to the journal before the
//! change goes to the base, and to the record with the next commit. A pool that is opened after an
//! unclean end without its journal replaces the id of each volume that could be overwritten in place.

use super::{Map, Route};
use crate::format::{Kind, random_id};
use crate::journal::Entry;

impl Map {
    pub(crate) fn content_id(&mut self) -> Option<u64> {
        self.seal();
        Some(self.record.content).filter(|&id| id != 0)
    }

    /// Makes the next change replace the content id.
    pub(crate) fn seal(&mut self) {
        if !self.is_sealed {
            self.is_sealed = true;
            self.protect();
        }
    }

    /// Replaces the content id ahead of a change, or says why the change cannot go ahead.
    #[cold]
    pub(super) fn unseal(&mut self) -> Result<(), Route> {
        if !self.shared.health.is_marked_open() {
            return Err(Route::Blocked);
        }
        let (slot, content) = (self.take_slot().ok_or(Route::Blocked)?, random_id());
        self.record.sequence += 1;
        let (sequence, volume) = (self.record.sequence, self.record.id);
        self.shared.journal.record(slot, &Entry { sequence, volume, content, ..Entry::default() });
        self.changes.slots.push(slot);
        self.set_content(content);
        self.is_sealed = false;
        Ok(())
    }

    pub(crate) fn set_content(&mut self, content: u64) {
        self.record.content = content;
        self.seal();
        self.touch();
    }

    /// Replaces a content id that may be stale after a crash, or clears it if `is_unknown`. Any
    /// change of a volume that owns no cluster is stored along with its id.
    pub(crate) fn invalidate_content(&mut self, is_unknown: bool) {
        let owns_any = || self.leaves.keys().any(|&number| self.owned_in(number) > 0);
        if self.record.content != 0 && self.record.kind != Kind::Snapshot && owns_any() {
            self.set_content(if is_unknown { 0 } else { random_id() });
        }
    }
}
