//! Finished requests, on their way into the output buffer.

use std::collections::VecDeque;
use std::io;

use bdev::{IoError, Request};
use zerocopy::big_endian::{U16, U32, U64};

use super::block_status::BlockStatus;
use super::connection::BUFFER;
use super::slots::Slots;
use crate::buffer::Buffer;
use crate::stream::Stream;
use crate::wire::{ChunkHeader, Order, SimpleReply, chunk, command, errno, length, magic};

/// The room that any reply needs, but for its data or its runs.
const HEADERS: usize = 64;

/// From this size on, a read's data goes to a plain socket from where it lies. Less is copied to
/// the output buffer, so that many replies share a system call.
pub(super) const LARGE_READ: usize = 64 << 10;

pub(super) struct Replies {
    pub(super) queue: VecDeque<Request>,
    /// How much of the first reply's data has gone, once its header has.
    pub(super) sent: Option<usize>,
    /// Whether the socket is under TLS, so that all data must pass through the output buffer.
    is_tls: bool,
}

pub(super) fn error_code(error: IoError) -> u32 {
    match error {
        IoError::ReadOnly => errno::PERM,
        IoError::NoSpace => errno::NOSPC,
        IoError::OutOfRange | IoError::Unaligned => errno::INVAL,
        _ => errno::IO,
    }
}

#[inline]
pub(super) fn chunk_header((kind, flags): (u16, u16), cookie: u64, len: usize) -> ChunkHeader {
    let (magic, cookie, len) = (magic::CHUNK.into(), cookie.into(), length(len));
    ChunkHeader { magic, flags: flags.into(), kind: kind.into(), cookie, len }
}

impl Replies {
    pub(super) fn new(stream: &Stream) -> Self {
        Self { queue: VecDeque::new(), sent: None, is_tls: stream.is_tls() }
    }

    /// Moves as much to `out` as fits, but no data that is for [`send`](Self::send). Returns how
    /// many replies it has begun.
    pub(super) fn write(
        &mut self,
        out: &mut Buffer,
        slots: &mut Slots,
        status: &mut BlockStatus,
        is_structured: bool,
    ) -> u64 {
        let mut begun = 0;
        while let Some(request) = self.queue.front() {
            let slot = slots.of(request);
            let (cookie, order, error) = (slot.cookie, slot.order, slot.error);
            if self.sent.is_none() {
                if error.is_none() && order.command == command::BLOCK_STATUS {
                    if !status.write_reply(out) {
                        break;
                    }
                } else if out.room() < HEADERS {
                    break;
                } else {
                    header(out, is_structured, cookie, order, error);
                }
                begun += 1;
            }
            let (sent, len) = (self.sent.unwrap_or(0), error.map_or(order.yields(), |_| 0));
            if len >= LARGE_READ && sent < len && !self.is_tls {
                self.sent = Some(sent);
                break;
            }
            let part = out.extend(out.room().min(len - sent));
            if request.data().read_into(sent, part).is_err() {
                part.fill(0);
            }
            self.sent = Some(sent + part.len()).filter(|&sent| sent < len);
            if self.sent.is_some() {
                break;
            }
            self.queue.pop_front().into_iter().for_each(|request| slots.give_back(request));
        }
        begun
    }

    /// Writes once to the socket: what is in `out`, and then data of the reply that has begun.
    /// Returns whether anything has gone, and whether all that was offered has.
    #[inline]
    pub(super) fn send(
        &mut self,
        out: &mut Buffer,
        slots: &mut Slots,
        stream: &mut Stream,
    ) -> io::Result<(bool, bool)> {
        let buffered = out.bytes().len();
        let (Some(sent), Some(request), false) = (self.sent, self.queue.front(), self.is_tls)
        else {
            let is_all_sent = out.drain(stream)?;
            return Ok((out.bytes().len() != buffered, is_all_sent));
        };
        let len = slots.of(request).order.yields();
        let part = sent..len.min(sent + BUFFER.saturating_sub(buffered.saturating_sub(HEADERS)));
        let count = stream.write_plain(out.bytes(), request.data(), part.clone())?;
        out.consume(count.min(buffered));
        self.sent = Some(sent + count.saturating_sub(buffered)).filter(|&sent| sent < len);
        if self.sent.is_none() {
            self.queue.pop_front().into_iter().for_each(|request| slots.give_back(request));
        }
        Ok((count > 0, count == buffered + part.len()))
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
            out.push(&chunk_header((chunk::ERROR, chunk::DONE), cookie, len));
            out.push(&error);
            out.push(&no_message);
        }
        None if order.len == 0 => out.push(&chunk_header((chunk::NONE, chunk::DONE), cookie, 0)),
        None => {
            let len = size_of::<U64>() + order.yields();
            out.push(&chunk_header((chunk::OFFSET_DATA, chunk::DONE), cookie, len));
            out.push(&U64::new(order.offset));
        }
    }
}
