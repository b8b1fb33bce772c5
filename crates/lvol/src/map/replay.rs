//! Replays the journal of a process that was killed.

use super::Map;
use crate::format::LEAF;
use crate::journal::{Entry, LOST, OPEN, Slot};

impl Map {
    /// Applies one journal entry. Returns false if there is no need, or if the entry makes no
    /// sense; its slot is then the caller's.
    pub(crate) fn replay(&mut self, slot: Slot, entry: &Entry) -> bool {
        let Entry { sequence, ref range, cluster, content, .. } = *entry;
        if sequence == LOST {
            return self.replay_loss(slot);
        }
        let names_content = content != 0 && *range == (0..0) && cluster == 0;
        let is_sound = (sequence == OPEN || sequence < LOST)
            && range.end <= self.clusters()
            && (names_content || (1..=LEAF as usize).contains(&range.len()))
            && self.cows.find(range.start).is_none();
        if sequence <= self.record.sequence || !is_sound {
            return false;
        }
        if cluster != 0 {
            let mut space = self.shared.space();
            if !space.can_hold_data(cluster) || space.count(cluster) > 0 {
                return false;
            }
            space.share(cluster);
            self.unflushed.note_unverified(range.start);
        }
        match (sequence, cluster) {
            (OPEN, 0) => return false,
            (OPEN, _) => {
                self.add_cow(range.start, cluster, slot, true, true);
                return true;
            }
            _ if names_content => self.record.content = content,
            (_, 0) => self.clear(range.clone()),
            _ => self.set_new(range.start, cluster, slot),
        }
        self.record.sequence = sequence;
        self.changes.slots.push(slot);
        self.touch();
        true
    }
}
