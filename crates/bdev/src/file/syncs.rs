//! A file's syncs: one at a time, each for every request that was waiting when it began.
//!
//! Linux tells one caller of a failed write-back, once, and forgets the pages. Of two syncs at
//! once, or one after the other, the second would report success with the data lost.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Waker;
use std::time::Duration;
use std::{fmt, io};

use parking_lot::{Mutex, MutexGuard};

use super::forecast::{Flushed, Forecast};
use super::steps::may_succeed_on_a_thread;
use crate::{IoError, Opening, Request};

type Callback = Box<dyn Fn(Option<IoError>) + Send>;

#[derive(Default)]
struct State {
    /// The numbers of the last sync to begin and of the last to end.
    begun: u64,
    ended: u64,
    running: bool,
    /// The first failure, which is every later request's too.
    failure: Option<IoError>,
    /// A copy of `failure` for reports, which must not wait while the callback writes to storage.
    reported: Arc<Mutex<Option<IoError>>>,
    /// The last sync before a failure was cleared, and what the requests that it covers still get.
    cleared: Option<(u64, IoError)>,
    /// Called for each change in `failure` before any request does.
    callback: Option<Callback>,
    /// The channels that wait for the running sync to end.
    waiters: Vec<Waker>,
}

pub(super) fn cause_of(error: &io::Error) -> IoError {
    io::Error::from_raw_os_error(error.raw_os_error().unwrap_or(libc::EIO)).into()
}

/// What all of a file's channels share.
#[derive(Clone)]
pub(super) struct Syncs {
    state: Arc<Mutex<State>>,
    reported: Arc<Mutex<Option<IoError>>>,
    changes: Arc<Changes>,
}

/// What writes tell the syncs. It is apart from `State`, since they must not wait for the callback.
#[derive(Default)]
struct Changes {
    forecast: Mutex<Forecast>,
    /// Whether each change that has ended since the last sync began was durable by itself.
    is_clean: AtomicBool,
}

impl Default for Syncs {
    fn default() -> Self {
        let state = State::default();
        let (reported, changes) = (state.reported.clone(), Arc::default());
        Self { reported, changes, state: Arc::new(state.into()) }
    }
}

impl fmt::Debug for Syncs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Syncs").finish_non_exhaustive()
    }
}

impl State {
    fn end(&mut self, result: Result<(), IoError>) {
        (self.ended, self.running) = (self.begun, false);
        result.unwrap_or_else(|error| self.fail(error));
        self.waiters.drain(..).for_each(Waker::wake);
    }

    #[cold]
    fn fail(&mut self, error: IoError) {
        if self.failure.is_none() {
            self.set_failure(Some(error));
        }
    }

    fn set_failure(&mut self, failure: Option<IoError>) {
        (self.failure, *self.reported.lock()) = (failure, failure);
        self.callback.iter().for_each(|callback| callback(failure));
    }

    /// A sync that found no space has dropped pages, so its error must not invite a retry.
    fn result(&self) -> Result<(), IoError> {
        match self.failure {
            None => Ok(()),
            Some(error) if error.is_transient() => Err(IoError::WritesLost),
            Some(error) => Err(error),
        }
    }
}

impl Syncs {
    /// Syncs `file` on this thread, in its turn among the channels' syncs.
    pub(super) fn run_here(&self, file: &std::fs::File) -> Result<(), IoError> {
        let mut state = self.lock_when_idle();
        (state.begun, state.running) = (state.begun + 1, true);
        drop(state);
        let result = file.sync_data().map_err(Into::into);
        let mut state = self.lock();
        state.end(result);
        state.result()
    }

    /// Runs `action`, which may hear of a failed write-back, while no sync does. It covers no
    /// request.
    pub(super) fn run_in_turn(&self, action: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        self.lock_when_idle().running = true;
        let result = action();
        self.lock().end(result.as_ref().map_err(cause_of).copied());
        result
    }

    /// Lets later syncs succeed. A sync that is running may still report the old loss, so this
    /// waits for its end.
    pub(super) fn clear_failure(&self) {
        let mut state = self.lock_when_idle();
        if let Err(error) = state.result() {
            state.cleared = Some((state.ended, error));
            state.set_failure(None);
            self.mark_dirty();
        }
    }

    fn lock_when_idle(&self) -> MutexGuard<'_, State> {
        loop {
            let state = self.lock();
            if !state.running {
                return state;
            }
            drop(state);
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Records a change that has ended, and that only a sync makes durable. Call this before
    /// anyone is told of that end.
    #[inline]
    pub(super) fn mark_dirty(&self) {
        // It is read first, so that the cores which write one file do not fight over it.
        if self.changes.is_clean.load(SeqCst) {
            self.changes.is_clean.store(false, SeqCst);
        }
    }

    pub(super) fn failure(&self) -> Option<IoError> {
        *self.reported.lock()
    }

    pub(super) fn fail(&self, error: IoError) {
        self.lock().fail(error);
    }

    pub(super) fn set_callback(&self, callback: Callback) {
        self.lock().callback = Some(callback);
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }
}

/// One channel's requests that wait for a sync.
pub(super) struct SyncQueue {
    shared: Syncs,
    /// The requests, each with the number of the first sync that covers it.
    waiting: VecDeque<(u64, Request)>,
    /// Whether the running sync is this channel's.
    leading: bool,
    /// Whether a write that was durable by itself has ended since this channel's last flush.
    has_durable_write: bool,
    waker: Waker,
}

impl SyncQueue {
    pub(super) fn new(shared: &Syncs, opening: &Opening<'_>) -> Self {
        let waiting = VecDeque::with_capacity(opening.depth());
        Self {
            shared: shared.clone(),
            waiting,
            leading: false,
            has_durable_write: false,
            waker: opening.waker().clone(),
        }
    }

    pub(super) fn push(&mut self, request: Request) {
        let (state, changes) = (self.shared.lock(), &self.shared.changes);
        // Only the flush that a durable write foresaw is spared its sync. Any other may be meant
        // for changes that came by another way than a channel.
        let is_covered = std::mem::take(&mut self.has_durable_write)
            && !state.running
            && changes.is_clean.load(SeqCst);
        if is_covered {
            changes.forecast.lock().flush();
        }
        self.waiting.push_back((if is_covered { state.ended } else { state.begun + 1 }, request));
    }

    /// Returns the requests that a sync has covered. If this gives true, the caller is to start a
    /// sync and report its end.
    #[inline]
    pub(super) fn poll(&mut self, done: &mut Vec<Request>) -> bool {
        if self.waiting.is_empty() {
            return false;
        }
        let mut state = self.shared.lock();
        while let Some((n, mut request)) = self.waiting.pop_front_if(|(n, _)| *n <= state.ended) {
            let cleared = state.cleared.filter(|&(last, _)| n <= last);
            request.set_result(cleared.map_or(state.result(), |(_, error)| Err(error)));
            done.push(request);
        }
        if self.waiting.is_empty() || self.leading {
            return false;
        }
        if !state.running {
            (state.begun, state.running, self.leading) = (state.begun + 1, true, true);
            self.shared.changes.is_clean.store(true, SeqCst);
            self.shared.changes.forecast.lock().flush();
        } else if !state.waiters.iter().any(|waiter| waiter.will_wake(&self.waker)) {
            state.waiters.push(self.waker.clone());
        }
        self.leading
    }

    /// Counts a write of `len` bytes that is about to start.
    #[inline]
    pub(super) fn forecast(&self, len: usize) -> Flushed {
        let changes = &self.shared.changes;
        match changes.forecast.lock().write(len) {
            Flushed::Next if !changes.is_clean.load(SeqCst) => Flushed::Soon,
            flushed => flushed,
        }
    }

    /// Records the end of a call that may have changed the file, even if it has failed.
    #[inline]
    pub(super) fn change_ended(&mut self, is_durable: bool) {
        match is_durable {
            true => self.has_durable_write = true,
            false => self.shared.mark_dirty(),
        }
    }

    /// Treats the failure of a write that syncs by itself as that of a sync, if other changes are
    /// not yet durable. Call this before [`Self::change_ended`].
    #[cold]
    pub(super) fn durable_write_failed(&self, error: &io::Error) {
        let cause = cause_of(error);
        let is_refused =
            matches!(error.raw_os_error(), Some(libc::EFAULT | libc::EINVAL | libc::EFBIG));
        if is_refused || cause.is_transient() || may_succeed_on_a_thread(error) {
            return;
        }
        let mut state = self.shared.lock();
        if state.running || !self.shared.changes.is_clean.load(SeqCst) {
            state.fail(cause);
        }
    }

    pub(super) fn sync_ended(&mut self, result: Result<(), IoError>) {
        self.leading = false;
        self.shared.lock().end(result);
    }

    pub(super) fn is_leading(&self) -> bool {
        self.leading
    }
}

#[cfg(test)]
mod tests {
    use executor::{Executor, PollMode};

    use super::*;

    fn two_channels() -> [SyncQueue; 2] {
        let (shared, executor) = (Syncs::default(), Executor::new(PollMode::Adaptive).unwrap());
        [(); 2].map(|()| SyncQueue::new(&shared, &Opening::new(executor.local(), Waker::noop(), 4)))
    }

    /// Whether it is to start a sync, and the results that it returned.
    fn poll(queue: &mut SyncQueue) -> (bool, Vec<Result<(), IoError>>) {
        let mut done = Vec::new();
        (queue.poll(&mut done), done.iter().map(Request::result).collect())
    }

    #[test]
    fn requests_share_the_next_sync_but_never_one_that_began_before_them() {
        let [mut a, mut b] = two_channels();
        a.push(Request::new());
        b.push(Request::new());
        assert_eq!([poll(&mut a), poll(&mut b)], [(true, vec![]), (false, vec![])]);
        b.push(Request::new());
        a.sync_ended(Ok(()));
        assert_eq!([poll(&mut a), poll(&mut b)], [(false, vec![Ok(())]), (true, vec![Ok(())])]);
        b.sync_ended(Ok(()));
        assert_eq!(poll(&mut b), (false, vec![Ok(())]));
    }

    #[test]
    fn a_failed_sync_fails_every_later_one_on_every_channel() {
        let [mut a, mut b] = two_channels();
        let (callback, heard) = std::sync::mpsc::channel();
        a.shared.set_callback(Box::new(move |error| callback.send(error).unwrap()));
        for (queue, result) in [(&mut a, Err(IoError::NoSpace)), (&mut b, Ok(()))] {
            queue.push(Request::new());
            assert!(poll(queue).0);
            queue.sync_ended(result);
            assert_eq!(poll(queue), (false, vec![Err(IoError::WritesLost)]));
        }
        assert_eq!(heard.try_iter().collect::<Vec<_>>(), [Some(IoError::NoSpace)]);
    }

    #[test]
    fn a_failed_durable_write_fails_later_flushes_only_if_it_may_have_lost_other_changes() {
        let [mut a, mut b] = two_channels();
        a.push(Request::new());
        assert!(poll(&mut a).0);
        a.sync_ended(Ok(()));
        a.durable_write_failed(&io::Error::from_raw_os_error(libc::EIO));
        b.change_ended(false);
        for errno in [libc::ENOSPC, libc::EAGAIN, libc::EFAULT] {
            a.durable_write_failed(&io::Error::from_raw_os_error(errno));
        }
        assert_eq!(a.shared.failure(), None);
        a.durable_write_failed(&io::Error::from_raw_os_error(libc::EIO));
        b.push(Request::new());
        assert!(poll(&mut b).0);
        b.sync_ended(Ok(()));
        assert_eq!(poll(&mut b), (false, vec![Err(IoError::Os(libc::EIO))]));
    }

    #[test]
    fn clearing_a_failure_spares_only_the_requests_of_later_syncs() {
        let [mut a, _] = two_channels();
        a.push(Request::new());
        assert!(poll(&mut a).0);
        a.sync_ended(Err(IoError::Os(libc::EIO)));
        a.shared.clear_failure();
        a.push(Request::new());
        assert_eq!(poll(&mut a), (true, vec![Err(IoError::Os(libc::EIO))]));
        a.sync_ended(Ok(()));
        assert_eq!(poll(&mut a), (false, vec![Ok(())]));
    }

    #[test]
    fn a_flush_needs_no_sync_only_after_a_durable_write_with_nothing_else_unsynced() {
        let [mut a, mut b] = two_channels();
        let mut flush = |is_durable: bool| {
            if is_durable {
                a.change_ended(true);
            }
            a.push(Request::new());
            let (syncs, mut results) = poll(&mut a);
            if syncs {
                a.sync_ended(Ok(()));
                results = poll(&mut a).1;
            }
            (syncs, results[0])
        };
        // What the file held when it was opened may not be durable.
        assert_eq!([true, true, false].map(&mut flush), [true, false, true].map(|it| (it, Ok(()))));
        b.change_ended(false);
        assert_eq!([true, true].map(&mut flush), [(true, Ok(())), (false, Ok(()))]);
        b.shared.fail(IoError::WritesLost);
        assert_eq!(flush(true), (false, Err(IoError::WritesLost)));
        b.shared.clear_failure();
        assert_eq!([true, true].map(&mut flush), [(true, Ok(())), (false, Ok(()))]);
    }

    #[test]
    fn a_flush_after_a_durable_write_waits_while_another_channels_sync_runs() {
        let [mut a, mut b] = two_channels();
        b.push(Request::new());
        assert!(poll(&mut b).0);
        a.change_ended(true);
        a.push(Request::new());
        assert_eq!(poll(&mut a), (false, vec![]));
    }
}
