//! The one connection that all of a device's channels share.
//!
//! Many servers take a single client, and only some let a flush cover other connections' writes.
//! So each channel does the socket's work when it is polled, and posts the replies that are not
//! its own.

mod replies;

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Instant;

use bdev::IoError;
use rustix::net::{Shutdown, shutdown};
use slab::Slab;

use super::handover::{Unanswered, UsageMark};
use super::handshake::ExportParams;
use super::history::{History, PendingChange};
use super::repair::Repair;
use crate::Error;
use crate::buffer::Buffer;
use crate::stream::Stream;
use crate::wire::{Header, Order, can, command};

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
    /// A piece that its channel has given up. Nothing is sent until it ends, since it could overtake.
    Abandoned,
    /// The flush that makes room among the unflushed changes.
    Link,
    /// An unflushed change that is sent again.
    Repair,
}

struct Sent {
    owner: Owner,
    piece: Piece,
    pending: PendingChange,
}

pub(super) struct Mailbox {
    waker: Waker,
    pub(super) outcomes: VecDeque<(Piece, Outcome)>,
    /// The data of the successful reads among the outcomes, end to end.
    pub(super) data: Vec<u8>,
    /// Whether the channel has something that it could not send.
    pub(super) is_waiting: bool,
}

pub(super) struct Connection {
    pub(super) stream: Stream,
    pub(super) params: ExportParams,
    input: Buffer,
    output: Buffer,
    /// A connection has a mark if it came from another process.
    mark: Option<UsageMark>,
}

/// The state that a mirror reads on every poll, and so without the link's lock.
#[derive(Default)]
pub(super) struct LinkStatus {
    connections: AtomicU64,
    is_connected: AtomicBool,
    epoch: AtomicU64,
}

impl LinkStatus {
    pub(super) fn epoch(&self) -> u64 {
        self.epoch.load(SeqCst)
    }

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
    pub(super) status: Arc<LinkStatus>,
    /// While there is no connection, why, and since when the server has not served.
    pub(super) trouble: Option<(Error, Instant)>,
    pub(super) last_reply: Instant,
    /// Why every request fails, while the disk is another writer's or not the right one.
    pub(super) fence: Option<Error>,
    /// Whether the export was smaller than the device when its server last answered.
    pub(super) has_shrunk: bool,
    pub(super) history: History,
    /// Ranges whose unflushed changes are to be dropped before the next replay.
    pub(super) given_up: Vec<Range<u64>>,
    /// This is set while the server may lack unflushed changes, for want of space.
    pub(super) repair: Option<Repair>,
    pub(super) block: u32,
    pub(super) mailboxes: Slab<Mailbox>,
    /// The pieces on the wire, by cookie.
    sent: Slab<Sent>,
    abandoned: usize,
    /// How many changes are on the wire.
    pub(super) changes: usize,
    /// Whether a connection was given up with changes on it that may still land.
    pub(super) has_abandoned_writes: bool,
    /// The reconnector's socket. While there is no connection, those changes are on it.
    pub(super) last_socket: Weak<OwnedFd>,
    /// Whether a flush is on the wire. A host tells of lost pages only once, so of two flushes one
    /// could succeed without them.
    pub(super) is_flushing: bool,
    /// An eventfd that wakes the reconnector.
    wakeup: Arc<OwnedFd>,
}

impl Link {
    pub(super) fn new(history: History, block: u32, wakeup: Arc<OwnedFd>) -> Self {
        Self {
            connection: None,
            status: Arc::new(LinkStatus { epoch: history.epoch().into(), ..LinkStatus::default() }),
            trouble: None,
            last_reply: Instant::now(),
            fence: None,
            has_shrunk: false,
            history,
            given_up: Vec::new(),
            repair: None,
            block,
            mailboxes: Slab::new(),
            sent: Slab::new(),
            abandoned: 0,
            changes: 0,
            has_abandoned_writes: false,
            last_socket: Weak::new(),
            is_flushing: false,
            wakeup,
        }
    }

    pub(super) fn connect(
        &mut self,
        stream: Stream,
        params: ExportParams,
        mark: Option<UsageMark>,
    ) {
        mark.iter().for_each(|mark| mark.set_busy(false));
        let (input, output) = (Buffer::new(BUFFER), Buffer::new(BUFFER));
        self.connection = Some(Connection { stream, params, input, output, mark });
        self.trouble = None;
        self.status.epoch.store(self.history.epoch(), SeqCst);
        // In this order, so that no one takes the new connection for the old.
        self.status.connections.fetch_add(1, SeqCst);
        self.status.is_connected.store(true, SeqCst);
        self.wake(|mailbox| mailbox.is_waiting);
    }

    /// Gives up the connection, which has been of no use `since`.
    pub(super) fn disconnect(&mut self, why: Error, since: Instant) {
        let Some(stream) = self.take_connection(why, since) else { return };
        // The reconnector has the socket too, and watches for the server to finish and close it.
        let _ = shutdown(&stream, Shutdown::Write);
        self.wake_reconnector();
    }

    /// Stops using the connection, and leaves its socket as it is.
    pub(super) fn take_connection(&mut self, why: Error, since: Instant) -> Option<Stream> {
        let Connection { stream, mark, .. } = self.connection.take()?;
        mark.inspect(|mark| mark.set_busy(true));
        self.trouble = Some((why, since));
        self.status.is_connected.store(false, SeqCst);
        self.has_abandoned_writes |= self.changes > 0;
        let mut all = std::mem::take(&mut self.sent);
        all.drain().for_each(|sent| self.finish(&sent, None, &[]));
        self.repair = None;
        self.wake(|_| true);
        Some(stream)
    }

    pub(super) fn wake_reconnector(&self) {
        let _ = rustix::io::write(&*self.wakeup, &1_u64.to_ne_bytes());
    }

    pub(super) fn unanswered(&self) -> Unanswered {
        let Some(Connection { input, output, .. }) = &self.connection else {
            return Unanswered::default();
        };
        let replies = self.sent.iter().map(|(cookie, it)| (cookie as u64, it.piece.order.yields()));
        let (unsent, received) = (output.bytes().to_vec(), input.bytes().to_vec());
        Unanswered { replies: replies.collect(), unsent, received }
    }

    /// Takes leave of the server, if that needs no waiting.
    pub(super) fn close(&mut self) {
        if let Some(Connection { stream, output, mark, .. }) = &mut self.connection {
            mark.iter().for_each(|mark| mark.set_busy(true));
            if output.room() >= size_of::<Header>() {
                output.push(&Order { command: command::DISCONNECT, ..Order::default() }.header(0));
            }
            let _ = output.drain(stream);
        }
        self.disconnect(Error::closed(), Instant::now());
    }

    pub(super) fn attach(&mut self, waker: &Waker) -> usize {
        let (waker, outcomes, data) = (waker.clone(), VecDeque::new(), Vec::new());
        self.mailboxes.insert(Mailbox { waker, outcomes, data, is_waiting: false })
    }

    pub(super) fn detach(&mut self, channel: usize) {
        self.mailboxes.remove(channel);
        self.abandon(channel);
        if self.mailboxes.is_empty() {
            self.history.leave();
        }
    }

    /// Takes over the pieces that a channel has on the wire.
    pub(super) fn abandon(&mut self, channel: usize) {
        for (_, sent) in self.sent.iter_mut().filter(|it| it.1.owner == Owner::Channel(channel)) {
            sent.owner = Owner::Abandoned;
            self.abandoned += 1;
        }
        // The others may be relying on that channel to work the socket.
        self.wake(|mailbox| mailbox.is_waiting);
    }

    pub(super) fn forget_given_up(&mut self) {
        self.given_up.drain(..).for_each(|range| self.history.forget(&range));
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
        let (Some(Connection { output, params, mark, .. }), order) =
            (&mut self.connection, piece.order)
        else {
            return false;
        };
        let (has_cache, is_new) = (params.has(can::FLUSH), owner != Owner::Repair);
        let is_noted = order.is_change() && is_new;
        if self.abandoned > 0
            || self.is_flushing && order.command == command::FLUSH
            || output.room() < size_of::<Header>() + order.payload()
            || is_noted && has_cache && !self.history.has_room(order)
            || self.repair.is_some() && is_new && order.command != command::READ
        {
            return false;
        }
        if let Some(mark) = mark {
            mark.set_busy(true);
        }
        output.push(&order.header(self.sent.vacant_key() as u64));
        let payload = output.extend(order.payload());
        fill(payload);
        let pending = if is_noted {
            self.history.begin(order, payload, has_cache)
        } else {
            PendingChange::default()
        };
        if order.command == command::FLUSH {
            self.history.begin_flush();
            self.is_flushing = true;
        }
        self.changes += usize::from(order.is_change());
        self.sent.insert(Sent { owner, piece, pending });
        true
    }

    /// Writes the queued requests. Returns whether the socket was too full for it.
    #[inline]
    pub(super) fn transmit(&mut self, now: Instant) -> bool {
        if self.repair.is_some() {
            self.advance_repair();
        } else if !self.is_flushing && self.history.is_flush_due() {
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
}
