//! Blocking I/O on the base, many transfers at a time.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};
use std::time::Duration;

use bdev::{Bdev, Channel, IoError, Op, Opening, Request};
use executor::{Executor, Handle, PollMode};
use guest_mem::Scatter;

use crate::Error;
use crate::format::{PAGE, Page};

const DEPTH: usize = 32;

/// Wakes the thread that sleeps on a [`Disk`].
pub(crate) struct Notifier {
    notified: AtomicBool,
    executor: Handle,
}

impl Notifier {
    pub(crate) fn notify(&self) {
        if !self.notified.swap(true, Ordering::AcqRel) {
            self.executor.send(|_| {});
        }
    }

    pub(crate) fn take(&self) -> bool {
        self.notified.swap(false, Ordering::AcqRel)
    }
}

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        self.notify();
    }
}

/// One operation on the base. Reads and copies are of at most [`Disk::STEP`] bytes.
#[derive(Clone, Copy)]
pub(crate) enum Transfer<'a> {
    Read { at: u64, len: usize },
    Write { at: u64, page: &'a Page },
    Copy { from: u64, to: u64, len: usize },
    Zero { at: u64, len: u64, unmap: bool },
    Discard { at: u64, len: u64 },
    Flush,
}

impl Transfer<'_> {
    pub(crate) fn discard(bytes: Range<u64>) -> Self {
        Self::Discard { at: bytes.start, len: bytes.end - bytes.start }
    }

    pub(crate) fn zero(bytes: Range<u64>) -> Self {
        Self::Zero { at: bytes.start, len: bytes.end - bytes.start, unmap: false }
    }
}

pub(crate) struct Disk {
    channel: Box<dyn Channel>,
    executor: Executor,
    notifier: Arc<Notifier>,
    /// A buffer of [`Self::STEP`] bytes for each request, indexed by the request's tag.
    buffers: Scatter,
    spare: Vec<Request>,
    /// Whether requests are to stop waiting for a base that may never answer.
    pub(crate) is_draining: Box<dyn Fn() -> bool>,
}

impl Disk {
    pub(crate) const STEP: usize = 128 << 10;

    pub(crate) fn open(base: &dyn Bdev) -> Result<Self, Error> {
        let executor = Executor::new(PollMode::Adaptive).map_err(Error::Start)?;
        let notifier =
            Arc::new(Notifier { notified: false.into(), executor: executor.local().handle() });
        let waker = Waker::from(notifier.clone());
        let channel = base.open(&Opening::new(executor.local(), &waker, DEPTH));
        let spare = (0..DEPTH as u64).map(|tag| {
            let mut request = Request::new();
            request.set_tag(tag);
            request
        });
        Ok(Self {
            channel: channel.map_err(Error::Start)?,
            buffers: Scatter::allocate(DEPTH * Self::STEP).map_err(Error::Start)?,
            spare: spare.collect(),
            is_draining: Box::new(|| false),
            executor,
            notifier,
        })
    }

    /// A notifier with which another thread can end a [`sleep`](Self::sleep).
    pub(crate) fn new_notifier(&self) -> Arc<Notifier> {
        Arc::new(Notifier { notified: false.into(), executor: self.executor.local().handle() })
    }

    /// Sleeps for at most `limit`, unless `notifier` was notified. What the base has left to do on this
    /// thread goes on.
    pub(crate) fn sleep(&mut self, notifier: &Notifier, limit: Option<Duration>) {
        self.executor.turn();
        if self.notifier.take() {
            self.channel.poll(&mut Vec::new());
        } else if !notifier.notified.load(Ordering::Acquire) {
            self.executor.wait(limit);
        }
    }

    /// Does the transfers in any order, and shows `ended` the number and the outcome of each.
    pub(crate) fn run<'a>(
        &mut self,
        transfers: impl IntoIterator<Item = Transfer<'a>>,
        mut ended: impl FnMut(usize, Result<&Scatter, IoError>),
    ) {
        let (mut transfers, mut done) = (transfers.into_iter().enumerate().fuse(), Vec::new());
        // For each request: its transfer's number, and where a copy is to go once it is read.
        let mut notes = [(0, None); DEPTH];
        loop {
            while let Some(mut request) = self.spare.pop() {
                let Some((number, transfer)) = transfers.next() else {
                    self.spare.push(request);
                    break;
                };
                let target = self.prepare(&mut request, transfer);
                notes[index_of(&request)] = (number, target);
                self.channel.submit(request);
            }
            if self.spare.len() == DEPTH {
                return;
            }
            self.reap(&mut done);
            for mut request in done.drain(..) {
                let (number, target) = &mut notes[index_of(&request)];
                if let (Some(to), Ok(())) = (target.take(), request.result()) {
                    request.prepare(Op::Write, to);
                    request.set_failfast(true);
                    self.channel.submit(request);
                } else {
                    ended(*number, request.result().map(|()| request.data()));
                    self.spare.push(request);
                }
            }
        }
    }

    /// Does all of the transfers, and returns the first error.
    pub(crate) fn run_all<'a>(
        &mut self,
        transfers: impl IntoIterator<Item = Transfer<'a>>,
    ) -> Result<(), IoError> {
        let mut outcome = Ok(());
        self.run(transfers, |_, result| outcome = outcome.and(result.map(drop)));
        outcome
    }

    fn prepare(&self, request: &mut Request, transfer: Transfer<'_>) -> Option<u64> {
        let (op, at, len) = match transfer {
            Transfer::Read { at, len } | Transfer::Copy { from: at, len, .. } => {
                (Op::Read, at, len)
            }
            Transfer::Write { at, .. } => (Op::Write, at, PAGE),
            Transfer::Zero { at, len, unmap } => (Op::WriteZeroes { len, unmap }, at, 0),
            Transfer::Discard { at, len } => (Op::Discard { len }, at, 0),
            Transfer::Flush => (Op::Flush, 0, 0),
        };
        let start = index_of(request) * Self::STEP;
        let mut outcome = request.data_mut().assign(&self.buffers, start..start + len);
        if let Transfer::Write { page, .. } = transfer {
            outcome = outcome.and(request.data().write(0, page));
        }
        debug_assert!(outcome.is_ok() && len <= Self::STEP);
        request.prepare(op, at);
        // The commit thread tries again later, and has other work meanwhile.
        request.set_failfast(true);
        if let Transfer::Copy { to, .. } = transfer { Some(to) } else { None }
    }

    fn reap(&mut self, done: &mut Vec<Request>) {
        let mut is_due = true;
        loop {
            if (self.is_draining)() {
                self.channel.hurry();
                is_due = true;
            }
            if self.notifier.take() || is_due {
                self.channel.poll(done);
                if !done.is_empty() {
                    return;
                }
            }
            is_due = false;
            self.executor.turn();
            if !self.notifier.notified.load(Ordering::Acquire) {
                self.executor.wait(Some(Duration::from_secs(1)));
            }
        }
    }
}

#[expect(clippy::cast_possible_truncation, reason = "the tag is below the depth")]
fn index_of(request: &Request) -> usize {
    request.tag() as usize
}

/// The CRC-32 of data that no one is changing.
pub(crate) fn checksum_of(data: &Scatter) -> u32 {
    let (mut hasher, mut page) = (crc32fast::Hasher::new(), [0; PAGE]);
    for start in (0..data.len()).step_by(PAGE) {
        let bytes = &mut page[..PAGE.min(data.len() - start)];
        let outcome = data.read_into(start, bytes);
        debug_assert!(outcome.is_ok());
        hasher.update(bytes);
    }
    hasher.finalize()
}
