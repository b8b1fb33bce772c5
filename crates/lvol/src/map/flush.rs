//! Flushes that wait for the commit thread, as numbered tickets.

use std::sync::atomic::Ordering;

use bdev::IoError;

use super::Map;

#[derive(Default)]
pub(super) struct Flushes {
    asked: u64,
    answered: u64,
    /// The last ticket that failed.
    refused: Option<(u64, IoError)>,
}

impl Map {
    /// Asks that all completed changes be made durable, and returns the ticket.
    pub(crate) fn ask_flush(&mut self) -> u64 {
        self.flushes.asked += 1;
        self.mark_dirty();
        self.shared.health.allow_conversion();
        self.shared.commit_thread.notify();
        self.flushes.asked
    }

    pub(crate) fn flush_outcome(&self, ticket: u64) -> Option<Result<(), IoError>> {
        match self.flushes.refused {
            Some((last, error)) if ticket <= last => Some(Err(error)),
            _ if ticket <= self.flushes.answered => Some(Ok(())),
            _ => None,
        }
    }

    /// The last ticket that waits, which a commit that takes the changes now will satisfy.
    pub(crate) fn pending_ticket(&self) -> Option<u64> {
        (self.flushes.asked > self.flushes.answered).then_some(self.flushes.asked)
    }

    /// The last ticket that waits, if a flush of the base with no commit would satisfy it.
    pub(crate) fn ticket_for_overwrites(&self) -> Option<u64> {
        self.pending_ticket().filter(|_| !self.pending.has_mappings)
    }

    /// Fails all tickets that wait.
    pub(crate) fn refuse_flushes(&mut self, error: IoError) {
        if let Some(asked) = self.pending_ticket() {
            self.flushes = Flushes { asked, answered: asked, refused: Some((asked, error)) };
        }
    }

    /// Notes a commit, which stored all the changes that were taken and satisfied `ticket`.
    pub(crate) fn committed(&mut self, ticket: Option<u64>) {
        self.flushes.answered = self.flushes.answered.max(ticket.unwrap_or(0));
        if !self.pending.any && self.pending_ticket().is_none() {
            self.activity.is_dirty.store(false, Ordering::Release);
            self.shared.dirty.lock().remove(&self.record.id);
        }
        if ticket.is_some() {
            self.notify();
        }
    }
}
