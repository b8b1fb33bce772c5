//! The one connection that all of a device's channels share.
//!
//! Many servers take a single client, and only some let a flush cover other connections' writes.
//! So each channel does the socket's work when it is polled, and posts the replies that are not
//! its own.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::task::Waker;
use std::time::Instant;

use bdev::IoError;
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};
use slab::Slab;

use super::dial::{Terms, not_nbd};
use super::unflushed::Unflushed;
use crate::Error;
use crate::buffer::Buffer;
use crate::stream::Stream;
use crate::wire::{Header, Order, SimpleReply, can, command, errno, flag, magic};

/// The most data in one request. With one more header, it is also what one poll moves each way.
pub(super) const PIECE: u32 = 256 << 10;
const BUFFER: usize = PIECE as usize + 4096;

/// A request on the wire, as its channel knows it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Piece {
    pub(super) job: usize,
    pub(super) order: Order,
}

/// How a piece ended. `None` means that the connection was lost first.
pub(super) type Outcome = Option<Result<(), IoError>>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Owner {
    Channel(usize),
    /// Its channel was dropped. Nothing more is sent until it ends, or it could land later.
    Orphan,
    /// The flush that makes room among the unflushed.
    Link,
}

struct Sent {
    owner: Owner,
    piece: Piece,
    /// Its number among the unflushed, or among the flushes.
    number: Option<u64>,
}

pub(super) struct Mailbox {
    waker: Waker,
    pub(super) outcomes: VecDeque<(Piece, Outcome)>,
    /// The data of those that are successful reads, end to end.
    pub(super) data: Vec<u8>,
    /// Whether the channel has something that it could not send.
    pub(super) is_waiting: bool,
}

pub(super) struct Connection {
    pub(super) stream: Stream,
    pub(super) terms: Terms,
    input: Buffer,
    output: Buffer,
}

/// What a mirror asks on every poll, and so must not wait for a core that has the link.
#[derive(Default)]
pub(super) struct Pulse {
    connections: AtomicU64,
    is_connected: AtomicBool,
}

impl Pulse {
    #[inline]
    pub(super) fn connections(&self) -> u64 {
        self.connections.load(SeqCst)
    }

    #[inline]
    pub(super) fn is_connected(&self) -> bool {
        self.is_connected.load(SeqCst)
    }
}

pub(super) struct Link {
    pub(super) connection: Option<Connection>,
    pub(super) pulse: Arc<Pulse>,
    /// While there is no connection, why, and since when the server has not served.
    pub(super) trouble: Option<(Error, Instant)>,
    pub(super) last_reply: Instant,
    pub(super) unflushed: Unflushed,
    pub(super) mailboxes: Slab<Mailbox>,
    /// By cookie.
    sent: Slab<Sent>,
    orphans: usize,
    /// Whether a flush is on the wire. A host tells of lost pages only once, so of two flushes one
    /// could succeed without them.
    pub(super) is_flushing: bool,
    /// Calls the keeper.
    bell: Arc<OwnedFd>,
}

impl Link {
    pub(super) fn new(unflushed: Unflushed, bell: Arc<OwnedFd>) -> Self {
        Self {
            connection: None,
            pulse: Arc::default(),
            trouble: None,
            last_reply: Instant::now(),
            unflushed,
            mailboxes: Slab::new(),
            sent: Slab::new(),
            orphans: 0,
            is_flushing: false,
            bell,
        }
    }

    pub(super) fn connect(&mut self, stream: Stream, terms: Terms) {
        let (input, output) = (Buffer::new(BUFFER), Buffer::new(BUFFER));
        self.connection = Some(Connection { stream, terms, input, output });
        self.trouble = None;
        // In this order, so that no one takes the new connection for the old.
        self.pulse.connections.fetch_add(1, SeqCst);
        self.pulse.is_connected.store(true, SeqCst);
        self.wake(|mailbox| mailbox.is_waiting);
    }

    /// Gives up the connection, which has been of no use `since`.
    pub(super) fn disconnect(&mut self, why: Error, since: Instant) {
        let Some(connection) = self.connection.take() else { return };
        // The keeper has the socket too, and watches for the server to finish and close it.
        let _ = shutdown(&connection.stream, Shutdown::Write);
        self.trouble = Some((why, since));
        self.pulse.is_connected.store(false, SeqCst);
        let mut all = std::mem::take(&mut self.sent);
        all.drain().for_each(|sent| self.finish(&sent, None, &[]));
        self.wake(|_| true);
        let _ = rustix::io::write(&*self.bell, &1_u64.to_ne_bytes());
    }

    /// Takes leave of the server, if that needs no waiting.
    pub(super) fn close(&mut self) {
        if let Some(Connection { stream, output, .. }) = &mut self.connection {
            if output.room() >= size_of::<Header>() {
                output.push(&Order { command: command::DISCONNECT, ..Order::default() }.header(0));
            }
            let _ = output.drain(stream);
        }
        self.disconnect(Error::new("the device is closed", "open it again"), Instant::now());
    }

    pub(super) fn attach(&mut self, waker: &Waker) -> usize {
        let (waker, outcomes, data) = (waker.clone(), VecDeque::new(), Vec::new());
        self.mailboxes.insert(Mailbox { waker, outcomes, data, is_waiting: false })
    }

    pub(super) fn detach(&mut self, channel: usize) {
        self.mailboxes.remove(channel);
        for (_, sent) in self.sent.iter_mut().filter(|it| it.1.owner == Owner::Channel(channel)) {
            sent.owner = Owner::Orphan;
            self.orphans += 1;
        }
        // It may have been the one that was to go on with the socket.
        self.wake(|mailbox| mailbox.is_waiting);
    }

    pub(super) fn wake(&self, is_due: impl Fn(&Mailbox) -> bool) {
        self.mailboxes.iter().filter(|it| is_due(it.1)).for_each(|it| it.1.waker.wake_by_ref());
    }

    /// Queues a request, whose payload `fill` gives, unless it must wait.
    #[inline]
    pub(super) fn send(
        &mut self,
        owner: Owner,
        piece: Piece,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let (Some(Connection { output, terms, .. }), order) = (&mut self.connection, piece.order)
        else {
            return false;
        };
        let is_kept =
            !matches!(order.command, command::READ | command::FLUSH) && terms.has(can::FLUSH);
        if self.orphans > 0
            || self.is_flushing && order.command == command::FLUSH
            || output.room() < size_of::<Header>() + order.payload()
            || is_kept && !self.unflushed.has_room(order)
        {
            return false;
        }
        output.push(&order.header(self.sent.vacant_key() as u64));
        let payload = output.extend(order.payload());
        fill(payload);
        let number = match order.command {
            command::FLUSH => Some(self.unflushed.begin_flush()),
            _ => is_kept.then(|| self.unflushed.push(order, payload)),
        };
        self.is_flushing |= order.command == command::FLUSH;
        self.sent.insert(Sent { owner, piece, number });
        true
    }

    /// Writes what is queued. Returns whether the socket was too full for it.
    #[inline]
    pub(super) fn transmit(&mut self, now: Instant) -> bool {
        if !self.is_flushing && self.unflushed.is_flush_due() {
            self.send(Owner::Link, Piece { job: 0, order: Order::FLUSH }, |_| ());
        }
        let Some(Connection { stream, output, .. }) = &mut self.connection else { return false };
        let had_any = output.room() < BUFFER;
        match output.drain(stream) {
            Ok(true) if had_any => self.wake(|mailbox| mailbox.is_waiting),
            Ok(is_drained) => return !is_drained,
            Err(error) => self.disconnect(Error::of_link(error), now),
        }
        false
    }

    /// Reads once. Replies for `channel` go to `deliver`, with their data, and the rest are posted.
    #[inline]
    pub(super) fn receive(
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
                errno::SHUTDOWN => {
                    return Err(Error::new("the server is ending", "start it again"));
                }
                errno::NOSPC => Err(IoError::NoSpace),
                errno::PERM if order.command != command::READ => Err(IoError::ReadOnly),
                _ => Err(IoError::Os(Errno::IO.raw_os_error())),
            };
            let end = size_of::<SimpleReply>() + result.map_or(0, |()| order.yields());
            let Some(data) = input.bytes().get(size_of::<SimpleReply>()..end) else { break };
            let sent = self.sent.remove(cookie);
            if sent.owner == Owner::Channel(channel) {
                self.account(&sent, Some(result));
                deliver(sent.piece, Some(result), data);
            } else {
                self.finish(&sent, Some(result), data);
            }
            input.consume(end);
            // Its host may have dropped the pages, so that the next flush would succeed without
            // them. A new connection begins by writing them again. Many servers do FUA by a flush.
            let is_forced = order.flags & flag::FUA != 0 && !self.unflushed.is_empty();
            if result.is_err() && (order.command == command::FLUSH || is_forced) {
                return Err(Error::new("the server failed a flush", "check its storage"));
            }
        }
        Ok(())
    }

    #[inline]
    fn account(&mut self, sent: &Sent, outcome: Outcome) {
        let has_succeeded = outcome == Some(Ok(()));
        self.is_flushing &= sent.piece.order.command != command::FLUSH;
        match (sent.number, sent.piece.order.command) {
            (Some(number), command::FLUSH) if has_succeeded => self.unflushed.end_flush(number),
            (None, _) | (_, command::FLUSH) => {}
            (Some(number), _) => self.unflushed.settle(number, has_succeeded),
        }
    }

    fn finish(&mut self, sent: &Sent, outcome: Outcome, data: &[u8]) {
        self.account(sent, outcome);
        match sent.owner {
            Owner::Channel(channel) => {
                let mailbox = &mut self.mailboxes[channel];
                mailbox.outcomes.push_back((sent.piece, outcome));
                mailbox.data.extend_from_slice(data);
                mailbox.waker.wake_by_ref();
            }
            Owner::Orphan => self.orphans -= 1,
            Owner::Link => {}
        }
    }
}
