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
    /// The ticket that the commit thread works on, and the serial below which it needs COW clusters
    /// complete. Later tickets wait their turn, so that a stream of them cannot starve the first.
    serving: Option<(u64, u64)>,
}

impl Map {
    /// Asks that all completed changes be made durable, and returns the ticket.
    pub(crate) fn ask_flush(&mut self) -> u64 {
        self.flushes.asked += 1;
        self.mark_dirty();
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

    /// The last ticket that waits, if a flush of the base with no commit would satisfy it.
    pub(crate) fn ticket_for_overwrites(&self) -> Option<u64> {
        let is_map_stored = self.changes.leaves.is_empty() && !self.cows.any_before(u64::MAX);
        (is_map_stored && self.is_flushing()).then_some(self.flushes.asked)
    }

    /// Fails all tickets that wait.
    pub(crate) fn refuse_flushes(&mut self, error: IoError) {
        if self.is_flushing() {
            let asked = self.flushes.asked;
            self.flushes =
                Flushes { asked, answered: asked, refused: Some((asked, error)), serving: None };
        }
    }

    /// Whether a flush now would free slots of the journal: none is under way, and COW clusters are
    /// not failing.
    pub(crate) fn can_use_flush(&self) -> bool {
        !self.is_flushing() && self.cows.error.is_none()
    }

    fn is_flushing(&self) -> bool {
        self.flushes.asked > self.flushes.answered
    }

    /// Has the commit thread complete the present COW clusters, and returns a mark for
    /// [`Self::settled`].
    pub(crate) fn ask_settle(&mut self) -> u64 {
        (self.cows.due, self.cows.error) = (self.cows.next_serial, None);
        self.cows.due
    }

    pub(crate) fn settled(&mut self, mark: u64) -> Option<Result<(), IoError>> {
        if !self.cows.any_before(mark) {
            return Some(Ok(()));
        }
        // A failure has reset `due`, and a later success has cleared the error, so ask again.
        if self.cows.error.is_none() && self.cows.due < mark {
            self.cows.due = mark;
            self.shared.commit_thread.notify();
        }
        self.cows.error.map(Err)
    }

    /// Starts on the tickets that wait, unless earlier ones are under way.
    pub(crate) fn serve_flushes(&mut self) {
        if self.is_flushing() && self.flushes.serving.is_none() {
            self.flushes.serving = Some((self.flushes.asked, self.ask_settle()));
        }
    }

    /// The ticket that a commit would now satisfy.
    pub(crate) fn take_ready_flush(&mut self) -> Option<u64> {
        let serving = self.flushes.serving.take_if(|(_, mark)| !self.cows.any_before(*mark));
        serving.map(|(ticket, _)| ticket)
    }

    /// Takes the outcome of the commit thread's work on gaps. What failed stays open, and in the journal,
    /// so a later flush that succeeds hides nothing.
    pub(crate) fn gaps_ended(&mut self, error: Option<IoError>) {
        self.cows.error = error;
        if let Some(error) = error {
            self.cows.due = 0;
            if let Some((ticket, _)) = self.flushes.serving.take() {
                (self.flushes.answered, self.flushes.refused) = (ticket, Some((ticket, error)));
            }
        }
        self.notify();
    }

    /// Notes a commit, which stored all the changes that were taken and satisfied `ticket`.
    pub(crate) fn committed(&mut self, ticket: Option<u64>) {
        self.flushes.answered = self.flushes.answered.max(ticket.unwrap_or(0));
        if !self.changes.any && !self.cows.any_before(u64::MAX) && !self.is_flushing() {
            self.activity.is_dirty.store(false, Ordering::Release);
            self.shared.dirty.lock().remove(&self.record.id);
        }
        if ticket.is_some() {
            self.notify();
        }
    }
}
