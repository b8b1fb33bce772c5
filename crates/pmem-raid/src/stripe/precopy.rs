//! Copying rows to a replica that is out of service, with no lock, so that however slow it is, it
//! holds up no write. A row that changes meanwhile is in its backlog again.

use super::{StripeBatch, StripeRow};
use crate::geometry::bit;
use crate::shared::RowId;

impl StripeBatch {
    /// `rows` rise, and `slot` is that of the channels' visitor. Returns whether it has them all.
    pub(crate) async fn precopy(&mut self, slot: usize, rows: &[u64]) -> bool {
        self.follow();
        self.rows.clear();
        for id in rows.iter().map(|&row| RowId { group: 0, row }) {
            self.rows.push(StripeRow { need: self.best_copy(id), ..StripeRow::new(id) });
        }
        if self.load().await.is_err() || self.rows.iter().any(|row| row.is_lost || row.read == 0) {
            return false;
        }
        // What could not be read is not written again, since that takes the lock.
        self.rows.iter_mut().for_each(|row| row.write = bit(slot));
        self.alive |= bit(slot);
        self.store_as_hole(slot);
        self.store(false).await.is_ok() && self.alive & bit(slot) != 0
    }
}
