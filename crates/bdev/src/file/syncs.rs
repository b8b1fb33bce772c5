//! A file's syncs: one at a time, each for every request that was waiting when it began.
//!
//! Linux tells one caller of a failed write-back, once, and forgets the pages. Of two syncs at
//! once, or one after the other, the second would report success with the data lost.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::Duration;

use crate::{IoError, Opening, Request};

type Witness = Box<dyn FnOnce(IoError) + Send>;

#[derive(Default)]
struct State {
    /// The numbers of the last sync to begin and of the last to end.
    begun: u64,
    ended: u64,
    running: bool,
    /// The first failure, which is every later request's too.
    failure: Option<IoError>,
    /// Hears of it before any request does.
    witness: Option<Witness>,
    /// The channels that wait for the running sync to end.
    waiters: Vec<Waker>,
}

/// What all of a file's channels share.
#[derive(Clone, Default)]
pub(super) struct Syncs(Arc<Mutex<State>>);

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
            self.failure = Some(error);
            self.witness.take().into_iter().for_each(|witness| witness(error));
        }
    }
}

impl Syncs {
    /// Syncs `file` on this thread, in its turn among the channels' syncs.
    pub(super) fn run_here(&self, file: &std::fs::File) -> Result<(), IoError> {
        let mut state = self.lock();
        while state.running {
            drop(state);
            std::thread::sleep(Duration::from_millis(1));
            state = self.lock();
        }
        (state.begun, state.running) = (state.begun + 1, true);
        drop(state);
        let result = file.sync_data().map_err(Into::into);
        let mut state = self.lock();
        state.end(result);
        state.failure.map_or(Ok(()), Err)
    }

    pub(super) fn failure(&self) -> Option<IoError> {
        self.lock().failure
    }

    pub(super) fn fail(&self, error: IoError) {
        self.lock().fail(error);
    }

    pub(super) fn set_witness(&self, witness: Witness) {
        self.lock().witness = Some(witness);
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One channel's requests that wait for a sync.
pub(super) struct SyncQueue {
    shared: Syncs,
    /// Each with the number of the first sync that covers it.
    waiting: VecDeque<(u64, Request)>,
    /// Whether the running sync is this channel's.
    leading: bool,
    waker: Waker,
}

impl SyncQueue {
    pub(super) fn new(shared: &Syncs, opening: &Opening<'_>) -> Self {
        let waiting = VecDeque::with_capacity(opening.depth());
        Self { shared: shared.clone(), waiting, leading: false, waker: opening.waker().clone() }
    }

    pub(super) fn push(&mut self, request: Request) {
        self.waiting.push_back((self.shared.lock().begun + 1, request));
    }

    /// Returns the requests that a sync has covered. If this gives true, the caller is to start a
    /// sync and report its end.
    #[inline]
    pub(super) fn poll(&mut self, done: &mut Vec<Request>) -> bool {
        if self.waiting.is_empty() {
            return false;
        }
        let mut state = self.shared.lock();
        while let Some((_, mut request)) = self.waiting.pop_front_if(|(n, _)| *n <= state.ended) {
            request.set_result(state.failure.map_or(Ok(()), Err));
            done.push(request);
        }
        if self.waiting.is_empty() || self.leading {
            return false;
        }
        if !state.running {
            (state.begun, state.running, self.leading) = (state.begun + 1, true, true);
        } else if !state.waiters.iter().any(|waiter| waiter.will_wake(&self.waker)) {
            state.waiters.push(self.waker.clone());
        }
        self.leading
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
        let (witness, heard) = std::sync::mpsc::channel();
        a.shared.set_witness(Box::new(move |error| witness.send(error).unwrap()));
        for (queue, result) in [(&mut a, Err(IoError::NoSpace)), (&mut b, Ok(()))] {
            queue.push(Request::new());
            assert!(poll(queue).0);
            queue.sync_ended(result);
            assert_eq!(poll(queue), (false, vec![Err(IoError::NoSpace)]));
        }
        assert_eq!(heard.try_iter().collect::<Vec<_>>(), [IoError::NoSpace]);
    }
}
