//! Finished requests, on their way into the output buffer.

use std::collections::VecDeque;

use bdev::{IoError, Request};
use zerocopy::IntoBytes;
use zerocopy::big_endian::{U16, U32, U64};

use super::Counters;
use super::exports::{Chosen, Context};
use super::haggle::{Deal, MAX_CONTEXTS};
use super::slots::Slots;
use crate::buffer::Buffer;
use crate::wire::{
    ChunkHeader, Descriptor, Order, SimpleReply, chunk, command, errno, flag, length, magic,
};

/// The most look-ups for one context in one reply. The client asks again for the rest.
const MAX_RUNS: usize = 1024;

/// The room that any reply needs, but for its data or its runs; and that its runs need.
const HEADERS: usize = 64;
const RUNS: usize = MAX_CONTEXTS * (HEADERS + MAX_RUNS * size_of::<Descriptor>());

#[derive(Default)]
pub(super) struct Replies {
    pub(super) queue: VecDeque<Request>,
    /// How much of the first one's data has gone, once its header has.
    sent: Option<usize>,
    runs: Vec<Descriptor>,
}

fn code(error: IoError) -> u32 {
    match error {
        IoError::ReadOnly => errno::PERM,
        IoError::NoSpace => errno::NOSPC,
        IoError::OutOfRange | IoError::Unaligned => errno::INVAL,
        _ => errno::IO,
    }
}

#[inline]
fn start_chunk(out: &mut Buffer, (kind, flags): (u16, u16), cookie: u64, len: usize) {
    let (magic, cookie, len) = (magic::CHUNK.into(), cookie.into(), length(len));
    out.push(&ChunkHeader { magic, flags: flags.into(), kind: kind.into(), cookie, len });
}

impl Replies {
    /// Moves as much to `out` as fits, but only one block status, which takes a while.
    pub(super) fn write(&mut self, out: &mut Buffer, slots: &mut Slots, deal: &Deal, n: &Counters) {
        while let Some(request) = self.queue.front() {
            let slot = slots.of(request);
            let (cookie, order) = (slot.cookie, slot.order);
            let error = slot.refusal.or(request.result().err().map(code));
            let is_status = error.is_none() && order.command == command::BLOCK_STATUS;
            if self.sent.is_none() {
                if out.room() < if is_status { RUNS } else { HEADERS } {
                    return;
                } else if is_status {
                    status(out, &mut self.runs, deal, cookie, order);
                } else {
                    header(out, deal.is_structured, cookie, order, error);
                }
                n.count(order, error.is_some());
            }
            let (sent, len) = (self.sent.unwrap_or(0), error.map_or(order.yields(), |_| 0));
            let part = out.extend(out.room().min(len - sent));
            if request.data().read_into(sent, part).is_err() {
                part.fill(0);
            }
            self.sent = Some(sent + part.len()).filter(|&sent| sent < len);
            if self.sent.is_some() {
                return;
            }
            self.queue.pop_front().into_iter().for_each(|request| slots.give_back(request));
            if is_status {
                return;
            }
        }
    }
}

/// Reads and block status must have structured replies once those are agreed, and the rest need not.
#[inline]
fn header(out: &mut Buffer, is_structured: bool, cookie: u64, order: Order, error: Option<u32>) {
    match error {
        _ if !is_structured || !matches!(order.command, command::READ | command::BLOCK_STATUS) => {
            let (magic, error) = (magic::SIMPLE_REPLY.into(), error.unwrap_or(0).into());
            out.push(&SimpleReply { magic, error, cookie: cookie.into() });
        }
        Some(error) => {
            let (error, no_message) = (U32::new(error), U16::ZERO);
            let len = size_of_val(&error) + size_of_val(&no_message);
            start_chunk(out, (chunk::ERROR, chunk::DONE), cookie, len);
            out.push(&error);
            out.push(&no_message);
        }
        None if order.len == 0 => start_chunk(out, (chunk::NONE, chunk::DONE), cookie, 0),
        None => {
            let len = size_of::<U64>() + order.yields();
            start_chunk(out, (chunk::OFFSET_DATA, chunk::DONE), cookie, len);
            out.push(&U64::new(order.offset));
        }
    }
}

fn status(out: &mut Buffer, runs: &mut Vec<Descriptor>, deal: &Deal, cookie: u64, order: Order) {
    for (id, context) in deal.contexts.iter().enumerate() {
        survey(runs, &deal.disk, context, order);
        let flags = if id + 1 == deal.contexts.len() { chunk::DONE } else { 0 };
        let len = size_of::<U32>() + runs.as_bytes().len();
        start_chunk(out, (chunk::BLOCK_STATUS, flags), cookie, len);
        out.push(&length(id));
        out.push(&runs[..]);
    }
}

fn survey(runs: &mut Vec<Descriptor>, disk: &Chosen, context: &Context, order: Order) {
    runs.clear();
    let mut covered = 0;
    for _ in 0..MAX_RUNS {
        let (flags, len) = disk.status(context, order.offset + u64::from(covered));
        let len = u32::try_from(len).unwrap_or(u32::MAX).clamp(1, order.len - covered);
        match runs.last_mut() {
            Some(last) if last.flags == flags => last.len += len,
            Some(_) if order.flags & flag::REQ_ONE != 0 => return,
            _ => runs.push(Descriptor { len: len.into(), flags: flags.into() }),
        }
        covered += len;
        if covered == order.len {
            return;
        }
    }
}
