//! The thread that notices a lost connection and makes the next one.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, Shutdown, recv, shutdown, sockopt};

use super::Shared;
use super::channel::DEFAULT_TIMEOUT;
use super::handover::{Unanswered, UsageMark};
use super::handshake::{BlockingStream, ExportParams, connect};
use super::history::Verdict;
use super::link::PIECE;
use super::repair::Repair;
use super::resume::{Resume, Resumed};
use crate::Error;
use crate::stream::Stream;

/// The pauses between attempts.
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// How long one attempt takes at most, so that a network which has healed is soon tried.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(5);

/// How long a server that answers again is given to finish changes whose connection has vanished.
const ABANDONED_WRITE_TIMEOUT: Duration = Duration::from_secs(2);

/// How long the network may take to deliver the rest of a connection that was given up.
const DELIVERY_MILLIS: u32 = 2000;

/// A connection on which the handshake is done.
pub(super) struct NewConnection {
    pub(super) peer: BlockingStream,
    pub(super) params: ExportParams,
    /// This is set for a connection that another process has handed over.
    pub(super) inherited: Option<(Unanswered, UsageMark)>,
}

impl From<(BlockingStream, ExportParams)> for NewConnection {
    fn from((peer, params): (BlockingStream, ExportParams)) -> Self {
        Self { peer, params, inherited: None }
    }
}

pub(super) struct Reconnector {
    pub(super) shared: Arc<Shared>,
    /// The connection in use, or the last one until the server has closed it.
    pub(super) socket: Option<Arc<OwnedFd>>,
}

impl Reconnector {
    /// Starts with the `first` connection if there is one, and drops `started` once that is in use.
    pub(super) fn run(mut self, first: Option<NewConnection>, started: mpsc::Sender<()>) {
        let (shared, mut pause) = (self.shared.clone(), SHORTEST_PAUSE);
        if let Some(first) = first {
            self.activate(first).unwrap_or_else(|why| self.explain(why));
        }
        drop(started);
        loop {
            let started = Instant::now();
            self.await_loss();
            let Some((why, _)) = shared.link().trouble.clone().filter(|_| !self.is_closed()) else {
                return shared.link().close();
            };
            // A server that drops every connection at once must not fill the log.
            let is_logged = started.elapsed() > 2 * LONGEST_PAUSE || pause < LONGEST_PAUSE;
            if is_logged {
                tracing::warn!("{}: out of touch with its server: {why}", shared.label);
            }
            if started.elapsed() > 2 * LONGEST_PAUSE {
                pause = SHORTEST_PAUSE;
            }
            loop {
                self.wait(None, Some(pause));
                pause = LONGEST_PAUSE.min(2 * pause);
                match self.reconnect() {
                    _ if self.is_closed() => return shared.link().close(),
                    Ok(()) => break,
                    Err(why) => self.explain(why),
                }
            }
            if is_logged {
                tracing::info!("{}: connected to its server", shared.label);
            }
        }
    }

    fn is_closed(&self) -> bool {
        self.shared.is_closed()
    }

    fn explain(&self, why: Error) {
        self.shared.link().trouble.iter_mut().for_each(|it| it.0 = why.clone());
    }

    /// Waits to be woken, or for `events` on the socket. Returns whether the socket has them.
    fn wait(&self, events: Option<PollFlags>, limit: Option<Duration>) -> bool {
        let wakeup = &*self.shared.wakeup;
        let mut all = vec![PollFd::new(wakeup, PollFlags::IN)];
        all.extend(self.socket.as_ref().zip(events).map(|(fd, events)| PollFd::new(fd, events)));
        // A signal only ends the wait early.
        let _ = poll(&mut all, limit.and_then(|limit| Timespec::try_from(limit).ok()).as_ref());
        let _ = rustix::io::read(wakeup, &mut [0; size_of::<u64>()]);
        all.get(1).is_some_and(|socket| !socket.revents().is_empty())
    }

    fn await_loss(&self) {
        while self.shared.link().connection.is_some() && !self.is_closed() {
            if self.wait(Some(PollFlags::RDHUP), None) {
                let why = Error::of_link(io::ErrorKind::UnexpectedEof.into());
                self.shared.link().disconnect(why, Instant::now());
            }
        }
    }

    /// Throws away the last connection's replies until it ends, or for `time_limit`.
    fn drain_last(&mut self, time_limit: Duration) {
        let (deadline, mut sink) = (Instant::now() + time_limit, vec![0; PIECE as usize]);
        while let Some(socket) = &self.socket {
            // A Unix socket has no such option, and no network that could delay it.
            let _ = sockopt::set_tcp_user_timeout(socket, DELIVERY_MILLIS);
            let left = deadline.saturating_duration_since(Instant::now());
            match recv(socket, &mut sink[..], RecvFlags::DONTWAIT) {
                Ok((1.., _)) | Err(Errno::AGAIN) if left.is_zero() => return,
                Ok((1.., _)) | Err(Errno::AGAIN) => _ = self.wait(Some(PollFlags::IN), Some(left)),
                Ok(_) | Err(Errno::CONNRESET | Errno::PIPE) => {
                    self.shared.link().has_abandoned_writes = false;
                    self.socket = None;
                }
                Err(_) => self.socket = None,
            }
        }
    }

    /// Waits until no change that was given up can land any more. A server that keeps the last
    /// connection open is still at work on it, however long that takes.
    fn await_abandoned_writes(&mut self) {
        let has_abandoned_writes =
            |shared: &Shared| shared.link().has_abandoned_writes && !shared.is_closed();
        let deadline = Instant::now() + ABANDONED_WRITE_TIMEOUT;
        while has_abandoned_writes(&self.shared)
            && (self.socket.is_some() || Instant::now() < deadline)
        {
            let cause = "the server has yet to finish the writes of the last connection";
            self.explain(Error::new(cause, "wait, or end a server that hangs"));
            match self.socket {
                Some(_) => self.drain_last(LONGEST_PAUSE),
                None => _ = self.wait(None, Some(SHORTEST_PAUSE)),
            }
        }
        self.shared.link().has_abandoned_writes = false;
        if let Some(last) = self.socket.take() {
            // Data that the network still has not delivered must now never be.
            let _ = sockopt::set_socket_linger(last, Some(Duration::ZERO));
        }
    }

    fn reconnect(&mut self) -> Result<(), Error> {
        // A server that takes one client is not free until it has got rid of its replies.
        self.drain_last(SHORTEST_PAUSE);
        if self.is_closed() {
            return Ok(());
        }
        let connected = connect(&self.shared.uri, self.shared.tls.as_ref(), ATTEMPT_TIMEOUT, None);
        // Once the wrong disk has gone, requests wait for the right one.
        self.activate(connected.inspect_err(|_| self.shared.lift_refusal())?.into())
    }

    /// Checks the disk behind a connection, and then lets the channels use it.
    fn activate(&mut self, new: NewConnection) -> Result<(), Error> {
        let (shared, NewConnection { mut peer, params, inherited }) = (self.shared.clone(), new);
        let (unanswered, mark) = inherited.unzip();
        mark.iter().for_each(|mark| mark.set_busy(true));
        if let Some(unanswered) = unanswered {
            self.finish_inherited(unanswered, &mut peer.stream)?;
        }
        shared.link().has_shrunk = params.size < shared.shape.info().size();
        let size = shared.fit(params)?;
        self.await_abandoned_writes();
        self.watch(&peer.stream)?;
        let resumed = Resume { shared: &shared, peer: &mut peer, params }.run();
        let usable = resumed.and_then(|resumed| self.act_on(resumed));
        usable.inspect_err(|_| _ = shutdown(&peer.stream, Shutdown::Write))?;
        // `fit` gave whole blocks.
        let _ = shared.shape.grow(size);
        let mut link = shared.link();
        link.forget_given_up();
        link.connect(peer.stream, params, mark);
        Ok(())
    }

    /// Makes `stream` the connection whose end is waited for, also by the next process.
    fn watch(&mut self, stream: &Stream) -> Result<(), Error> {
        let socket = Arc::new(stream.as_fd().try_clone_to_owned().map_err(Error::of_link)?);
        self.shared.link().last_socket = Arc::downgrade(self.socket.insert(socket));
        Ok(())
    }

    fn finish_inherited(&mut self, requests: Unanswered, stream: &mut Stream) -> Result<(), Error> {
        self.watch(stream)?;
        let finished = requests.finish(stream, DEFAULT_TIMEOUT);
        if finished.is_ok() {
            self.shared.link().has_abandoned_writes = false;
            self.socket = None;
        } else {
            let _ = shutdown(&*stream, Shutdown::Write);
        }
        finished
    }

    /// Fails if the connection is not to be kept.
    fn act_on(&self, resumed: Resumed) -> Result<(), Error> {
        let shared = &*self.shared;
        match resumed {
            Resumed::Not(Verdict::Unreadable) => {
                return Err(Error::new("the server cannot read the lease", "check its storage"));
            }
            Resumed::Not(Verdict::Other) => return Err(shared.refuse()),
            _ => shared.lift_refusal(),
        }
        let mut link = shared.link();
        link.repair = (resumed == Resumed::WithoutSpace).then(Repair::new);
        if resumed == Resumed::Not(Verdict::Taken) {
            let cause = "another host has taken the disk over, or another or an older one is there";
            let why = Error::new(cause, "see who uses it, and that the server has the right disk");
            tracing::error!("{}: {why}", shared.label);
            link.fence = Some(why);
            link.wake(|_| true);
        }
        Ok(())
    }
}
