//! An array whose manager and channels all run on the test's thread, a step at a time, so that a
//! seed decides everything.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use bdev::{Bdev, Channel, IoError, Op, Opening, Request};
use executor::{Executor, PollMode};
use guest_mem::Scatter;

use super::TIME;
use crate::shared::CachedView;
use crate::stripe::member_io::MemberChannels;
use crate::stripe::{RepairMode, RepairStats, StripeBatch};
use crate::{Array, ArrayOptions, Error, Member, manager};

/// More turns than anything here takes.
const CLOSE_TIMEOUT: usize = 100_000;

/// Dropping it ends everything at once, as a kill would.
pub(super) struct SteppedArray {
    pub(super) array: Array,
    pub(super) executor: Executor,
}

impl SteppedArray {
    pub(super) fn open(options: &ArrayOptions, members: Vec<Member>) -> Result<Self, Error> {
        let mut executor = Executor::without_io_uring(PollMode::Adaptive).unwrap();
        let (local, opened) = (executor.local().clone(), Rc::new(RefCell::new(None)));
        let slot = opened.clone();
        let ready = move |result| *slot.borrow_mut() = Some(result);
        local.spawn(manager::manage(local.clone(), options.clone(), members, ready));
        let shared = turn_until(&mut executor, || opened.take())?;
        Ok(Self { array: Array { shared, manager: Arc::new(()) }, executor })
    }

    pub(super) fn channel(&self, depth: usize) -> Box<dyn Channel> {
        self.array.open(&Opening::new(self.executor.local(), Waker::noop(), depth)).unwrap()
    }

    /// Runs one request over `data`.
    pub(super) fn run(&mut self, op: Op, offset: u64, data: &Scatter) -> Result<(), IoError> {
        let (mut channel, mut request, mut done) = (self.channel(1), Request::new(), Vec::new());
        request.data_mut().assign(data, 0..data.len()).unwrap();
        request.prepare(op, offset);
        channel.submit(request);
        turn_until(&mut self.executor, || {
            channel.poll(&mut done);
            done.pop().map(|request| request.result())
        })
    }

    pub(super) fn add(&mut self, member: Member, force: bool) -> Result<(), Error> {
        let answer = self.array.start_adding(member, force);
        turn_until(&mut self.executor, || answer.try_recv().ok())
    }

    /// Lets the background work end.
    pub(super) fn settle(&mut self) {
        let shared = &self.array.shared;
        turn_until(&mut self.executor, || {
            let state = shared.state();
            let is_idle = manager::resync::progress(&state.table).is_none();
            (is_idle && state.written >= state.requested).then_some(())
        });
    }

    /// The rows whose members in sync disagree.
    pub(super) fn mismatches(&mut self) -> u64 {
        let (local, shared) = (self.executor.local().clone(), self.array.shared.clone());
        self.executor.block_on(async move {
            let waker = std::future::poll_fn(|cx| cx.waker().clone().into()).await;
            let channels = MemberChannels::new(&Opening::new(&local, &waker, 8));
            let mut stripes =
                StripeBatch::new(&CachedView::new(&shared, None), channels, 4).unwrap();
            let mut stats = RepairStats::default();
            for group in shared.geometry.groups() {
                let rows = 0..shared.geometry.rows[0];
                stripes.repair_range(group, rows, RepairMode::Check, &mut stats).await.unwrap();
            }
            stats.mismatched + stats.unreadable
        })
    }
}

/// Moves the time on, if it stands still, and has every task look at it.
pub(super) fn pass(time: Duration, manager: &Waker) {
    if let Some(now) = TIME.get() {
        TIME.set(Some(now + time));
        manager.wake_by_ref();
    }
}

pub(super) fn turn_until<T>(executor: &mut Executor, mut look: impl FnMut() -> Option<T>) -> T {
    let step = |turn| {
        look().or_else(|| {
            if turn > CLOSE_TIMEOUT / 20 {
                // A file is waiting for a helper thread.
                std::thread::sleep(Duration::from_millis(1));
            }
            executor.turn();
            None
        })
    };
    (0..CLOSE_TIMEOUT).find_map(step).expect("the array is stuck")
}
