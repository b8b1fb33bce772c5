//! Routes the kernel's events to their wakers.
//!
//! Descriptors are watched by epoll. With io_uring, the ring in turn watches the epoll set, so a
//! spinning core learns of both kinds of event by reading memory, and sleeps in one place.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::task::Waker;
use std::time::{Duration, Instant};

use io_uring::{opcode, squeue, types};
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use slab::Slab;

use crate::uring::Uring;

/// The user data of the mailbox's eventfd in epoll, and of the epoll set in the ring.
const INTERNAL: u64 = u64::MAX;

/// Without io_uring, how often a spinning core asks epoll for events.
const EPOLL_INTERVAL: Duration = Duration::from_micros(20);

/// The longest timeout that `epoll_pwait` takes. A longer one needs Linux 5.11.
const LONGEST_WAIT: Duration = Duration::from_millis(i32::MAX as u64);

/// Where one `IoQueue`'s completions gather.
pub(crate) struct Sink {
    pub(crate) done: Vec<(u32, i32)>,
    pub(crate) waker: Waker,
}

pub(crate) struct Reactor {
    uring: Option<Uring>,
    epoll: OwnedFd,
    /// Whether the ring is watching the epoll set.
    epoll_armed: bool,
    epoll_due: Instant,
    pub(crate) watches: Slab<Waker>,
    pub(crate) sinks: Slab<Sink>,
    /// What epoll reported during sleep, to be woken once the executor is awake.
    events: Vec<u64>,
}

impl Reactor {
    pub(crate) fn new(uring: Option<Uring>, eventfd: impl AsFd) -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        // Edge-triggered, an eventfd reports each write and never needs reading.
        epoll::add(&epoll, eventfd, EventData::new_u64(INTERNAL), EventFlags::IN | EventFlags::ET)?;
        Ok(Self {
            uring,
            epoll,
            epoll_armed: false,
            epoll_due: Instant::now(),
            watches: Slab::new(),
            sinks: Slab::new(),
            events: Vec::new(),
        })
    }

    pub(crate) fn has_uring(&self) -> bool {
        self.uring.is_some()
    }

    /// The entries that the kernel has not seen yet.
    pub(crate) fn queued(&mut self) -> usize {
        self.uring.as_mut().map_or(0, Uring::queued)
    }

    pub(crate) fn watch(
        &mut self,
        fd: impl AsFd,
        of: EventFlags,
        waker: Waker,
    ) -> io::Result<usize> {
        let entry = self.watches.vacant_entry();
        let key = entry.key();
        epoll::add(&self.epoll, fd, EventData::new_u64(key as u64), of | EventFlags::ET)?;
        entry.insert(waker);
        Ok(key)
    }

    pub(crate) fn unwatch(&mut self, fd: impl AsFd, key: usize) {
        // It was added and is still open, so this cannot fail.
        let _ = epoll::delete(&self.epoll, fd);
        self.watches.remove(key);
    }

    /// Queues an entry whose result goes to a sink. Does nothing without io_uring.
    ///
    /// # Safety
    ///
    /// The sink, and what the entry refers to, stay valid until the result is in the sink.
    #[inline]
    pub(crate) unsafe fn submit(&mut self, entry: squeue::Entry, sink: usize, tag: u32) {
        // SAFETY: the caller's promise.
        unsafe { self.push(&entry.user_data((sink as u64) << 32 | u64::from(tag))) }
    }

    /// Submits what is queued and wakes whoever has events. Never blocks.
    #[inline]
    pub(crate) fn poll(&mut self, now: Instant) {
        if self.uring.is_some() {
            self.arm_epoll();
            self.exchange();
        } else if now >= self.epoll_due {
            self.epoll_due = now + EPOLL_INTERVAL;
            self.read_epoll(Some(Duration::ZERO));
        }
        while let Some(key) = self.events.pop() {
            if let Some(waker) = usize::try_from(key).ok().and_then(|key| self.watches.get(key)) {
                waker.wake_by_ref();
            }
        }
    }

    /// Waits for an event, which the next [`poll`](Self::poll) passes on.
    pub(crate) fn block(&mut self, timeout: Option<Duration>) {
        self.arm_epoll();
        if !self.events.is_empty() {
            return;
        }
        match &mut self.uring {
            Some(uring) => uring.block(timeout),
            None => self.read_epoll(timeout),
        }
    }

    /// Submits what is queued, and moves completions to their sinks.
    #[inline]
    pub(crate) fn exchange(&mut self) {
        let Some(uring) = &mut self.uring else { return };
        uring.enter();
        let mut epoll_ready = false;
        uring.reap(|user_data, result| {
            if user_data == INTERNAL {
                epoll_ready = true;
            } else if let Some(sink) = self.sinks.get_mut((user_data >> 32) as usize) {
                if sink.done.is_empty() {
                    sink.waker.wake_by_ref();
                }
                #[expect(clippy::cast_possible_truncation, reason = "the tag is the low half")]
                sink.done.push((user_data as u32, result));
            }
        });
        if epoll_ready {
            self.epoll_armed = false;
            self.read_epoll(Some(Duration::ZERO));
        }
    }

    /// Waits for a completion and moves it to its sink.
    pub(crate) fn await_completion(&mut self) {
        if let Some(uring) = &mut self.uring {
            uring.block(None);
        }
        self.exchange();
    }

    /// # Safety
    ///
    /// As for [`Uring::push`].
    #[inline]
    unsafe fn push(&mut self, entry: &squeue::Entry) {
        // SAFETY: the caller's promise.
        while self.uring.as_mut().is_some_and(|uring| !unsafe { uring.push(entry) }) {
            self.exchange();
        }
    }

    #[inline]
    fn arm_epoll(&mut self) {
        if !self.epoll_armed {
            let watch = opcode::PollAdd::new(types::Fd(self.epoll.as_raw_fd()), libc::POLLIN as _);
            // SAFETY: the entry refers to no memory.
            unsafe { self.push(&watch.build().user_data(INTERNAL)) };
            self.epoll_armed = true;
        }
    }

    fn read_epoll(&mut self, timeout: Option<Duration>) {
        let timeout = timeout.and_then(|time| Timespec::try_from(time.min(LONGEST_WAIT)).ok());
        let mut events = [MaybeUninit::<epoll::Event>::uninit(); 64];
        // The only possible error is a signal, which is as good as a timeout.
        if let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, timeout.as_ref()) {
            self.events.extend(events.iter().map(|event| { event.data }.u64()));
        }
    }
}
