//! The threads of a transfer. Each takes one batch at a time through all its steps, so reading,
//! decompression, writing and flushing overlap with no queues between them.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

use guest_mem::LendableBuffer;
use parking_lot::Mutex;

use crate::Failure;

/// The most bytes in a batch, and the size of each thread's buffer.
pub(super) const BATCH: usize = 2 << 20;

/// A flush starts once this much is unflushed and no other is running. The storage then works
/// while the transfer does, and the last flush has little left to wait for.
const FLUSH_AFTER: u64 = 4 << 20;

#[derive(Default)]
pub(super) struct Pipeline {
    first_error: OnceLock<Failure>,
    unflushed: AtomicU64,
    flushing: Mutex<()>,
}

impl Pipeline {
    /// Runs `work` on `threads` threads, or on as many as can be had, and gives each its index.
    pub(super) fn run(
        threads: usize,
        work: impl Fn(&Self, usize) -> Result<(), Failure> + Sync,
    ) -> Result<(), Failure> {
        let this = Self::default();
        let run = |index| {
            if let Err(error) = work(&this, index) {
                let _ = this.first_error.set(error);
            }
        };
        thread::scope(|scope| {
            for index in 1..threads {
                // The threads that there are do all the work.
                let _ = thread::Builder::new().spawn_scoped(scope, move || run(index));
            }
            run(0);
        });
        this.first_error.into_inner().map_or(Ok(()), Err)
    }

    /// Whether a thread has failed, so that the others are to stop.
    pub(super) fn has_failed(&self) -> bool {
        self.first_error.get().is_some()
    }

    /// Counts `bytes` as written, and calls `flush` if one is due.
    pub(super) fn flush_if_due(
        &self,
        bytes: u64,
        flush: impl FnOnce() -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        if self.unflushed.fetch_add(bytes, Relaxed) + bytes >= FLUSH_AFTER
            && let Some(_flushing) = self.flushing.try_lock()
        {
            self.unflushed.store(0, Relaxed);
            flush()?;
        }
        Ok(())
    }
}

/// A thread's shared buffer, which is made only once the thread has a batch.
#[derive(Default)]
pub(super) struct LazyBuffer(Option<LendableBuffer>);

impl LazyBuffer {
    pub(super) fn get(&mut self) -> Result<&mut LendableBuffer, Failure> {
        let buffer = self.0.take().map_or_else(|| LendableBuffer::new("image", BATCH), Ok);
        Ok(self.0.insert(buffer.map_err(|error| {
            format!("cannot make a buffer to share with the daemon: {error}; check `ulimit -a`")
        })?))
    }
}
