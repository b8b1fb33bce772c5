//! One core's share of the connection: its polls, its wake-ups and its timeouts.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use bdev::{Channel, IoError, Op, Opening, Request};
use executor::{Alarm, Local, Watch};

use super::Shared;
use super::jobs::Jobs;
use super::link::Link;
use crate::Error;

/// After this long with no request, a channel stops being woken by the others' replies.
const LINGER: Duration = Duration::from_millis(10);

/// How long a request waits for a server if the user has set no timeout. The disk above then holds
/// it, and a mirror goes on without this member.
pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// How long a server may be away before the requests fail that a stop or a pause waits for.
const URGENT_TIMEOUT: Duration = Duration::from_millis(250);

/// How long a hurried channel waits for a server that is connected and says nothing.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct NbdChannel {
    shared: Arc<Shared>,
    /// The key of the channel's mailbox.
    key: usize,
    jobs: Jobs,
    local: Local,
    waker: Waker,
    /// Wakes the channel for replies on the connection with this number.
    input: Option<(u64, Watch<OwnedFd>)>,
    /// Wakes the channel when a full socket has room.
    room: Option<Watch<OwnedFd>>,
    last_busy: Instant,
    /// No request times out before this.
    next_check: Instant,
    alarm: Alarm,
    is_hurried: bool,
    /// Whether the channel was opened for a single request, as the daemon's own flushes are.
    is_single: bool,
}

impl NbdChannel {
    pub(super) fn new(shared: &Arc<Shared>, opening: &Opening<'_>) -> Self {
        let (local, waker) = (opening.local(), opening.waker());
        Self {
            shared: shared.clone(),
            key: shared.link().attach(waker),
            jobs: Jobs::new(opening.depth(), shared.shape.info().block_size().bytes()),
            local: local.clone(),
            waker: waker.clone(),
            input: None,
            room: None,
            last_busy: local.now(),
            next_check: local.now(),
            alarm: Alarm::new(local, waker),
            is_hurried: false,
            is_single: opening.depth() == 1,
        }
    }
}

/// One poll of a channel, with the link locked.
struct ChannelPoll<'a> {
    link: &'a mut Link,
    jobs: &'a mut Jobs,
    key: usize,
    now: Instant,
    done: &'a mut Vec<Request>,
}

impl ChannelPoll<'_> {
    #[inline]
    fn read_mailbox(&mut self) {
        let mailbox = &mut self.link.mailboxes[self.key];
        let mut data = &mailbox.data[..];
        while let Some((piece, outcome)) = mailbox.outcomes.pop_front() {
            let own;
            (own, data) =
                data.split_at(if outcome == Some(Ok(())) { piece.order.yields() } else { 0 });
            self.jobs.settle((piece, outcome, own), self.now, self.done);
        }
        mailbox.data.clear();
    }

    /// Returns whether the socket is full.
    #[inline]
    fn exchange(&mut self) -> bool {
        self.link.mailboxes[self.key].is_waiting = false;
        self.read_mailbox();
        if self.link.fence.is_some() {
            self.give_up(IoError::Fenced);
            return false;
        }
        self.link.receive(self.key, self.now, |piece, outcome, data| {
            self.jobs.settle((piece, outcome, data), self.now, self.done);
        });
        self.jobs.send(self.link, self.key, self.done);
        self.link.mailboxes[self.key].is_waiting = self.jobs.has_unsent();
        self.link.transmit(self.now)
    }

    fn give_up(&mut self, error: IoError) {
        self.link.abandon(self.key);
        self.jobs.fail_all(error, self.done);
    }

    /// Fails the requests that have timed out, and returns when the next one will.
    fn expire(&mut self, timeout: Option<Duration>, is_hurried: bool) -> Instant {
        let (now, time_limit) = (self.now, timeout.unwrap_or(DEFAULT_TIMEOUT));
        let oldest = self.jobs.oldest(self.link).unwrap_or(now);
        if oldest + time_limit <= now {
            self.link.disconnect(Error::of_link(ErrorKind::TimedOut.into()), oldest);
        }
        self.read_mailbox();
        if self.link.connection.is_some() {
            if is_hurried && oldest + DRAIN_TIMEOUT <= now {
                self.give_up(IoError::Unavailable);
            }
            return oldest + if is_hurried { time_limit.min(DRAIN_TIMEOUT) } else { time_limit };
        }
        let limit = |request: &Request, since: Instant| {
            let is_urgent = is_hurried || request.is_failfast() || request.op() == Op::Flush;
            let wait = if is_urgent { time_limit.min(URGENT_TIMEOUT) } else { time_limit };
            let has_timed_out = timeout.is_some_and(|timeout| since + timeout <= now);
            (since + wait, if has_timed_out { IoError::TimedOut } else { IoError::Unavailable })
        };
        self.jobs.expire(self.link, now, limit, self.done).unwrap_or(now + time_limit)
    }

    /// Fails the flushes that have ended since `first`. A flush for a stop or an
    /// upgrade tells no guest, so the next must fail too.
    #[cold]
    fn report_loss(&mut self, first: usize, is_for_daemon: bool) {
        let is_flush = |it: &&mut Request| it.op() == Op::Flush && it.result().is_ok();
        for flush in self.done[first..].iter_mut().filter(is_flush) {
            flush.set_result(Err(IoError::WritesLost));
            self.link.history.set_lost_writes(is_for_daemon);
        }
    }
}

impl Channel for NbdChannel {
    #[inline]
    fn submit(&mut self, request: Request) {
        // The executor's time is that of its last turn, which for a user outside one may be long ago.
        if self.jobs.is_empty() {
            self.last_busy = Instant::now();
        }
        self.jobs.add(request, self.last_busy.max(self.local.now()));
    }

    fn poll(&mut self, done: &mut Vec<Request>) {
        let now = self.last_busy.max(self.local.now());
        if self.jobs.is_empty() {
            if self.input.is_some() && now > self.last_busy + LINGER {
                (self.input, self.room) = (None, None);
            }
            return;
        }
        self.last_busy = now;
        let Some(mut link) = self.shared.link.try_lock() else { return self.waker.wake_by_ref() };
        let first = done.len();
        let mut turn =
            ChannelPoll { link: &mut link, jobs: &mut self.jobs, key: self.key, now, done };
        let is_full = turn.exchange();
        if now >= self.next_check || turn.link.connection.is_none() {
            self.next_check = turn.expire(self.shared.timeout(), self.is_hurried);
            self.alarm.set(self.next_check);
        }
        if turn.link.history.has_lost_writes() {
            turn.report_loss(first, self.is_single || self.is_hurried);
        }

        let mut watch = || -> io::Result<()> {
            let Some(connection) = &link.connection else {
                (self.input, self.room) = (None, None);
                return Ok(());
            };
            // An epoll set takes each descriptor once.
            let socket = || connection.stream.as_fd().try_clone_to_owned();
            let number = link.status.connections();
            if self.input.as_ref().is_none_or(|(watched, _)| *watched != number) {
                let watch = Watch::on_input(&self.local, socket()?, &self.waker)?;
                (self.input, self.room) = (Some((number, watch)), None);
            }
            if !is_full {
                self.room = None;
            } else if self.room.is_none() {
                self.room = Some(Watch::on_room(&self.local, socket()?, &self.waker)?);
            }
            Ok(())
        };
        // With no descriptor to spare, it spins.
        if watch().is_err() {
            self.waker.wake_by_ref();
        }
    }

    fn hurry(&mut self) {
        (self.is_hurried, self.next_check) = (true, self.local.now());
    }
}

/// The link has its own copy of each request, so there is nothing to wait for.
impl Drop for NbdChannel {
    fn drop(&mut self) {
        self.shared.link().detach(self.key);
    }
}
