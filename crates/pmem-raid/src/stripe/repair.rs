//! Making rows consistent: for a rebuild, a scrub, a new array, and mirrors after a crash.

use std::future::poll_fn;
use std::ops::Range;
use std::task::Poll;

use bdev::IoError;

use super::StripeBatch;
use crate::format::ranges::Ranges;
use crate::format::table::TrustRule;
use crate::geometry::{Mask, each};
use crate::shared::RowId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RepairMode {
    /// Writes these members from the rest. The result is durable after a flush.
    Rebuild(Mask),
    /// Makes the redundancy follow the data, and the members being rebuilt follow both.
    Resync,
    /// Counts disagreements.
    Check,
    /// Counts disagreements, and repairs those in which the redundancy or the trust rule shows
    /// which member is wrong.
    Repair(TrustRule),
}

/// Counts of the rows in which a repair found something wrong.
#[derive(Clone, Debug, Default)]
pub(crate) struct RepairStats {
    pub(crate) mismatched: u64,
    pub(crate) corrected: u64,
    pub(crate) unreadable: u64,
    /// The rows that were left with members that disagree.
    pub(crate) disputed: Ranges,
}

impl StripeBatch {
    /// Repairs the locked rows. What cannot be read is written again, if the rest agree.
    pub(crate) async fn repair_rows(
        &mut self,
        mode: RepairMode,
        stats: &mut RepairStats,
    ) -> Result<(), IoError> {
        // A transaction that was zeroing has locked more rows than the buffer holds.
        let (count, most) = (self.guard.rows().len(), self.capacity());
        for start in (0..count).step_by(most) {
            self.begin_part(start..count.min(start + most))?;
            self.repair_part(mode, stats).await?;
        }
        Ok(())
    }

    async fn repair_part(
        &mut self,
        mode: RepairMode,
        stats: &mut RepairStats,
    ) -> Result<(), IoError> {
        let (shared, readable) = (self.shared.clone(), self.readable());
        let targets = match mode {
            RepairMode::Rebuild(members) => members & self.alive,
            RepairMode::Resync => self.alive & !readable,
            RepairMode::Check | RepairMode::Repair(_) => 0,
        };
        let is_rebuild = matches!(mode, RepairMode::Rebuild(_));
        for index in 0..self.rows.len() {
            // A slow replica must not hold up the rows that another is catching up on.
            let (id, copies) = (self.rows[index].id, is_rebuild && shared.replicas.is_some());
            self.rows[index].need =
                if copies { self.best_copy(id) } else { shared.geometry.group(id.group) };
        }
        self.load().await?;
        for index in 0..self.rows.len() {
            let id = self.rows[index].id;
            if self.rows[index].is_lost {
                stats.unreadable += 1;
                continue;
            }
            if !self.is_consistent(index) {
                stats.mismatched += 1;
                match self.decide(index, mode) {
                    Some(wrong) => {
                        self.rows[index].write |= wrong | self.rows[index].bad;
                        stats.corrected += 1;
                    }
                    None if id.row < self.cached.view.synced => {
                        stats.disputed.add(id.group, id.row..id.row + 1);
                    }
                    None => {}
                }
            }
            self.rows[index].write |= targets & shared.geometry.group(id.group);
        }
        if is_rebuild {
            each(targets).for_each(|member| self.store_as_hole(member));
        }
        // A rebuild flushes only its targets, and a repair must be as durable as any write.
        self.store(!is_rebuild || self.rows.iter().any(|row| row.bad != 0)).await
    }

    /// The members to overwrite in a row whose members disagree, or `None` to leave the row alone.
    fn decide(&mut self, index: usize, mode: RepairMode) -> Option<Mask> {
        let RowId { group, row } = self.rows[index].id;
        let state = self.shared.state();
        let (table, preferred) = (&state.table, state.kept_cache);
        let (is_guessed, voters) = (table.guessed.has(group, row), !table.unchecked_copies());
        let is_listed = is_guessed || table.scrub.disputed.has(group, row);
        drop(state);
        match mode {
            // These mirrors disagreed before the write, and the operator has yet to choose one.
            RepairMode::Resync if is_listed && !self.memory.is_parity => None,
            RepairMode::Resync => Some(self.resync(index, preferred)),
            RepairMode::Repair(trust_rule) if is_guessed => self.apply_trust(index, trust_rule),
            RepairMode::Repair(trust_rule) => self.repair(index, trust_rule, voters),
            RepairMode::Rebuild(_) | RepairMode::Check => None,
        }
    }

    /// Locks and repairs a range of a group's rows, as many at a time as are unlocked.
    pub(crate) async fn repair_range(
        &mut self,
        group: usize,
        mut rows: Range<u64>,
        mode: RepairMode,
        stats: &mut RepairStats,
    ) -> Result<(), IoError> {
        while !rows.is_empty() {
            let first = RowId { group, row: rows.start };
            let locked = poll_fn(|cx| {
                if !self.guard.try_lock(first) {
                    self.guard.reserve(first);
                    self.shared.waiters.add(cx.waker());
                    if !self.guard.try_lock(first) {
                        self.shared.hurry_retirement();
                        let stall = self.shared.state().orphan_stall;
                        return stall.map_or(Poll::Pending, |error| Err(error).into());
                    }
                }
                Poll::Ready(Ok(()))
            })
            .await;
            self.guard.unreserve();
            locked?;
            let more = rows.clone().take(self.capacity()).skip(1);
            rows.start += 1 + more
                .take_while(|&row| self.guard.try_lock(RowId { group, row }))
                .count() as u64;
            let result = self.repair_rows(mode, stats).await;
            self.guard.release();
            result?;
        }
        Ok(())
    }
}
