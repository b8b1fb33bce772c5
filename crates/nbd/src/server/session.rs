//! "Transmission": one connection's requests.
//!
//! The bdev works only on the connection's own memory, and its channel is polled whatever the
//! socket does. So a client that stops reading or writing holds nothing that another user needs.

use std::io::{self, ErrorKind};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bdev::{Channel, Op, Opening, Request, Retry};
use executor::{Alarm, Local};

use super::door::Seat;
use super::haggle::Deal;
use super::replies::Replies;
use super::slots::Slots;
use super::{Shared, WriteCount, broken};
use crate::buffer::Buffer;
use crate::stream::Stream;
use crate::wire::{Header, MAX_PAYLOAD, Order, command, errno, flag, magic};

const BUFFER: usize = 256 << 10;

/// What a request counts as at least, against a limit on bandwidth; and how often that is retried.
const LEAST_COST: u64 = 4096;
const RETRY: Duration = Duration::from_millis(5);

pub(super) struct Session<'a> {
    /// Declared first: the socket must not close until the host's I/O has landed.
    channel: Retry,
    stream: Stream,
    shared: &'a Shared,
    deal: Deal,
    input: Buffer,
    output: Buffer,
    slots: Slots,
    /// A write, and how much of its data has come.
    arriving: Option<(Request, usize)>,
    /// The requests that the channel has.
    in_flight: usize,
    done: Vec<Request>,
    replies: Replies,
    is_leaving: bool,
    /// Whether the client has left or said that it will, so that no request is held for it.
    is_hurried: bool,
    /// Its place among the leavers.
    leaver: Option<Seat<'a>>,
    /// Why the socket is of no more use.
    failure: Option<io::Error>,
    local: Local,
    alarm: Alarm,
}

/// The operation, or why there is none. A block status needs none either.
fn decode(order: Order, deal: &Deal) -> Result<Option<Op>, u32> {
    let (len, unmap) = (u64::from(order.len), order.flags & flag::NO_HOLE == 0);
    let (op, flags) = match order.command {
        command::READ if order.len <= MAX_PAYLOAD => (Some(Op::Read), flag::DF),
        command::WRITE => (Some(Op::Write), 0),
        command::FLUSH => (Some(Op::Flush), 0),
        command::TRIM => (Some(Op::Discard { len }), 0),
        command::WRITE_ZEROES => (Some(Op::WriteZeroes { len, unmap }), flag::NO_HOLE),
        command::BLOCK_STATUS if len > 0 && !deal.contexts.is_empty() => (None, flag::REQ_ONE),
        _ => return Err(errno::INVAL),
    };
    let size = deal.disk.export.bdev.info().size();
    let is_within = order.offset.checked_add(len).is_some_and(|end| end <= size);
    match op {
        _ if order.flags & !(flags | flag::FUA) != 0 => Err(errno::INVAL),
        Some(Op::Flush) => Ok(op),
        Some(op) if op != Op::Read && deal.disk.is_read_only() => Err(errno::PERM),
        _ if is_within => Ok(op),
        Some(Op::Write | Op::WriteZeroes { .. }) => Err(errno::NOSPC),
        _ => Err(errno::INVAL),
    }
}

impl<'a> Session<'a> {
    /// `answers` are the last of the haggling.
    pub(super) fn open(
        shared: &'a Shared,
        stream: Stream,
        (deal, answers): (Deal, Vec<u8>),
        opening: &Opening<'_>,
    ) -> io::Result<Self> {
        let mut output = Buffer::new(BUFFER);
        output.push(&answers[..]);
        Ok(Self {
            channel: Retry::new(
                deal.disk.export.bdev.open(opening)?,
                shared.policy.clone(),
                opening,
            ),
            stream,
            shared,
            deal,
            input: Buffer::new(BUFFER),
            output,
            slots: Slots::new()?,
            arriving: None,
            in_flight: 0,
            done: Vec::new(),
            replies: Replies::default(),
            is_leaving: false,
            is_hurried: false,
            leaver: None,
            failure: None,
            local: opening.local().clone(),
            alarm: Alarm::new(opening.local(), opening.waker()),
        })
    }

    /// A bounded amount of work, in the terms of [`executor::Watch::retry`]: it would block, or it
    /// is interrupted so that others have a turn, or the session has ended.
    pub(super) fn turn(&mut self) -> io::Result<()> {
        let mut moved = false;
        if self.failure.is_none() {
            match self.exchange() {
                Ok(any) => moved = any,
                Err(error) => self.failure = Some(error),
            }
        }
        // While there is no room for its next request, reading would not reach the socket's end.
        let is_stalled = !moved && self.input.bytes().len() >= size_of::<Header>();
        let has_left = || is_stalled && self.in_flight > 0 && self.stream.has_hung_up();
        if !self.is_hurried && (self.failure.is_some() || self.is_leaving || has_left()) {
            (self.is_hurried, moved) = (true, true);
            self.channel.hurry();
            let may_write = !self.deal.disk.is_read_only();
            self.leaver = may_write.then(|| Seat::take(&self.shared.leavers));
        }
        // One that only waits for its replies to be read keeps no other waiting.
        self.leaver.take_if(|_| self.in_flight == 0 && !moved);
        if self.failure.is_some() {
            self.reap();
            if let Some(error) = self.failure.take_if(|_| self.in_flight == 0) {
                return Err(error);
            }
        } else if self.is_leaving && self.slots.is_idle() && self.output.drain(&mut self.stream)? {
            return Ok(());
        }
        Err(if moved { ErrorKind::Interrupted } else { ErrorKind::WouldBlock }.into())
    }

    /// Returns whether anything moved.
    fn exchange(&mut self) -> io::Result<bool> {
        let state = |it: &Self| (it.input.bytes().len(), it.output.room(), it.replies.queue.len());
        let mut moved = false;
        for step in [Self::receive, Self::accept, Self::respond, Self::transmit] {
            let before = state(self);
            step(self)?;
            moved |= state(self) != before;
        }
        Ok(moved)
    }

    /// A client may close the socket right after it has said that it leaves, so what has come is
    /// dealt with before the end is looked for.
    fn receive(&mut self) -> io::Result<()> {
        if self.is_leaving || self.input.bytes().len() >= size_of::<Header>() {
            return Ok(());
        }
        self.input.fill(&mut self.stream).map(drop)
    }

    fn accept(&mut self) -> io::Result<()> {
        while !self.is_leaving {
            if self.arriving.is_none() && !self.admit()? {
                break;
            }
            let Some((request, had)) = self.arriving.take() else { break };
            let slot = self.slots.of(&request);
            let count = self.input.bytes().len().min(slot.order.payload() - had);
            if slot.refusal.is_none() {
                request
                    .data()
                    .write(had, &self.input.bytes()[..count])
                    .map_err(io::Error::other)?;
            }
            self.input.consume(count);
            if had + count < slot.order.payload() {
                self.arriving = Some((request, had + count));
                break;
            } else if slot.refusal.is_some() || slot.order.command == command::BLOCK_STATUS {
                self.replies.queue.push_back(request);
            } else {
                let count = self.deal.disk.export.write_count.as_ref();
                slot.written = count.map_or(0, WriteCount::written);
                self.in_flight += 1;
                self.channel.submit(request);
            }
        }
        Ok(())
    }

    /// Takes the next header, if it has come and there is room for its request.
    fn admit(&mut self) -> io::Result<bool> {
        let Some(header) = self.input.peek::<Header>() else { return Ok(false) };
        let order = Order::from(header);
        if header.magic != magic::REQUEST || order.payload() > MAX_PAYLOAD as usize {
            return Err(broken("it sent what is no request, or a write of over 32 MiB"));
        } else if order.command == command::DISCONNECT {
            self.is_leaving = true;
            return Ok(false);
        }
        let op = decode(order, &self.deal);
        let len = op.map_or(0, |_| order.payload() + order.yields());
        if !self.slots.has_room(len) {
            return Ok(false);
        }
        let bytes = match op {
            Ok(Some(Op::WriteZeroes { len, unmap: false })) => len,
            _ => len as u64,
        };
        let (cost, now) = (LEAST_COST.max(bytes), self.local.now());
        let must_follow = !self.is_hurried && self.shared.leavers.load(Relaxed) > 0;
        if must_follow
            || self.shared.bandwidth.as_ref().is_some_and(|bucket| !bucket.try_take(cost, now))
        {
            self.alarm.set(now + RETRY);
            return Ok(false);
        }
        self.input.consume(size_of::<Header>());
        let mut request = self.slots.take(len)?;
        request.prepare(op.ok().flatten().unwrap_or(Op::Flush), order.offset);
        request.set_fua(order.flags & flag::FUA != 0 && order.command != command::READ);
        let slot = self.slots.of(&request);
        (slot.cookie, slot.order, slot.refusal) = (header.cookie.get(), order, op.err());
        self.arriving = Some((request, 0));
        Ok(true)
    }

    fn reap(&mut self) {
        self.channel.poll(&mut self.done);
        self.in_flight -= self.done.len();
        // A client that has gone cannot be told of a loss, which is left for the next.
        if let Some(count) =
            self.deal.disk.export.write_count.as_ref().filter(|_| self.failure.is_none())
        {
            for request in &mut self.done {
                count.settle(request, self.slots.of(request).written);
            }
        }
        self.replies.queue.extend(self.done.drain(..));
    }

    fn respond(&mut self) -> io::Result<()> {
        self.reap();
        // A client that is leaving is told nothing of a request that would have been held.
        let is_held = |it: &Request| it.result().is_err_and(|e| self.shared.policy.waits_out(e));
        if self.is_hurried && self.replies.queue.iter().any(is_held) {
            return Err(ErrorKind::ConnectionReset.into());
        }
        self.replies.write(&mut self.output, &mut self.slots, &self.deal, &self.shared.counters);
        Ok(())
    }

    fn transmit(&mut self) -> io::Result<()> {
        self.output.drain(&mut self.stream).map(drop)
    }
}

/// Dropping a channel waits for its requests, which must not wait for space or for a server.
impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.channel.hurry();
    }
}
