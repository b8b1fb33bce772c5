//! The layer through which a lease's holder uses the storage.

use std::ops::Range;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;
use std::{fmt, io};

use bdev::{Bdev, Channel, Extent, Info, IoError, Opening};

use crate::block::{BLOCK_BYTES, BlockIo, RELEASED};
use crate::channel::LeasedChannel;
use crate::shared::Shared;

/// Storage whose lease this process holds, until it is dropped. Dropping it blocks.
///
/// Requests wait while the lease has lapsed, and fail with [`IoError::Fenced`] once it is lost. A
/// change to the lease block is refused as out of range.
pub struct Leased {
    pub(crate) shared: Arc<Shared>,
    pub(crate) thread: Option<JoinHandle<()>>,
}

impl Leased {
    /// Whether the storage was found to lack writes that had completed on this host. A journal
    /// of those must not be replayed. This holds, also in later processes, until it is cleared.
    pub fn has_lost_writes(&self) -> bool {
        self.shared.record.has_loss()
    }

    /// Says that the user has dealt with [the lost writes](Self::has_lost_writes).
    pub fn clear_lost_writes(&self) {
        self.shared.record.set_loss(false);
    }

    /// Why requests cannot reach the storage now, if the lease is the reason.
    pub fn failure(&self) -> Option<IoError> {
        self.shared.lock().failure.filter(|_| !self.shared.is_valid(Instant::now()))
    }

    /// Raises the counter and flushes, for a user whose writes go past this layer, such as through
    /// a mapping. A copy taken before this is then known to be older. This blocks.
    pub fn stamp(&self) -> Result<(), IoError> {
        self.write_block(None)
    }

    fn write_block(&self, mode: Option<u32>) -> Result<(), IoError> {
        let mut io = BlockIo::new(&self.shared.base, self.shared.offset, || true)?;
        let mut state = self.shared.await_block();
        if !self.shared.is_valid(Instant::now()) {
            return Err(state.failure.unwrap_or(IoError::Unavailable));
        }
        let mut block = state.begin_write();
        drop(state);
        block.mode = mode.map_or(block.mode, Into::into);
        let written = io.write(block);
        self.shared.end_write(written.is_ok().then_some(block.counter.get()));
        written.and_then(|()| io.flush())?;
        self.shared.note_durable(block.counter.get(), None);
        Ok(())
    }

    fn release(&self) -> Result<(), IoError> {
        self.shared.lock().failure.map_or(Ok(()), Err)?;
        self.write_block(Some(RELEASED))?;
        let start = self.shared.offset;
        self.shared.base.clear_lease_ranges(start..start + BLOCK_BYTES as u64);
        Ok(())
    }
}

impl Drop for Leased {
    fn drop(&mut self) {
        self.shared.lock().is_closing = true;
        self.shared.closing.notify_all();
        drop(self.thread.take().map(JoinHandle::join));
        // A lease that is not released runs out, and its own host never waits for that.
        if let Err(error) = self.release() {
            tracing::debug!("{}: its lease is left to run out: {error}", self.shared.label);
        }
    }
}

impl Bdev for Leased {
    fn info(&self) -> Info {
        self.shared.base.info()
    }

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        Ok(Box::new(LeasedChannel::open(&self.shared, opening)?))
    }

    fn base(&self) -> Option<&dyn Bdev> {
        Some(&*self.shared.base)
    }

    fn offset_in_base(&self) -> Option<u64> {
        Some(0)
    }

    fn extent(&self, offset: u64) -> Extent {
        self.shared.base.extent(offset)
    }

    fn ciphertext(&self) -> Option<Arc<dyn Bdev>> {
        self.shared.base.ciphertext()
    }

    fn is_reachable(&self) -> bool {
        self.shared.base.is_reachable() && self.failure().is_none()
    }

    /// The user has dealt with the lost writes, and a stamp may have been one of them.
    fn clear_flush_failure(&self) {
        let state = self.shared.lock();
        self.shared.record.set_written(self.shared.record.flushed());
        drop(state);
        self.shared.base.clear_flush_failure();
    }

    fn is_exclusive(&self) -> bool {
        true
    }

    /// The base goes on watching this lease's own block.
    fn set_lease_range(&self, _: Range<u64>) {}

    fn clear_lease_ranges(&self, _: Range<u64>) {}
}

impl fmt::Debug for Leased {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Leased").field("base", &self.shared.base).finish_non_exhaustive()
    }
}
