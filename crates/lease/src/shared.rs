//! The state of a held lease, which its channels and its thread share.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use bdev::{Bdev, IoError};

use crate::block::Block;
use crate::record::Record;

/// A *stamp* is a write of the block with a higher counter, which goes beside a user's write. This
/// many may follow each other at once, so that occasional writes all have one.
pub(crate) const WRITE_BURST: u32 = 32;

/// Stamps ahead of flushes may go further, so that writes alone never use up their share.
pub(crate) const FLUSH_BURST: u32 = 2 * WRITE_BURST;

/// The time between stamps under load. Each lengthens a flush, so slow flushes get fewer.
const SHORTEST_STAMP_INTERVAL: Duration = Duration::from_millis(10);
const LONGEST_STAMP_INTERVAL: Duration = Duration::from_millis(250);
const FLUSHES_PER_STAMP: u32 = 16;

pub(crate) struct Shared {
    pub(crate) base: Arc<dyn Bdev>,
    pub(crate) offset: u64,
    pub(crate) label: String,
    pub(crate) record: Record,
    epoch: Instant,
    /// The end of the right to use the storage, in nanoseconds from `epoch`.
    valid_until: AtomicU64,
    state: Mutex<State>,
    pub(crate) closing: Condvar,
    block_is_free: Condvar,
}

pub(crate) struct State {
    /// The block as it was last sent.
    pub(crate) block: Block,
    /// Whether a channel or the thread is using the block. Two writes could land in either order.
    pub(crate) is_writing: bool,
    pub(crate) is_closing: bool,
    /// Why the last heartbeat failed.
    pub(crate) failure: Option<IoError>,
    /// The counter that the next flush makes durable.
    pub(crate) flushable: u64,
    /// The channels that hold requests until the lease is renewed.
    pub(crate) waiters: Vec<Waker>,
    /// When the stamps so far would have been written at their steady rate.
    stamps_due: Instant,
    flush_time: Duration,
}

impl Shared {
    pub(crate) fn new(
        base: Arc<dyn Bdev>,
        offset: u64,
        label: String,
        record: Record,
        block: Block,
    ) -> Self {
        let epoch = Instant::now();
        let state = State {
            block,
            is_writing: false,
            is_closing: false,
            failure: None,
            flushable: record.written(),
            waiters: Vec::new(),
            stamps_due: epoch,
            flush_time: Duration::ZERO,
        };
        let valid_until = if base.is_exclusive() { u64::MAX } else { 0 }.into();
        Self {
            base,
            offset,
            label,
            record,
            epoch,
            valid_until,
            state: state.into(),
            closing: Condvar::new(),
            block_is_free: Condvar::new(),
        }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Locks the state once no one is using the block.
    pub(crate) fn await_block(&self) -> MutexGuard<'_, State> {
        let waited = self.block_is_free.wait_while(self.lock(), |state| state.is_writing);
        waited.unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub(crate) fn is_valid(&self, now: Instant) -> bool {
        let end = self.valid_until.load(Ordering::Acquire);
        end == u64::MAX || now < self.epoch + Duration::from_nanos(end) && end != 0
    }

    /// Takes the result of a heartbeat: the new end of the lease, or why there is none.
    pub(crate) fn renew(&self, result: Result<Instant, IoError>) {
        let mut state = self.lock();
        state.failure = result.err();
        match result {
            Ok(end) => {
                let nanos = end.saturating_duration_since(self.epoch).as_nanos();
                self.valid_until.store(nanos.try_into().unwrap_or(0), Ordering::Release);
            }
            Err(IoError::Fenced) => self.valid_until.store(0, Ordering::Release),
            Err(_) => {}
        }
        state.waiters.drain(..).for_each(Waker::wake);
    }

    /// The block for a stamp, or else the time before which there is no need to ask again.
    pub(crate) fn begin_stamp(&self, now: Instant, burst: u32) -> Result<Block, Instant> {
        let mut state = self.lock();
        let interval = (state.flush_time * FLUSHES_PER_STAMP)
            .clamp(SHORTEST_STAMP_INTERVAL, LONGEST_STAMP_INTERVAL);
        let wait = state.stamps_due.saturating_duration_since(now + burst * interval);
        if !wait.is_zero() {
            return Err(now + wait);
        }
        if state.is_writing {
            return Err(now + Duration::from_nanos(1));
        }
        state.stamps_due = state.stamps_due.max(now) + interval;
        Ok(state.begin_write())
    }

    /// Ends the use of the block, which has been written with this counter if it is given.
    pub(crate) fn end_write(&self, written: Option<u64>) {
        let mut state = self.lock();
        if let Some(counter) = written {
            state.flushable = counter;
            self.record.set_written(counter);
        }
        state.is_writing = false;
        self.block_is_free.notify_all();
    }

    pub(crate) fn note_durable(&self, counter: u64, flush_time: Option<Duration>) {
        let mut state = self.lock();
        state.flush_time =
            flush_time.map_or(state.flush_time, |time| (state.flush_time * 7 + time) / 8);
        self.record.set_flushed(self.record.flushed().max(counter));
    }

    /// After a failed flush the storage may lack the last stamp, whatever later flushes say.
    pub(crate) fn note_lost_writes(&self) {
        self.lock().flushable = 0;
    }
}

impl State {
    /// Takes the block for a write that raises its counter.
    pub(crate) fn begin_write(&mut self) -> Block {
        self.is_writing = true;
        self.block.counter = self.block.counter.get().saturating_add(1).into();
        self.block
    }
}
