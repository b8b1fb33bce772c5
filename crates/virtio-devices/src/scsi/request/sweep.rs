//! One request queue's part in a task management function.
//!
//! A command that was sent before the function may still be in the ring, so a sweep lasts until the
//! ring has been looked through. One that a bdev is working on cannot be called back, and is
//! waited for: once the function completes, nothing touches its buffers or its blocks.

use virtq::{ChainId, Queue};

use super::respond::Failure;
use super::task::{Stage, Tasks};
use crate::scsi::LunAddress;
use crate::scsi::orders::{Finding, Receipt, Selection};

pub(super) struct Sweep {
    selection: Selection,
    receipt: Receipt,
    /// The most chains that may still be in the ring from before the function.
    unseen: usize,
    /// Doomed, and not ended yet.
    awaited: Vec<ChainId>,
}

impl Sweep {
    pub(super) fn begin(
        selection: Selection,
        receipt: Receipt,
        tasks: &mut Tasks,
        queue: &Queue,
    ) -> Self {
        // As many again may have been popped, and not been looked at.
        let unseen = 2 * usize::from(queue.size());
        let mut sweep = Self { selection, receipt, unseen, awaited: Vec::new() };
        for (id, task) in tasks.in_flight() {
            if let Some(failure) = sweep.judge(task.address, task.tag) {
                task.doom = Some(failure);
                sweep.awaited.push(id);
            }
        }
        sweep
    }

    /// How a command must end, if it is one of those to abort.
    pub(super) fn judge(&self, address: LunAddress, tag: u64) -> Option<Failure> {
        let Selection { luns, tag: wanted, abort } = &self.selection;
        if self.unseen == 0 || !luns.contains(&address) || wanted.is_some_and(|t| t != tag) {
            return None;
        }
        self.receipt.note(Finding::Found);
        abort.map(Failure::Transport)
    }

    /// Counts a burst that was popped after the sweep began, and has been judged.
    /// `had_room` is whether more could have been. Returns whether that ended the search.
    pub(super) fn saw(&mut self, popped: usize, had_room: bool, is_draining: bool) -> bool {
        if self.unseen == 0 {
            return false;
        }
        if is_draining {
            self.receipt.note(Finding::CutShort);
        }
        let is_through = is_draining || popped == 0 && had_room;
        self.unseen = if is_through { 0 } else { self.unseen.saturating_sub(popped) };
        self.unseen == 0
    }

    /// For the start of a turn, when all that has ended has been published too.
    pub(super) fn is_over(&mut self, tasks: &mut Tasks) -> bool {
        self.awaited.retain(|&id| tasks.get(id).stage != Stage::Free);
        self.unseen == 0 && self.awaited.is_empty()
    }
}
