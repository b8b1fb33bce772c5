//! Renewing a lease on storage that other hosts can reach.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bdev::IoError;

use crate::Error;
use crate::block::{Block, BlockIo};
use crate::shared::Shared;
use crate::timing::Timing;

pub(crate) struct Heartbeat {
    pub(crate) shared: Arc<Shared>,
    pub(crate) timing: Timing,
    /// When the last heartbeat or claim that succeeded began.
    pub(crate) last: Instant,
    /// The holder that fell silent before us. One of its writes may still land.
    pub(crate) predecessor: Option<u64>,
}

impl Heartbeat {
    /// Renews the lease until it is closed or lost.
    pub(crate) fn run(mut self) {
        let shared = self.shared.clone();
        let is_closing = move || shared.lock().is_closing;
        let mut io = match BlockIo::new(&self.shared.base, self.shared.offset, is_closing) {
            Ok(io) => io,
            Err(error) => return self.shared.renew(Err(error)),
        };
        let mut pause = self.timing.claim();
        while self.sleep(pause) {
            let result = self.beat(&mut io);
            self.shared.renew(result);
            if result == Err(IoError::Fenced) {
                return tracing::error!("{}: {}", self.shared.label, IoError::Fenced);
            }
            let has_time = result.is_ok_and(|end| end > Instant::now() + 2 * self.timing.interval);
            pause = if has_time { self.timing.interval } else { self.timing.claim() };
        }
    }

    /// Returns false, at once, if the lease is being closed.
    fn sleep(&self, time: Duration) -> bool {
        let mut state = self.shared.lock();
        self.shared.closing.wait_while_for(&mut state, |state| !state.is_closing, time);
        !state.is_closing
    }

    /// Returns the new end of the lease.
    pub(crate) fn beat(&mut self, io: &mut BlockIo) -> Result<Instant, IoError> {
        if self.last.elapsed() > self.timing.takeover() {
            // A late write of ours may have replaced a new holder's block, which it then restores.
            self.check(io)?;
            if !self.sleep(2 * self.timing.interval) {
                return Err(IoError::Unavailable);
            }
        }
        let block = {
            let mut state = self.shared.await_block();
            state.is_writing = true;
            state.block.heartbeat = state.block.heartbeat.get().wrapping_add(1).into();
            state.block
        };
        let start = Instant::now();
        let result = self.check(io).and_then(|()| io.write(block));
        self.shared.end_write(None);
        result?;
        // After a gap, another host may be making its claim just now.
        let is_continuous = self.last.elapsed() < self.timing.validity();
        self.last = start;
        Ok(start + if is_continuous { self.timing.validity() } else { self.timing.probation() })
    }

    /// Fails with `Fenced` unless the storage still has our block.
    fn check(&self, io: &mut BlockIo) -> Result<(), IoError> {
        let (own, flushed) = (self.shared.lock().block, self.shared.record.flushed());
        let is_ours = |found: &Block| {
            let is_late =
                Some(found.holder.get()) == self.predecessor && found.generation < own.generation;
            found.subject == own.subject
                && (is_late || found.holder == own.holder && found.counter >= flushed)
        };
        match io.read() {
            Ok(Some(found)) if is_ours(&found) => Ok(()),
            Err(Error::Io(error)) => Err(error),
            _ => Err(IoError::Fenced),
        }
    }
}
