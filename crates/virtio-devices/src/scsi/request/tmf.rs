//! One request queue's part in a task management function.
//!
//! A command that was sent before the function may still be in the ring, so the search lasts until
//! the ring has been looked through. One that a bdev is working on cannot be called back, and is
//! waited for: once the function completes, nothing touches its buffers or its blocks.

use virtq::{ChainId, Queue};

use super::respond::Failure;
use super::task::{Stage, Tasks};
use crate::scsi::LunAddress;
use crate::scsi::mailbox::{Completion, TaskFilter, TmfOutcome};

pub(super) struct Tmf {
    filter: TaskFilter,
    completion: Completion,
    /// The most chains that may still be in the ring from before the function.
    unseen: usize,
    /// The commands that are being aborted, and have not ended yet.
    awaited: Vec<ChainId>,
}

impl Tmf {
    pub(super) fn begin(
        filter: TaskFilter,
        completion: Completion,
        tasks: &mut Tasks,
        queue: &Queue,
    ) -> Self {
        // As many again may have been popped, and not been looked at.
        let unseen = 2 * usize::from(queue.size());
        let mut tmf = Self { filter, completion, unseen, awaited: Vec::new() };
        for (id, task) in tasks.in_flight() {
            if let Some(failure) = tmf.failure_for(task.address, task.tag) {
                task.abort_with = Some(failure);
                tmf.awaited.push(id);
            }
        }
        tmf
    }

    /// How a command must end, if it is one of those to abort.
    pub(super) fn failure_for(&self, address: LunAddress, tag: u64) -> Option<Failure> {
        let TaskFilter { luns, tag: wanted, abort } = &self.filter;
        if self.unseen == 0 || !luns.contains(&address) || wanted.is_some_and(|t| t != tag) {
            return None;
        }
        self.completion.note(TmfOutcome::Found);
        abort.map(Failure::Transport)
    }

    /// Counts a burst that was popped after the search began, and has been matched against the
    /// filter. `had_room` is whether more could have been. Returns whether that ended the search.
    pub(super) fn count_burst(&mut self, popped: usize, had_room: bool, is_draining: bool) -> bool {
        if self.unseen == 0 {
            return false;
        }
        if is_draining {
            self.completion.note(TmfOutcome::Interrupted);
        }
        let is_through = is_draining || popped == 0 && had_room;
        self.unseen = if is_through { 0 } else { self.unseen.saturating_sub(popped) };
        self.unseen == 0
    }

    /// Whether this queue's part is done. Called at the start of a turn, when all that has ended has
    /// been published too.
    pub(super) fn is_over(&mut self, tasks: &mut Tasks) -> bool {
        self.awaited.retain(|&id| tasks.get(id).stage != Stage::Free);
        self.unseen == 0 && self.awaited.is_empty()
    }
}
