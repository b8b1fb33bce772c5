//! "Transmission": one connection's requests, a bounded amount in each turn.
//!
//! The bdev works only on the connection's own memory, and its channel is polled whatever the
//! socket does. So a client that stops reading or writing holds nothing that another user needs.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use bdev::{Channel, Opening, Request};
use executor::{Activity, Alarm, Local};
use queue_runtime::{Metered, can_repeat};

use super::block_status::BlockStatus;
use super::connection::{Connection, Phase, Stage, Transmission};
use super::decode::{decode, prepare};
use super::pacing::Pacing;
use super::replies::{Replies, error_code};
use super::slots::{DEPTH, Slots};
use super::socket::{Client, Readiness};
use super::{Shared, WriteCount, protocol_error};
use crate::wire::{Header, MAX_PAYLOAD, Order, command, magic};

/// How often a connection looks whether the clients that have left are done.
const DEPARTURE_RETRY: Duration = Duration::from_millis(5);

pub(super) struct Transmitter {
    /// Declared first: the socket must not close until the host's I/O has landed.
    channel: Metered,
    readiness: Readiness,
    /// Whether a read or a write of the socket may get anywhere without a new event.
    can_read: bool,
    can_write: bool,
    /// Whether the socket has had an event since it was last asked if its client has hung up.
    may_have_hung_up: bool,
    client: Client,
    shared: Arc<Shared>,
    slots: Slots,
    /// A write, and how much of its data has come.
    arriving: Option<(Request, usize)>,
    /// Whole requests that a drain has put back.
    unstarted: Vec<Request>,
    /// The requests that the channel has.
    in_flight: usize,
    done: Vec<Request>,
    status: BlockStatus,
    replies: Replies,
    pacing: Pacing,
    state: Box<Transmission>,
    /// Whether the client has left or said that it will, so that no request is held for it.
    has_left: bool,
    /// Whether the socket is left alone, until the channel is empty and the poller finishes.
    is_draining: bool,
    /// How the connection ends, once it does.
    outcome: Option<io::Result<()>>,
    local: Local,
    alarm: Alarm,
}

impl Transmitter {
    pub(super) fn resume(
        shared: Arc<Shared>,
        client: Client,
        mut state: Box<Transmission>,
        local: &Local,
        waker: &Waker,
    ) -> io::Result<Self> {
        state.memory.begin_generation()?;
        state.departure.set_poller(Some(waker.clone()));
        let (pending, opening) =
            (std::mem::take(&mut state.pending), Opening::new(local, waker, DEPTH));
        let mut this = Self {
            channel: shared.meter.open(&*state.negotiated.disk.export.bdev, &opening)?,
            readiness: Readiness::watch(local, &client, waker)?,
            can_read: true,
            can_write: true,
            may_have_hung_up: true,
            replies: Replies::new(&client.stream),
            pacing: Pacing::default(),
            client,
            shared,
            slots: Slots::new(&state.memory),
            arriving: None,
            unstarted: Vec::new(),
            in_flight: 0,
            done: Vec::new(),
            status: BlockStatus::new(state.negotiated.clone(), waker.clone()),
            state,
            has_left: false,
            is_draining: false,
            outcome: None,
            local: local.clone(),
            alarm: Alarm::new(local, waker),
        };
        for (mut slot, stage) in pending {
            let (order, op) = (slot.order, decode(slot.order, &this.state.negotiated));
            if matches!(stage, Stage::Arriving(_) | Stage::Unstarted) {
                slot.error = slot.error.or(op.err());
            }
            let mut request = this.slots.resume(slot)?;
            prepare(&mut request, order, op);
            match stage {
                Stage::Arriving(had) => this.arriving = Some((request, had)),
                Stage::Unstarted => this.unstarted.push(request),
                Stage::Done => this.replies.queue.push_back(request),
                Stage::Replying(sent) => {
                    this.replies.sent = Some(sent);
                    this.replies.queue.push_back(request);
                }
            }
        }
        Ok(this)
    }

    /// The connection at rest, once [`turn`](Self::turn) has finished.
    pub(super) fn suspend(self) -> Connection {
        let Self { shared, client, mut state, mut slots, mut replies, outcome, .. } = self;
        drop(self.channel);
        state.departure.set_poller(None);
        if let Some(outcome) = outcome {
            state.departure.release();
            return Connection { shared, phase: Phase::Ended(outcome, Some(state.memory)), client };
        }
        for request in &replies.queue {
            let slot = slots.suspend(request);
            // The next poller makes a block status again.
            let is_status = slot.error.is_none() && slot.order.command == command::BLOCK_STATUS;
            let unsent = if is_status { Stage::Unstarted } else { Stage::Done };
            state.pending.push((slot, replies.sent.take().map_or(unsent, Stage::Replying)));
        }
        let unstarted = self.unstarted.iter().chain(&self.status.waiting);
        state.pending.extend(unstarted.map(|it| (slots.suspend(it), Stage::Unstarted)));
        let arriving = self.arriving.map(|(it, had)| (slots.suspend(&it), Stage::Arriving(had)));
        state.pending.extend(arriving);
        Connection { shared, phase: Phase::Transmission(state), client }
    }

    pub(super) fn turn(&mut self, is_to_stop: bool) -> Activity {
        let mut moved = false;
        if !self.is_draining && !is_to_stop {
            match self.exchange() {
                Ok(any) => moved = any,
                Err(error) => self.outcome = Some(Err(error)),
            }
        }
        if !self.is_draining && (is_to_stop || self.outcome.is_some()) {
            self.begin_drain();
        }
        if self.is_draining {
            self.reap();
            if self.in_flight == 0 {
                return Activity::Finished;
            }
        }
        if !moved && !self.can_write {
            // The client has a full socket to read, for which it may need this CPU.
            self.local.give_way();
        }
        if moved { Activity::Worked } else { Activity::Idle }
    }

    #[cold]
    fn begin_drain(&mut self) {
        self.is_draining = true;
        if self.outcome.is_some() {
            self.state.departure.begin(&self.shared.writers);
        }
        let before = self.unstarted.len();
        self.channel.recall_throttled(&mut self.unstarted);
        self.in_flight -= self.unstarted.len() - before;
        self.channel.hurry();
    }

    /// Returns whether anything moved.
    fn exchange(&mut self) -> io::Result<bool> {
        let has_event = self.readiness.take();
        (self.can_read, self.can_write) = (self.can_read || has_event, self.can_write || has_event);
        let moved = self.receive()? | self.accept()? | self.respond()? | self.transmit()?;
        self.may_have_hung_up |= has_event;
        if !self.has_left && self.is_client_gone(moved) {
            self.has_left = true;
            self.state.departure.begin(&self.shared.writers);
            self.channel.stop_holding();
            return Ok(true);
        }
        // A client that only waits for its replies to be read keeps no other waiting.
        if self.has_left && !moved && self.in_flight == 0 && self.channel.is_open() {
            self.state.departure.release();
        }
        let is_all_sent = !moved && self.can_write && self.state.output.bytes().is_empty();
        if self.state.is_disconnecting && self.slots.is_idle() && is_all_sent {
            self.outcome = Some(Ok(()));
        }
        Ok(moved)
    }

    /// While there is no room for the next request, reading would not reach the socket's end. The
    /// socket is then asked, in a turn in which nothing else has happened.
    #[inline]
    fn is_client_gone(&mut self, moved: bool) -> bool {
        let is_stalled = !moved && self.state.input.bytes().len() >= size_of::<Header>();
        self.state.is_disconnecting
            || self.state.departure.has_begun()
            || is_stalled
                && self.in_flight > 0
                && std::mem::take(&mut self.may_have_hung_up)
                && self.state.departure.has_hung_up()
    }

    /// A client may close the socket right after it has said that it leaves, so what has come is
    /// dealt with before the end is looked for.
    fn receive(&mut self) -> io::Result<bool> {
        let Transmission { input, is_disconnecting, .. } = &mut *self.state;
        let is_behind = input.bytes().len() >= size_of::<Header>() && !self.pacing.is_holding();
        if !self.can_read || *is_disconnecting || is_behind {
            return Ok(false);
        }
        input.fill_with(|space| {
            let (count, may_have_more) = self.client.read(space)?;
            self.can_read = may_have_more;
            Ok(count)
        })?;
        Ok(self.can_read)
    }

    fn accept(&mut self) -> io::Result<bool> {
        let (before, mut moved) = (self.state.input.bytes().len(), false);
        self.pacing.begin_turn();
        if !self.unstarted.is_empty() && self.may_start() {
            std::mem::take(&mut self.unstarted).into_iter().for_each(|it| self.start(it));
            moved = true;
        }
        while !self.state.is_disconnecting {
            if self.arriving.is_none() && !self.admit()? {
                break;
            }
            let Some((request, had)) = self.arriving.take() else { break };
            let (slot, input) = (self.slots.of(&request), &mut self.state.input);
            let count = input.bytes().len().min(slot.order.payload() - had);
            if slot.error.is_none() {
                request.data().write(had, &input.bytes()[..count]).map_err(io::Error::other)?;
            }
            input.consume(count);
            if had + count < slot.order.payload() {
                self.arriving = Some((request, had + count));
                break;
            }
            self.start(request);
        }
        Ok(moved || self.state.input.bytes().len() != before)
    }

    /// Whether new requests may start. If not, the poller is woken when they may.
    #[inline]
    fn may_start(&mut self) -> bool {
        if !self.has_left && self.shared.writers.is_any_leaving() {
            self.alarm.set(self.local.now() + DEPARTURE_RETRY);
            return false;
        }
        self.channel.is_open()
    }

    /// Takes the next header, if it has come and there is room for its request.
    fn admit(&mut self) -> io::Result<bool> {
        let Some(header) = self.state.input.peek::<Header>() else { return Ok(false) };
        let order = Order::from(header);
        if header.magic != magic::REQUEST || order.payload() > MAX_PAYLOAD as usize {
            return Err(protocol_error("it sent what is no request, or a write of over 32 MiB"));
        } else if order.command == command::DISCONNECT {
            self.state.is_disconnecting = true;
            return Ok(false);
        }
        let op = decode(order, &self.state.negotiated);
        let len = op.map_or(0, |_| order.payload() + order.yields());
        if !self.slots.has_room(len) || !self.may_start() {
            return Ok(false);
        }
        if !self.pacing.admits(order, self.state.input.bytes(), !self.replies.queue.is_empty()) {
            return Ok(false);
        }
        self.state.input.consume(size_of::<Header>());
        let mut request = self.slots.take(len)?;
        prepare(&mut request, order, op);
        let slot = self.slots.of(&request);
        (slot.cookie, slot.order, slot.error) = (header.cookie.get(), order, op.err());
        self.arriving = Some((request, 0));
        Ok(true)
    }

    #[inline]
    fn start(&mut self, request: Request) {
        let slot = self.slots.of(&request);
        if slot.error.is_some() {
            self.channel.count_error();
            self.replies.queue.push_back(request);
        } else if slot.order.command == command::BLOCK_STATUS {
            self.status.waiting.push_back(request);
        } else {
            let count = self.state.negotiated.disk.export.write_count.as_ref();
            slot.written = count.map_or(0, WriteCount::written);
            self.in_flight += 1;
            self.channel.submit(request);
        }
    }

    /// Takes the channel's finished requests, and returns whether there were any.
    fn reap(&mut self) -> bool {
        self.channel.poll(&mut self.done);
        let (count, write_count) =
            (self.done.len(), &self.state.negotiated.disk.export.write_count);
        self.in_flight -= count;
        // A client that has gone cannot be told of a loss, which is left for the next.
        if self.outcome.is_some() {
            self.done.clear();
        }
        for mut request in self.done.drain(..) {
            let waits_out = |error| self.shared.meter.policy().waits_out(error);
            if self.is_draining && request.result().is_err() && can_repeat(&request) {
                self.unstarted.push(request);
                continue;
            } else if self.has_left && request.result().is_err_and(waits_out) {
                // A client that is leaving is told nothing of a request that would have been held.
                self.outcome = Some(Err(ErrorKind::ConnectionReset.into()));
                continue;
            }
            let slot = self.slots.of(&request);
            write_count.iter().for_each(|count| count.complete(&mut request, slot.written));
            slot.error = request.result().err().map(error_code);
            slot.error.inspect(|_| self.channel.count_error());
            self.replies.queue.push_back(request);
        }
        count > 0
    }

    fn respond(&mut self) -> io::Result<bool> {
        let mut moved = self.reap();
        if let Some(Err(error)) = self.outcome.take() {
            return Err(error);
        }
        if let Some(request) = self.status.poll(&self.shared.status_thread, &mut self.slots) {
            self.slots.of(&request).error.inspect(|_| self.channel.count_error());
            self.replies.queue.push_back(request);
            moved = true;
        }
        let Transmission { output, negotiated, .. } = &mut *self.state;
        let room = output.room();
        let begun =
            self.replies.write(output, &mut self.slots, &mut self.status, negotiated.is_structured);
        if begun > 0 {
            self.shared.replies.fetch_add(begun, Relaxed);
        }
        Ok(moved || output.room() != room)
    }

    fn transmit(&mut self) -> io::Result<bool> {
        if !self.can_write {
            return Ok(false);
        }
        let (output, stream) = (&mut self.state.output, &mut self.client.stream);
        let (moved, is_all_sent) = self.replies.send(output, &mut self.slots, stream)?;
        // After a short write the socket is tried once more, so that it is sure to report new room.
        self.can_write = is_all_sent || moved;
        Ok(moved)
    }
}
