//! From a request's header to what the bdev is asked.

use bdev::{Op, Request};

use super::selection::Negotiated;
use crate::wire::{MAX_PAYLOAD, Order, command, errno, flag};

/// The bdev's operation, which a block status has none of, or the error to refuse the request with.
#[inline]
pub(super) fn decode(order: Order, negotiated: &Negotiated) -> Result<Option<Op>, u32> {
    let (len, unmap) = (u64::from(order.len), order.flags & flag::NO_HOLE == 0);
    let (op, flags) = match order.command {
        command::READ if order.len <= MAX_PAYLOAD => (Some(Op::Read), flag::DF),
        command::WRITE => (Some(Op::Write), 0),
        command::FLUSH => (Some(Op::Flush), 0),
        command::TRIM => (Some(Op::Discard { len }), 0),
        command::WRITE_ZEROES => (Some(Op::WriteZeroes { len, unmap }), flag::NO_HOLE),
        command::BLOCK_STATUS if len > 0 && !negotiated.contexts.is_empty() => {
            (None, flag::REQ_ONE)
        }
        _ => return Err(errno::INVAL),
    };
    let size = negotiated.disk.export.bdev.info().size();
    let is_within = order.offset.checked_add(len).is_some_and(|end| end <= size);
    match op {
        _ if order.flags & !(flags | flag::FUA) != 0 => Err(errno::INVAL),
        Some(Op::Flush) => Ok(op),
        Some(op) if op != Op::Read && negotiated.disk.is_read_only() => Err(errno::PERM),
        _ if is_within => Ok(op),
        Some(Op::Write | Op::WriteZeroes { .. }) => Err(errno::NOSPC),
        _ => Err(errno::INVAL),
    }
}

/// Makes `request` ready for the bdev. One that has no operation never gets there.
#[inline]
pub(super) fn prepare(request: &mut Request, order: Order, op: Result<Option<Op>, u32>) {
    request.prepare(op.ok().flatten().unwrap_or(Op::Flush), order.offset);
    request.set_fua(order.flags & flag::FUA != 0 && order.command != command::READ);
}
