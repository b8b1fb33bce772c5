//! The server's replies, and what each means for the unflushed changes.

use std::time::Instant;

use bdev::IoError;
use rustix::io::Errno;

use super::{Connection, Link, Outcome, Owner, Piece, Sent};
use crate::Error;
use crate::buffer::Buffer;
use crate::client::handshake::not_nbd;
use crate::client::repair::Repair;
use crate::wire::{SimpleReply, command, errno, flag, magic};

impl Link {
    /// Reads once. Replies for `channel` go to `deliver`, with their data, and the rest are posted.
    #[inline]
    pub(in crate::client) fn receive(
        &mut self,
        channel: usize,
        now: Instant,
        deliver: impl FnMut(Piece, Outcome, &[u8]),
    ) {
        let Some(mut connection) = self.connection.take_if(|_| !self.sent.is_empty()) else {
            return;
        };
        let (outstanding, Connection { stream, input, .. }) = (self.sent.len(), &mut connection);
        let has_more = input.fill(stream).map_err(Error::of_link);
        let has_more = has_more.and_then(|more| self.parse(input, channel, deliver).map(|()| more));
        if let Some(mark) = &connection.mark {
            mark.set_busy(!self.sent.is_empty() || has_more.is_err());
        }
        self.connection = Some(connection);
        if self.sent.len() < outstanding {
            self.last_reply = self.last_reply.max(now);
            self.wake(|mailbox| mailbox.is_waiting);
        }
        match has_more {
            Ok(true) => self.wake(|_| true),
            Ok(false) => {}
            Err(why) => self.disconnect(why, now),
        }
    }

    #[inline]
    fn parse(
        &mut self,
        input: &mut Buffer,
        channel: usize,
        mut deliver: impl FnMut(Piece, Outcome, &[u8]),
    ) -> Result<(), Error> {
        while let Some(reply) = input.peek::<SimpleReply>() {
            let cookie = usize::try_from(reply.cookie.get()).unwrap_or(usize::MAX);
            let sent = self.sent.get(cookie).filter(|_| reply.magic == magic::SIMPLE_REPLY);
            let order = sent.ok_or_else(not_nbd)?.piece.order;
            let result = match reply.error.get() {
                0 => Ok(()),
                errno::SHUTDOWN => return Err(Error::ending()),
                errno::NOSPC => Err(IoError::NoSpace),
                errno::PERM if order.command != command::READ => Err(IoError::ReadOnly),
                _ => Err(IoError::Os(Errno::IO.raw_os_error())),
            };
            let end = size_of::<SimpleReply>() + result.map_or(0, |()| order.yields());
            let Some(data) = input.bytes_mut().get_mut(size_of::<SimpleReply>()..end) else {
                break;
            };
            if !data.is_empty() {
                if self.repair.is_some() {
                    self.history.unflushed.overlay(order.offset, data);
                }
                self.history.observe(order, data);
            }
            let sent = self.sent.remove(cookie);
            // A flush may have succeeded only because a durable write has taken its error.
            let is_in_doubt = order.command == command::FLUSH && self.repair.is_some();
            let result = if is_in_doubt { result.and(Err(IoError::NoSpace)) } else { result };
            if sent.owner == Owner::Channel(channel) {
                self.account(&sent, Some(result));
                deliver(sent.piece, Some(result), data);
            } else {
                self.finish(&sent, Some(result), data);
            }
            input.consume(end);
            if let Err(error) = result {
                self.recover(&sent, error)?;
            }
        }
        Ok(())
    }

    /// After a failed flush the server's host may have dropped the pages, so that the next flush
    /// would succeed without them. They are written again: on this connection if space is all that
    /// lacks, and otherwise on the next. Many servers do FUA by a flush.
    #[cold]
    fn recover(&mut self, sent: &Sent, error: IoError) -> Result<(), Error> {
        let order = sent.piece.order;
        let is_forced = order.flags & flag::FUA != 0 && !self.history.unflushed.is_empty();
        if order.command == command::FLUSH || is_forced || sent.owner == Owner::Repair {
            if error != IoError::NoSpace {
                return Err(Error::new("the server failed a flush", "check its storage"));
            }
            self.repair = Some(Repair::new());
        }
        Ok(())
    }

    #[inline]
    fn account(&mut self, sent: &Sent, outcome: Outcome) {
        let (order, has_succeeded) = (sent.piece.order, outcome == Some(Ok(())));
        if order.is_change() {
            self.changes -= 1;
            if sent.owner != Owner::Repair {
                self.history.settle(order, &sent.pending, has_succeeded);
            }
        } else if order.command == command::FLUSH {
            self.is_flushing = false;
            if has_succeeded {
                self.history.end_flush();
            }
        }
    }

    pub(super) fn finish(&mut self, sent: &Sent, outcome: Outcome, data: &[u8]) {
        self.account(sent, outcome);
        match sent.owner {
            Owner::Channel(channel) => {
                let mailbox = &mut self.mailboxes[channel];
                mailbox.outcomes.push_back((sent.piece, outcome));
                mailbox.data.extend_from_slice(data);
                mailbox.waker.wake_by_ref();
            }
            Owner::Abandoned => self.abandoned -= 1,
            Owner::Link | Owner::Repair => {}
        }
    }
}
