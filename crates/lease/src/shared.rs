//! The state of a held lease, which its channels and its thread share.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::Waker;
use std::time::{Duration, Instant};

use bdev::{Bdev, IoError};
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::block::Block;
use crate::budget::StampBudget;
use crate::record::Record;

/// What a flush must do so that its stamp follows every write that it covers.
#[expect(clippy::large_enum_variant, reason = "it is matched at once, and never stored")]
pub(crate) enum FlushStamp {
    /// The flush goes ahead with no stamp.
    Skip,
    /// The flush follows a write of this block.
    Write(Block),
    /// The block is in use. The channel is woken when it is free.
    Wait,
}

pub(crate) struct Shared {
    pub(crate) base: Arc<dyn Bdev>,
    pub(crate) offset: u64,
    pub(crate) label: String,
    pub(crate) record: Record,
    epoch: Instant,
    /// The end of the right to use the storage, in nanoseconds from `epoch`.
    valid_until: AtomicU64,
    /// Whether a write has ended, on any channel, since the last stamp for a flush began.
    pub(crate) has_new_writes: AtomicBool,
    state: Mutex<State>,
    pub(crate) closing: Condvar,
    block_is_free: Condvar,
}

pub(crate) struct State {
    /// The block as it was last sent.
    pub(crate) block: Block,
    /// Whether a channel or the thread is using the block. Two writes could land in either order.
    pub(crate) is_writing: bool,
    /// Whether that use is a stamp for a flush.
    is_stamping_flush: bool,
    pub(crate) is_closing: bool,
    /// Why the last heartbeat failed.
    pub(crate) failure: Option<IoError>,
    /// The counter that the next flush makes durable.
    pub(crate) flushable: u64,
    /// The channels that hold requests until the lease is renewed or the block is free.
    waiters: Vec<Waker>,
    budget: StampBudget,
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
            is_stamping_flush: false,
            is_closing: false,
            failure: None,
            flushable: record.written(),
            waiters: Vec::new(),
            budget: StampBudget::new(epoch),
        };
        let valid_until = if base.is_exclusive() { u64::MAX } else { 0 }.into();
        Self {
            base,
            offset,
            label,
            record,
            epoch,
            valid_until,
            has_new_writes: false.into(),
            state: state.into(),
            closing: Condvar::new(),
            block_is_free: Condvar::new(),
        }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Locks the state once no one is using the block.
    pub(crate) fn await_block(&self) -> MutexGuard<'_, State> {
        let mut state = self.lock();
        self.block_is_free.wait_while(&mut state, |state| state.is_writing);
        state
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

    /// The block for a stamp beside a write, or the time before which there is none.
    pub(crate) fn begin_write_stamp(&self, now: Instant) -> Result<Block, Instant> {
        let mut state = self.lock();
        if !state.budget.allows_write_stamp(now) {
            return Err(now + state.budget.interval());
        }
        if state.is_writing {
            return Err(now + Duration::from_nanos(1));
        }
        state.budget.charge_write_stamp();
        Ok(state.begin_write())
    }

    /// Decides on the stamp for a flush. A stamp beside a write cannot stand for it, since a copy
    /// may have that stamp and lack the write.
    pub(crate) fn begin_flush_stamp(&self, now: Instant, waker: &Waker) -> FlushStamp {
        let mut state = self.lock();
        let is_due = self.has_new_writes.load(Ordering::SeqCst);
        let is_due = is_due && state.budget.allows_flush_stamp(now);
        if state.is_stamping_flush || is_due && state.is_writing {
            state.add_waiter(waker);
            return FlushStamp::Wait;
        }
        if !is_due {
            return FlushStamp::Skip;
        }
        self.has_new_writes.store(false, Ordering::SeqCst);
        state.is_stamping_flush = true;
        state.budget.charge_flush_stamp(now);
        FlushStamp::Write(state.begin_write())
    }

    /// Ends the use of the block, which has been written with this counter if it is given.
    pub(crate) fn end_write(&self, written: Option<u64>) {
        let mut state = self.lock();
        if let Some(counter) = written {
            state.flushable = counter;
            self.record.set_written(counter);
        } else if state.is_stamping_flush {
            self.has_new_writes.store(true, Ordering::SeqCst);
        }
        (state.is_writing, state.is_stamping_flush) = (false, false);
        self.block_is_free.notify_all();
        state.waiters.drain(..).for_each(Waker::wake);
    }

    /// Records a durable counter. `flush` is the time that a user's flush took, if one did that.
    pub(crate) fn note_durable(&self, counter: u64, flush: Option<Range<Instant>>) {
        let mut state = self.lock();
        if let Some(Range { start, end }) = flush {
            state.budget.note_flush(start, end);
        }
        self.record.set_flushed(self.record.flushed().max(counter));
    }

    /// After a failed flush the storage may lack the last stamp, whatever later flushes say. A new
    /// stamp would hide that, so there is none until there are new writes.
    pub(crate) fn note_lost_writes(&self) {
        self.lock().flushable = 0;
        self.has_new_writes.store(false, Ordering::SeqCst);
    }
}

impl State {
    pub(crate) fn add_waiter(&mut self, waker: &Waker) {
        if !self.waiters.iter().any(|it| it.will_wake(waker)) {
            self.waiters.push(waker.clone());
        }
    }

    /// Takes the block for a write that raises its counter.
    pub(crate) fn begin_write(&mut self) -> Block {
        self.is_writing = true;
        self.block.counter = self.block.counter.get().saturating_add(1).into();
        self.block
    }
}
