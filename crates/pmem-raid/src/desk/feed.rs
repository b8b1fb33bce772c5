//! Copying rows to a replica that is out of service, with no lock, so that however slow it is, it
//! holds up no write. A row that changes meanwhile is in its backlog again.

use super::{Desk, Line};
use crate::geometry::bit;
use crate::shared::RowId;

impl Desk {
    /// `rows` rise, and `slot` is that of the ports' visitor. Returns whether it has them all.
    pub(crate) async fn feed(&mut self, slot: usize, rows: &[u64]) -> bool {
        self.follow();
        self.lines.clear();
        for id in rows.iter().map(|&row| RowId { group: 0, row }) {
            self.lines.push(Line { need: self.best_copy(id), ..Line::new(id) });
        }
        if self.load().await.is_err()
            || self.lines.iter().any(|line| line.is_lost || line.read == 0)
        {
            return false;
        }
        // What could not be read is not written again, since that takes the lock.
        self.lines.iter_mut().for_each(|line| line.write = bit(slot));
        self.alive |= bit(slot);
        self.store_as_hole(slot);
        self.store(false).await.is_ok() && self.alive & bit(slot) != 0
    }
}
