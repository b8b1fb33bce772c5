//! Making rows whole: for a rebuild, a scrub, a new array, and mirrors after a crash.

use std::future::poll_fn;
use std::ops::Range;
use std::task::Poll;

use bdev::IoError;

use super::Desk;
use crate::format::ranges::Ranges;
use crate::format::table::Ruling;
use crate::geometry::{Mask, each};
use crate::shared::RowId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mending {
    /// Writes these members from the rest. It takes a flush to make that durable.
    Rebuild(Mask),
    /// Makes the redundancy follow the data, and the members being rebuilt follow both.
    Resync,
    /// Counts disagreements.
    Check,
    /// Also ends those in which it is proven, or else ruled, who is wrong.
    Repair(Ruling),
}

/// Rows that were found wanting.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tally {
    pub(crate) mismatched: u64,
    pub(crate) corrected: u64,
    pub(crate) unreadable: u64,
    /// The rows that were left with members that disagree.
    pub(crate) disputed: Ranges,
}

impl Desk {
    /// Mends the rows that are held. What cannot be read is written again, if the rest agree.
    pub(crate) async fn mend(&mut self, how: Mending, tally: &mut Tally) -> Result<(), IoError> {
        self.begin()?;
        let (shared, readable) = (self.shared.clone(), self.readable());
        let targets = match how {
            Mending::Rebuild(members) => members & self.alive,
            Mending::Resync => self.alive & !readable,
            Mending::Check | Mending::Repair(_) => 0,
        };
        let is_rebuild = matches!(how, Mending::Rebuild(_));
        for index in 0..self.lines.len() {
            // A slow replica must not hold up the rows that another is catching up on.
            let (id, copies) = (self.lines[index].id, is_rebuild && shared.replicas.is_some());
            self.lines[index].need =
                if copies { self.best_copy(id) } else { shared.geometry.group(id.group) };
        }
        self.load().await?;
        for index in 0..self.lines.len() {
            let id = self.lines[index].id;
            if self.lines[index].is_lost {
                tally.unreadable += 1;
                continue;
            }
            if !self.is_consistent(index) {
                tally.mismatched += 1;
                match self.decide(index, how) {
                    Some(wrong) => {
                        self.lines[index].write |= wrong | self.lines[index].bad;
                        tally.corrected += 1;
                    }
                    None if id.row < self.viewer.view.synced => {
                        tally.disputed.add(id.group, id.row..id.row + 1);
                    }
                    None => {}
                }
            }
            self.lines[index].write |= targets & shared.geometry.group(id.group);
        }
        if is_rebuild {
            each(targets).for_each(|member| self.store_as_hole(member));
        }
        // A rebuild flushes only its targets, and a repair must be as durable as any write.
        self.store(!is_rebuild || self.lines.iter().any(|line| line.bad != 0)).await
    }

    /// The members to overwrite in a line whose members disagree, if that is to be done.
    fn decide(&mut self, line: usize, how: Mending) -> Option<Mask> {
        let RowId { group, row } = self.lines[line].id;
        let state = self.shared.state();
        let (table, preferred) = (&state.table, state.kept_cache);
        let (is_guessed, voters) = (table.guessed.has(group, row), !table.unchecked_copies());
        let is_listed = is_guessed || table.scrub.disputed.has(group, row);
        drop(state);
        match how {
            // These mirrors disagreed before the write, and the operator has yet to choose one.
            Mending::Resync if is_listed && !self.sheet.is_parity => None,
            Mending::Resync => Some(self.resync(line, preferred)),
            Mending::Repair(ruling) if is_guessed => self.rule(line, ruling),
            Mending::Repair(ruling) => self.repair(line, ruling, voters),
            Mending::Rebuild(_) | Mending::Check => None,
        }
    }

    /// Locks and mends a range of a group's rows, as many at a time as are free.
    pub(crate) async fn mend_range(
        &mut self,
        group: usize,
        mut rows: Range<u64>,
        how: Mending,
        tally: &mut Tally,
    ) -> Result<(), IoError> {
        while !rows.is_empty() {
            let first = RowId { group, row: rows.start };
            let locked = poll_fn(|cx| {
                if !self.hold.try_lock(first) {
                    self.hold.reserve(first);
                    self.shared.waiters.add(cx.waker());
                    if !self.hold.try_lock(first) {
                        let stall = self.shared.state().orphan_stall;
                        return stall.map_or(Poll::Pending, |error| Err(error).into());
                    }
                }
                Poll::Ready(Ok(()))
            })
            .await;
            self.hold.unreserve();
            locked?;
            let more = rows.clone().take(self.capacity()).skip(1);
            rows.start +=
                1 + more.take_while(|&row| self.hold.try_lock(RowId { group, row })).count() as u64;
            let result = self.mend(how, tally).await;
            self.hold.release();
            result?;
        }
        Ok(())
    }
}
