//! The commands that a queue has taken and not ended, and what they need meanwhile.

use std::ops::Range;

use bdev::{Op, Request};
use guest_mem::{OutOfRange, Scatter};
use virtq::{Chain, ChainId};

use super::compound::Compound;
use super::respond::Failure;
use crate::scsi::LunAddress;
use crate::scsi::command::{Kind, Work};
use crate::scsi::wire::{DATA_IN_AT, DATA_OUT_AT};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Stage {
    #[default]
    Free,
    /// The task waits in its LUN's queue.
    Held,
    /// The task has a request in its LUN's channel.
    Running,
}

#[derive(Debug, Default)]
pub(super) struct Task {
    pub(super) stage: Stage,
    pub(super) address: LunAddress,
    pub(super) tag: u64,
    pub(super) work: Work,
    /// The progress of work that takes several requests.
    pub(super) compound: Option<Box<Compound>>,
    /// The failure with which the task ends, in place of its next request.
    pub(super) abort_with: Option<Failure>,
}

#[derive(Debug, Default)]
pub(super) struct Tasks {
    /// The tasks, by chain. This grows to the most that were ever in flight.
    all: Vec<Task>,
    /// How many tasks are not free.
    pub(super) count: usize,
    pub(super) spare_requests: Vec<Request>,
    pub(super) spare_buffer: Option<Scatter>,
}

impl Tasks {
    /// Takes on a command. Its stage is for its LUN's queue to set.
    #[inline(always)]
    pub(super) fn begin(&mut self, id: ChainId, address: LunAddress, tag: u64, work: Work) {
        if usize::from(id.index()) >= self.all.len() {
            self.grow(id);
        }
        self.count += 1;
        let task = self.get(id);
        (task.address, task.tag, task.work, task.abort_with) = (address, tag, work, None);
    }

    #[cold]
    fn grow(&mut self, id: ChainId) {
        self.all.resize_with(usize::from(id.index()) + 1, Task::default);
    }

    #[inline(always)]
    pub(super) fn end(&mut self, id: ChainId) {
        self.count -= 1;
        let task = self.get(id);
        task.stage = Stage::Free;
        // Looking first spares the common case a store.
        if task.compound.is_some()
            && let Some(compound) = task.compound.take()
        {
            self.spare_buffer = compound.buffer.or(self.spare_buffer.take());
        }
    }

    #[inline(always)]
    pub(super) fn get(&mut self, id: ChainId) -> &mut Task {
        &mut self.all[usize::from(id.index())]
    }

    pub(super) fn in_flight(&mut self) -> impl Iterator<Item = (ChainId, &mut Task)> {
        let ids = (0..).map(ChainId::from_index);
        ids.zip(&mut self.all).filter(|(_, task)| task.stage != Stage::Free)
    }
}

impl Task {
    pub(super) fn touches(&self, bytes: &Range<u64>) -> bool {
        self.work.bytes.start < bytes.end && bytes.start < self.work.bytes.end
    }
}

/// Makes `request` all of `work`, as if that were of this `kind`, which takes one request.
#[inline(always)]
pub(super) fn prepare(
    request: &mut Request,
    kind: Kind,
    work: &Work,
    chain: &Chain,
) -> Result<(), OutOfRange> {
    let len = work.bytes.end - work.bytes.start;
    let op = match kind {
        Kind::Read => {
            request.data_mut().assign(chain.writable(), DATA_IN_AT..DATA_IN_AT + work.data)?;
            Op::Read
        }
        Kind::Write => {
            request.data_mut().assign(chain.readable(), DATA_OUT_AT..DATA_OUT_AT + work.data)?;
            Op::Write
        }
        Kind::Discard => Op::Discard { len },
        Kind::Zero { unmap } => Op::WriteZeroes { len, unmap },
        _ => Op::Flush,
    };
    request.prepare(op, work.bytes.start);
    request.set_fua(work.durable && op != Op::Read);
    Ok(())
}
