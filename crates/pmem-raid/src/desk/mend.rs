//! Making rows whole: for a rebuild, a scrub, a new array, and mirrors after a crash.

use std::future::poll_fn;
use std::ops::Range;
use std::task::Poll;

use bdev::IoError;

use super::Desk;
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
    /// Also ends them.
    Repair,
}

/// Rows that were found wanting.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    pub(crate) mismatched: u64,
    pub(crate) corrected: u64,
    pub(crate) unreadable: u64,
}

impl Desk {
    /// Mends the rows that are held. What cannot be read is always written again.
    pub(crate) async fn mend(&mut self, how: Mending, tally: &mut Tally) -> Result<(), IoError> {
        self.begin()?;
        let (shared, readable) = (self.shared.clone(), self.readable());
        let targets = match how {
            Mending::Rebuild(members) => members & self.alive,
            Mending::Resync => self.alive & !readable,
            Mending::Check | Mending::Repair => 0,
        };
        let is_rebuild = matches!(how, Mending::Rebuild(_));
        for index in 0..self.lines.len() {
            let (id, copies) = (self.lines[index].id, is_rebuild && !self.sheet.is_parity);
            self.lines[index].need =
                if copies { self.best_copy(id) } else { shared.geometry.group(id.group) };
        }
        self.load().await;
        for index in 0..self.lines.len() {
            if self.lines[index].is_lost {
                tally.unreadable += 1;
                continue;
            }
            let wrong = if is_rebuild { 0 } else { self.reconcile(index, how == Mending::Repair) };
            let line = &mut self.lines[index];
            line.write |= targets & shared.geometry.group(line.id.group);
            tally.mismatched += u64::from(wrong != 0);
            if how != Mending::Check {
                line.write |= wrong;
                tally.corrected += u64::from(wrong != 0);
            }
        }
        if is_rebuild {
            each(targets).for_each(|member| self.store_as_hole(member));
        }
        // A rebuild flushes only its targets, and a repair must be as durable as any write.
        self.store(!is_rebuild || self.lines.iter().any(|line| line.bad != 0)).await;
        Ok(())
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
            poll_fn(|cx| {
                if !self.hold.try_lock(first) {
                    self.hold.reserve(first);
                    self.shared.waiters.add(cx.waker());
                    if !self.hold.try_lock(first) {
                        return Poll::Pending;
                    }
                }
                Poll::Ready(())
            })
            .await;
            self.hold.unreserve();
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
