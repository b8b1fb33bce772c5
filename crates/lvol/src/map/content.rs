//! The content id, which changes whenever a volume's data does.
//!
//! The first change after the id was shown replaces it. The new id goes to the journal before the
//! change goes to the base, and to the record with the next commit. A pool that is opened after an
//! unclean end without its journal replaces the id of each volume that could be overwritten in place.

use super::{Map, Route};
use crate::format::{Kind, random_id};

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
            self.shared.health.allow_conversion();
            self.shared.commit_thread.notify();
            return Err(Route::Blocked);
        }
        let (slot, content) = (self.take_slot()?, random_id());
        self.record(slot, 0..0, content, None);
        (self.record.content, self.is_sealed) = (content, false);
        Ok(())
    }

    pub(crate) fn set_content(&mut self, content: u64) {
        self.record.content = content;
        self.seal();
        self.touch();
    }

    /// Replaces a content id that may be stale after a crash, or clears it if `is_unknown`. Any
    /// change of a volume that owns no subcluster is stored along with its id.
    pub(crate) fn invalidate_content(&mut self, is_unknown: bool) {
        let owns_any = || self.references(0..self.clusters()).any(|(_, owned)| !owned.is_empty());
        if self.record.content != 0 && self.record.kind != Kind::Snapshot && owns_any() {
            self.set_content(if is_unknown { 0 } else { random_id() });
        }
    }
}
