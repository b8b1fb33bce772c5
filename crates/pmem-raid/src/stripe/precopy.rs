//! Copying rows to a replica that is out of service, with no lock, so that however slow it is, it
//! holds up no write. A row that changes meanwhile is in its backlog again.

use super::{StripeBatch, StripeRow};
use crate::geometry::bit;
use crate::shared::RowId;

impl StripeBatch {
    /// Copies `rows`, which ascend, to the precopy target in `slot`. Returns whether it has them
    /// all.
    pub(crate) async fn precopy(&mut self, slot: usize, rows: &[u64]) -> bool {
        self.follow();
        self.rows.clear();
        for id in rows.iter().map(|&row| RowId { group: 0, row }) {
            self.rows.push(StripeRow { need: self.best_copy(id), ..StripeRow::new(id) });
        }
        if self.load().await.is_err() || self.rows.iter().any(|row| row.is_lost || row.read == 0) {
            return false;
        }
        // Unreadable blocks are not repaired here, since a repair needs the row lock.
        self.rows.iter_mut().for_each(|row| row.write = bit(slot));
        self.alive |= bit(slot);
        self.store_as_hole(slot);
        self.store(false).await.is_ok() && self.alive & bit(slot) != 0
    }
}
