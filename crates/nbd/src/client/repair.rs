//! Getting over a server's lack of space, on the same connection.
//!
//! A host whose flush has failed may have dropped the pages, so that the next flush would succeed
//! without them. The unflushed changes are therefore sent again before any other change or flush.
//! Reads go on meanwhile, and the unflushed changes are put over what they return.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bdev::IoError;

use super::history::Change;
use super::link::{Link, Owner, Piece};
use crate::wire::command;

/// How long changes fail at once after an attempt has found no space.
const PAUSE: Duration = Duration::from_millis(200);

pub(super) struct Repair {
    /// The rest of the attempt that is under way, if one is.
    unsent: Option<VecDeque<Change>>,
    /// No attempt starts before this.
    not_before: Instant,
}

impl Repair {
    pub(super) fn new() -> Self {
        Self { unsent: None, not_before: Instant::now() + PAUSE }
    }
}

impl Link {
    /// Why a change or a flush fails at once, if it does.
    #[inline]
    pub(super) fn lack_of_space(&self) -> Option<IoError> {
        self.repair.as_ref().filter(|it| Instant::now() < it.not_before).map(|_| IoError::NoSpace)
    }

    /// Sends what it can of the unflushed changes, if something waits for that.
    #[cold]
    pub(super) fn advance_repair(&mut self) {
        let (Some(connection), Some(repair)) = (&self.connection, &mut self.repair) else { return };
        let mut unsent = match repair.unsent.take() {
            Some(unsent) => unsent,
            None if self.changes > 0 || self.is_flushing => return,
            None if Instant::now() < repair.not_before => return,
            None if !self.mailboxes.iter().any(|(_, mailbox)| mailbox.is_waiting) => return,
            None => {
                let all = self.history.unflushed.changes().into_iter();
                // A discard may do nothing, so it need not be made again.
                let kept = all.filter(|change| change.order.command != command::TRIM);
                kept.flat_map(|change| change.cut(connection.params, self.block)).collect()
            }
        };
        while let Some(Change { order, data }) = unsent.front()
            && self.send(Owner::Repair, Piece { job: 0, order: *order }, |it| {
                it.copy_from_slice(data);
            })
        {
            unsent.pop_front();
        }
        if unsent.is_empty() && self.changes == 0 {
            self.repair = None;
            self.wake(|mailbox| mailbox.is_waiting);
        } else if let Some(repair) = &mut self.repair {
            repair.unsent = Some(unsent);
        }
    }
}
