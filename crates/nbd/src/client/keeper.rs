//! The thread that notices a lost connection and makes the next one.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{io, mem};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, recv, sockopt};
use zerocopy::IntoBytes;

use super::dial::{Call, Terms, dial, not_nbd};
use super::link::PIECE;
use super::unflushed::Unflushed;
use super::{Shared, fit};
use crate::Error;
use crate::wire::{Order, SimpleReply, can, command, flag, magic};

/// The pauses between attempts.
const SHORTEST: Duration = Duration::from_millis(10);
const LONGEST: Duration = Duration::from_millis(500);

/// How long one attempt takes at most, so that a network which has healed is soon tried.
const ATTEMPT: Duration = Duration::from_secs(5);

/// How long a server that answers again is given to finish what the last connection had sent.
const STRAGGLERS: Duration = Duration::from_secs(2);

/// The replayed requests in flight. Their replies fit in any socket's buffer.
const REPLAY_DEPTH: u64 = 32;

pub(super) struct Keeper {
    pub(super) shared: Arc<Shared>,
    /// The connection in use, or the last one until the server has closed it.
    pub(super) socket: Option<OwnedFd>,
}

impl Keeper {
    pub(super) fn run(mut self) {
        let (shared, mut pause) = (self.shared.clone(), SHORTEST);
        loop {
            let started = Instant::now();
            self.await_loss();
            let Some((why, _)) = shared.link().trouble.clone().filter(|_| !self.is_closed()) else {
                return;
            };
            // A server that drops every connection at once must not fill the log.
            let is_news = started.elapsed() > 2 * LONGEST || pause < LONGEST;
            if is_news {
                tracing::warn!("{}: out of touch with its server: {why}", shared.label);
            }
            if started.elapsed() > 2 * LONGEST {
                pause = SHORTEST;
            }
            loop {
                self.wait(None, Some(pause));
                pause = LONGEST.min(2 * pause);
                match self.reconnect() {
                    _ if self.is_closed() => return shared.link().close(),
                    Ok(()) => break,
                    Err(why) => shared.link().trouble.iter_mut().for_each(|it| it.0 = why.clone()),
                }
            }
            if is_news {
                tracing::info!("{}: connected to its server", shared.label);
            }
        }
    }

    fn is_closed(&self) -> bool {
        self.shared.is_closed.load(Relaxed)
    }

    /// Waits for the bell, or for `events` on the socket, which it returns true for.
    fn wait(&self, events: Option<PollFlags>, limit: Option<Duration>) -> bool {
        let bell = &*self.shared.bell;
        let mut all = vec![PollFd::new(bell, PollFlags::IN)];
        all.extend(self.socket.as_ref().zip(events).map(|(fd, events)| PollFd::new(fd, events)));
        // A signal only ends the wait early.
        let _ = poll(&mut all, limit.and_then(|limit| Timespec::try_from(limit).ok()).as_ref());
        let _ = rustix::io::read(bell, &mut [0; size_of::<u64>()]);
        all.get(1).is_some_and(|socket| !socket.revents().is_empty())
    }

    fn await_loss(&self) {
        while self.shared.link().connection.is_some() {
            if self.wait(Some(PollFlags::RDHUP), None) {
                let why = Error::of_link(io::ErrorKind::UnexpectedEof.into());
                self.shared.link().disconnect(why, Instant::now());
            }
        }
    }

    /// Throws away the last connection's replies until the server closes it, or for `patience`.
    fn drain_last(&mut self, patience: Duration) {
        let (deadline, mut sink) = (Instant::now() + patience, vec![0; PIECE as usize]);
        while let Some(socket) = &self.socket {
            let left = deadline.saturating_duration_since(Instant::now());
            match recv(socket, &mut sink[..], RecvFlags::DONTWAIT) {
                Ok((1.., _)) | Err(rustix::io::Errno::AGAIN) if left.is_zero() => return,
                Ok((1.., _)) | Err(rustix::io::Errno::AGAIN) => {
                    self.wait(Some(PollFlags::IN), Some(left));
                }
                _ => self.socket = None,
            }
        }
    }

    fn reconnect(&mut self) -> Result<(), Error> {
        let shared = self.shared.clone();
        // A server that takes one client is not free until it has got rid of its replies.
        self.drain_last(SHORTEST);
        if self.is_closed() {
            return Ok(());
        }
        let (mut call, terms) = dial(&shared.uri, shared.tls.as_ref(), ATTEMPT)?;
        let size = fit(terms, shared.shape.info())?;
        self.drain_last(STRAGGLERS);
        if let Some(last) = self.socket.take() {
            // What the network still has not delivered must now never be.
            let _ = sockopt::set_socket_linger(last, Some(Duration::ZERO));
        }
        let socket = call.stream.as_fd().try_clone_to_owned().map_err(Error::of_link)?;

        // Out of the link, so that no core waits while it is sorted.
        let mut unflushed = mem::take(&mut shared.link().unflushed);
        let replayed = self.replay(&mut call, terms, &mut unflushed);
        let mut link = shared.link();
        shared.forgotten().drain(..).for_each(|range| unflushed.forget(&range));
        link.unflushed = unflushed;
        self.socket = Some(socket);
        if let Err(why) = replayed {
            let _ = rustix::net::shutdown(&call.stream, rustix::net::Shutdown::Write);
            return Err(why);
        }
        // `fit` gave whole blocks.
        let _ = shared.shape.grow(size);
        link.connect(call.stream, terms);
        Ok(())
    }

    /// Makes again, and durably, every change that was acknowledged and not flushed.
    fn replay(&self, call: &mut Call, terms: Terms, log: &mut Unflushed) -> Result<(), Error> {
        self.shared.forgotten().drain(..).for_each(|range| log.forget(&range));
        let [writes, discards] = log.to_replay();
        self.repeat(call, terms, log, &writes)?;
        if terms.has(can::TRIM) {
            self.repeat(call, terms, log, &discards)?;
        }
        if terms.has(can::FLUSH) {
            if writes.is_empty() && discards.is_empty() {
                // No flush is counted, or it would stand for those that are waiting.
                return Ok(());
            }
            self.send(call, Order::FLUSH, &[], 0)?;
            collect(call, 1)?;
        }
        let flush = log.begin_flush();
        log.end_flush(flush);
        Ok(())
    }

    /// The server may now take less at a time than it did, or no zeroing.
    fn repeat(
        &self,
        call: &mut Call,
        terms: Terms,
        log: &mut Unflushed,
        orders: &[(Order, usize)],
    ) -> Result<(), Error> {
        let block = self.shared.shape.info().block_size().bytes();
        let (mut payload, mut in_flight) = (Vec::new(), 0);
        for &(whole, at) in orders {
            let (command, flags) = match whole.command {
                command::WRITE_ZEROES if !terms.has(can::WRITE_ZEROES) => (command::WRITE, 0),
                command => (command, whole.flags & !flag::FUA),
            };
            let most = terms.most.min(if command == command::WRITE { PIECE } else { whole.len });
            let most = most & !(block - 1);
            for skip in (0..whole.len).step_by(most as usize) {
                let (offset, len) = (whole.offset + u64::from(skip), most.min(whole.len - skip));
                let order = Order { command, flags, offset, len };
                payload.clear();
                payload.resize(order.payload(), 0);
                if whole.command == command::WRITE {
                    log.copy(at + skip as usize, &mut payload);
                }
                self.send(call, order, &payload, in_flight)?;
                in_flight += 1;
                if in_flight == REPLAY_DEPTH {
                    collect(call, mem::take(&mut in_flight))?;
                }
            }
        }
        collect(call, in_flight)
    }

    fn send(&self, call: &mut Call, order: Order, data: &[u8], cookie: u64) -> Result<(), Error> {
        if self.is_closed() {
            return Err(Error::new("the device is closed", "open it again"));
        }
        call.deadline = Instant::now() + self.shared.timeout().max(ATTEMPT);
        call.send(order.header(cookie).as_bytes()).and_then(|()| call.send(data))
    }
}

fn collect(call: &mut Call, in_flight: u64) -> Result<(), Error> {
    for _ in 0..in_flight {
        let reply: SimpleReply = call.receive()?;
        if reply.magic != magic::SIMPLE_REPLY {
            return Err(not_nbd());
        } else if reply.error != 0 {
            let error = io::Error::from_raw_os_error(reply.error.get().cast_signed());
            let cause =
                format!("the server cannot store the writes that were not flushed: {error}");
            return Err(Error::new(cause, "check its storage"));
        }
    }
    Ok(())
}
