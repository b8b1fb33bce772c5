//! Ends a command's chain (virtio 1.2, 5.6.6).

use virtq::{ChainId, Queue};
use zerocopy::little_endian::U64;

use crate::scsi::command::{Flag, Sense};
use crate::scsi::lun::Unit;
use crate::scsi::wire::{DATA_IN_AT, DATA_OUT_AT, Outcome, Response, Status};

/// How a command ends, if not well.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Failure {
    Sense(Sense),
    /// The disk never saw the command, or never finished it.
    Transport(Response),
    /// The command is to be started again: by the next queue on the ring, or else by the driver.
    Busy,
}

impl From<Sense> for Failure {
    fn from(sense: Sense) -> Self {
        Self::Sense(sense)
    }
}

impl From<guest_mem::OutOfRange> for Failure {
    fn from(_: guest_mem::OutOfRange) -> Self {
        Self::Transport(Response::Overrun)
    }
}

/// Ends a command that put `data_in` bytes in its buffer, or took `data_out` from it.
#[inline(always)]
pub(super) fn succeed(queue: &mut Queue, id: ChainId, data_in: usize, data_out: usize) {
    match residual(queue, id, data_in + data_out) {
        // A constant is stored directly. One put together on the stack is loaded from there,
        // which waits for every earlier response to reach its cache line.
        0 => end(queue, id, &Outcome::GOOD, data_in),
        left => end(queue, id, &Outcome { residual: left.into(), ..Outcome::GOOD }, data_in),
    }
}

#[cold]
pub(super) fn fail(queue: &mut Queue, id: ChainId, failure: Failure, unit: Option<&Unit>) {
    let mut outcome = Outcome { residual: residual(queue, id, 0).into(), ..Outcome::GOOD };
    let mut is_error = true;
    match failure {
        Failure::Transport(response) => outcome.response = response,
        Failure::Busy => (outcome.status, is_error) = (Status::Busy, false),
        Failure::Sense(sense) => {
            let data =
                sense.encode(unit.is_some_and(|unit| unit.state().has(Flag::DescriptorSense)));
            if queue.chain(id).writable().write(size_of::<Outcome>(), &data).is_ok() {
                outcome.sense_len = u32::try_from(data.len()).unwrap_or_default().into();
            }
            (outcome.status, is_error) = (Status::CheckCondition, !sense.is_attention());
        }
    }
    if let Some(unit) = unit.filter(|_| is_error) {
        unit.count_error();
    }
    end(queue, id, &outcome, 0);
}

/// Gives a command up for the next queue on the ring, if this one is stopping. It gets its LUN's
/// [mark](Unit::mark) in place of an outcome.
#[cold]
pub(super) fn leave(queue: &mut Queue, id: ChainId, unit: &Unit) -> bool {
    let is_left = queue.leave(id);
    if is_left {
        _ = queue.chain(id).writable().put(0, &U64::new(unit.mark()));
        queue.mark_written(id);
    }
    is_left
}

/// What [`leave`] has written in the chain, if the command was left.
pub(super) fn mark_of(queue: &Queue, id: ChainId) -> Option<u64> {
    queue.chain(id).writable().read(0).ok().map(U64::get)
}

/// The bytes of the command's buffers that were not transferred.
#[inline(always)]
fn residual(queue: &Queue, id: ChainId, transferred: usize) -> u32 {
    let chain = queue.chain(id);
    let buffers = chain.readable().len().saturating_sub(DATA_OUT_AT)
        + chain.writable().len().saturating_sub(DATA_IN_AT);
    buffers.saturating_sub(transferred).try_into().unwrap_or(u32::MAX)
}

/// A chain with no room for the outcome is returned untouched.
#[inline(always)]
fn end(queue: &mut Queue, id: ChainId, outcome: &Outcome, data_in: usize) {
    let writable = queue.chain(id).writable();
    let written = writable.put(0, outcome).map_or(0, |()| writable.len().min(DATA_IN_AT + data_in));
    queue.complete(id, u32::try_from(written).unwrap_or(u32::MAX));
}
