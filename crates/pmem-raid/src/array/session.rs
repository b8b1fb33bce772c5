//! Blocking access to an array, for a program with no VM and no executor.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Wake, Waker};
use std::{fmt, io};

use bdev::{Bdev, Channel, IoError, Op, Opening, Request};
use executor::{Executor, Handle, PollMode};

use super::Array;
use crate::geometry::bytes;
use crate::shared::Shared;
use crate::stripe::buffer::Buffer;

/// The most bytes in one request.
const CHUNK: usize = 1 << 20;

struct SessionWaker {
    is_woken: AtomicBool,
    is_asleep: AtomicBool,
    executor: Handle,
}

impl Wake for SessionWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_woken.store(true, SeqCst);
        if self.is_asleep.swap(false, SeqCst) {
            self.executor.send(|_| {});
        }
    }
}

/// One thread's reads and writes, of any length at any offset. Sessions work in parallel.
///
/// A session does nothing between calls, so a replica that it has stopped waiting for catches up
/// only once the session is used again or dropped.
pub struct Session {
    channel: Box<dyn Channel>,
    executor: Executor,
    waker: Arc<SessionWaker>,
    /// The session's one request, while it is not in flight.
    idle: Vec<Request>,
    buffer: Buffer,
    shared: Arc<Shared>,
}

impl Session {
    pub(super) fn new(array: &Array) -> io::Result<Self> {
        let executor = Executor::new(PollMode::Adaptive)?;
        let (is_woken, is_asleep) = Default::default();
        let waker =
            Arc::new(SessionWaker { is_woken, is_asleep, executor: executor.local().handle() });
        let channel =
            array.open(&Opening::new(executor.local(), &Waker::from(waker.clone()), 1))?;
        let (buffer, shared) = (Buffer::new(CHUNK)?, array.shared.clone());
        Ok(Self { channel, executor, waker, idle: Vec::new(), buffer, shared })
    }

    /// Fills `data` from `offset`.
    pub fn read(&mut self, mut offset: u64, mut data: &mut [u8]) -> Result<(), IoError> {
        self.check(offset, data.len())?;
        while !data.is_empty() {
            let (skip, len) = self.step(offset, data.len());
            self.run(Op::Read, offset - skip as u64, skip + len)?;
            data[..len].copy_from_slice(&self.buffer[skip..][..len]);
            (offset, data) = (offset + len as u64, &mut data[len..]);
        }
        Ok(())
    }

    /// Writes `data` at `offset`. It is sure to be durable only after [`persist`](Self::persist).
    pub fn write(&mut self, mut offset: u64, mut data: &[u8]) -> Result<(), IoError> {
        self.check(offset, data.len())?;
        while !data.is_empty() {
            let (skip, len) = self.step(offset, data.len());
            let shared = (len < self.block()).then(|| self.shared.clone());
            let _alone = shared.as_ref().map(|shared| shared.part_of_block.lock());
            if shared.is_some() {
                self.run(Op::Read, offset - skip as u64, skip + len)?;
            }
            self.buffer[skip..][..len].copy_from_slice(&data[..len]);
            self.run(Op::Write, offset - skip as u64, skip + len)?;
            (offset, data) = (offset + len as u64, &data[len..]);
        }
        Ok(())
    }

    /// Makes every write that has returned durable, in any session.
    pub fn persist(&mut self) -> Result<(), IoError> {
        self.run(Op::Flush, 0, 0)
    }

    fn block(&self) -> usize {
        self.shared.info.block_size().bytes() as usize
    }

    fn check(&self, offset: u64, len: usize) -> Result<(), IoError> {
        let end = offset.checked_add(len as u64).filter(|&end| end <= self.shared.info.size());
        end.map(drop).ok_or(IoError::OutOfRange)
    }

    /// The offset within its block and the length of the next transfer, which is either part of one
    /// block or whole blocks.
    fn step(&self, offset: u64, left: usize) -> (usize, usize) {
        let (block, skip) = (self.block(), bytes(offset % self.block() as u64));
        let whole = if skip == 0 { left.min(CHUNK) / block * block } else { 0 };
        (skip, if whole > 0 { whole } else { left.min(block - skip) })
    }

    /// Transfers the blocks that hold the buffer's first `len` bytes.
    fn run(&mut self, op: Op, offset: u64, len: usize) -> Result<(), IoError> {
        let mut request = self.idle.pop().unwrap_or_default();
        request.prepare(op, offset);
        self.buffer.lend(Some(0..len.next_multiple_of(self.block())), request.data_mut());
        self.channel.submit(request);
        loop {
            self.channel.poll(&mut self.idle);
            if let Some(request) = self.idle.last() {
                if self.shared.replicas.is_some() {
                    self.executor.turn();
                }
                return request.result();
            }
            self.executor.turn();
            while !self.waker.is_woken.swap(false, SeqCst) {
                self.waker.is_asleep.store(true, SeqCst);
                if !self.waker.is_woken.load(SeqCst) {
                    self.executor.wait(None);
                }
                self.waker.is_asleep.store(false, SeqCst);
                self.executor.turn();
            }
        }
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").finish_non_exhaustive()
    }
}
