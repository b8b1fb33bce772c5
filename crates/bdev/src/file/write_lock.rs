//! Who may write a migratable file now.
//!
//! Several processes have such a file open, and one of them holds its write lock. A process wants
//! that while it has a [`WriteClaim`]. Taking and releasing the lock can block, so a short-lived
//! thread does that.

use std::fs::File;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{io, thread};

use durable_file::LOCK_TIMEOUT;
use parking_lot::{Mutex, MutexGuard};

use super::syncs::Syncs;
use super::{cache, lock};
use crate::IoError;

/// The pause between tries grows with the wait, so that a handover is quick and a long wait cheap.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// The state of a file's one-writer lock in this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LockState {
    /// This process has the lock.
    Held,
    /// This process does not have the lock of a migratable file, and has no use for it.
    Released,
    /// This process waits for another process to give the lock up.
    Awaited,
    /// This process wants the lock, and the filesystem fails to give it.
    Unavailable(IoError),
    /// This process has no use for the lock, and keeps it because what it wrote could not be made
    /// durable. The next writer would not be told of that loss.
    Withheld(IoError),
}

#[derive(Debug, Default)]
struct State {
    is_migratable: bool,
    is_held: bool,
    claims: usize,
    /// Counts the claims there have been.
    generation: u64,
    has_worker: bool,
    /// Since when tries have failed.
    denied_since: Option<Instant>,
    failure: Option<IoError>,
    waiters: Vec<Waker>,
}

#[derive(Debug)]
pub(super) struct WriteLock {
    file: Arc<File>,
    syncs: Syncs,
    state: Mutex<State>,
    /// Held around calls that change the file's locks. No core takes it.
    locking: Mutex<()>,
}

impl WriteLock {
    /// The state of a file that was locked in the way that `is_migratable` says.
    pub(super) fn new(file: Arc<File>, syncs: Syncs, is_migratable: bool) -> Arc<Self> {
        let state = State { is_migratable, is_held: !is_migratable, ..State::default() };
        Arc::new(Self { file, syncs, state: state.into(), locking: Mutex::default() })
    }

    pub(super) fn claim(self: &Arc<Self>) -> WriteClaim {
        let mut state = self.state();
        (state.claims, state.generation) = (state.claims + 1, state.generation + 1);
        self.start_worker(&mut state);
        WriteClaim(self.clone())
    }

    /// Claims a write lock that came with the descriptor.
    pub(super) fn inherit(self: &Arc<Self>) -> WriteClaim {
        self.state().is_held = true;
        self.claim()
    }

    pub(super) fn lock_state(&self) -> LockState {
        let state = self.state();
        match (state.is_held, state.claims > 0, state.failure) {
            (true, false, Some(error)) => LockState::Withheld(error),
            (true, ..) => LockState::Held,
            (false, false, _) => LockState::Released,
            (false, true, None) => LockState::Awaited,
            (false, true, Some(error)) => LockState::Unavailable(error),
        }
    }

    pub(super) fn is_letting_go(&self) -> bool {
        let state = self.state();
        state.has_worker && state.claims == 0
    }

    pub(super) fn set_migratable(self: &Arc<Self>, is_migratable: bool) -> io::Result<()> {
        if self.state().is_migratable == is_migratable {
            return Ok(());
        }
        let _locking = self.locking.lock();
        if is_migratable {
            lock::admit_peers(&self.file)?;
        } else {
            lock::exclude_peers(&self.file)?;
            if !self.state().is_held {
                cache::forget_stale_pages(&self.file);
            }
        }
        let mut state = self.state();
        (state.is_migratable, state.is_held) = (is_migratable, true);
        (state.denied_since, state.failure) = (None, None);
        state.waiters.drain(..).for_each(Waker::wake);
        self.start_worker(&mut state);
        Ok(())
    }

    /// Starts a worker to take or release the write lock, if either is due.
    fn start_worker(self: &Arc<Self>, state: &mut State) {
        if !state.has_worker && state.is_change_due() {
            state.has_worker = true;
            let this = self.clone();
            let work = move || {
                // Staying on a polling core's CPU would be slower, and no less right.
                let _ = executor::unpin();
                while this.step() {}
            };
            if thread::Builder::new().name("file-lock".into()).spawn(work).is_err() {
                self.clone().step_on_the_pool();
            }
        }
    }

    /// With no thread to be had, borrows one of the file I/O pool for a step at a time.
    fn step_on_the_pool(self: Arc<Self>) {
        executor::run_on_io_thread(move || {
            if self.step() {
                self.step_on_the_pool();
            }
        });
    }

    /// Makes one attempt to take or release the lock. Returns false once neither is due.
    fn step(&self) -> bool {
        let locking = self.locking.lock();
        let mut state = self.state();
        if !state.is_change_due() {
            (state.has_worker, state.denied_since) = (false, None);
            return false;
        }
        let (is_held, generation) = (state.is_held, state.generation);
        drop(state);
        if is_held {
            self.release(generation);
        } else if let Some(waited) = self.take() {
            drop(locking);
            thread::sleep((waited / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
        }
        true
    }

    /// Tries the write lock. If another process holds it, returns for how long tries have failed.
    fn take(&self) -> Option<Duration> {
        let taken = lock::try_write_lock(&self.file).map_err(IoError::from);
        if taken == Ok(true) {
            cache::forget_stale_pages(&self.file);
        }
        let mut state = self.state();
        (state.is_held, state.failure) = (taken == Ok(true), taken.err());
        state.denied_since =
            (!state.is_held).then(|| state.denied_since.unwrap_or_else(Instant::now));
        if state.is_held || state.is_overdue() {
            state.waiters.drain(..).for_each(Waker::wake);
        }
        state.denied_since.map(|since| since.elapsed())
    }

    /// The next writer may be on another host, which sees only what has reached the storage.
    fn release(&self, generation: u64) {
        let synced = self.syncs.run_here(&self.file);
        let mut state = self.state();
        state.failure = synced.err();
        // A claim that came during the sync may have written.
        if synced.is_ok() && state.generation == generation {
            state.is_held = false;
            drop(state);
            if let Err(error) = lock::release_write_lock(&self.file) {
                let mut state = self.state();
                (state.is_held, state.failure) = (true, Some(error.into()));
                state.waiters.drain(..).for_each(Waker::wake);
            }
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }
}

impl State {
    fn is_change_due(&self) -> bool {
        let is_due = match self.is_held {
            true => self.claims == 0 && self.failure.is_none(),
            false => self.claims > 0,
        };
        self.is_migratable && is_due
    }

    /// Whether the other writer is more than a killed process that the kernel is still ending.
    fn is_overdue(&self) -> bool {
        self.denied_since.is_some_and(|since| since.elapsed() > LOCK_TIMEOUT)
    }
}

/// A request to be the writer of a device's storage. Once granted, it stays so until it is dropped.
///
/// A migratable [`File`](crate::File) gives its lock up when its last claim is gone.
#[derive(Debug)]
#[must_use = "the claim ends when this is dropped"]
pub struct WriteClaim(Arc<WriteLock>);

impl WriteClaim {
    /// Whether the claim is granted. If not, `waker` is woken when it may be.
    pub fn is_granted(&self, waker: &Waker) -> bool {
        let mut state = self.0.state();
        if state.is_held {
            return true;
        }
        self.0.start_worker(&mut state);
        if !state.waiters.iter().any(|waiter| waiter.will_wake(waker)) {
            state.waiters.push(waker.clone());
        }
        false
    }

    pub(super) fn is_overdue(&self) -> bool {
        self.0.state().is_overdue()
    }
}

impl Drop for WriteClaim {
    fn drop(&mut self) {
        let mut state = self.0.state();
        state.claims -= 1;
        if state.claims == 0 {
            state.waiters.clear();
        }
        self.0.start_worker(&mut state);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_letting_go_from_the_last_claims_end_until_the_lock_is_free() {
        let write_lock =
            WriteLock::new(tempfile::tempfile().unwrap().into(), Syncs::default(), true);
        write_lock.state().is_held = true;
        let (claim, stall) = (write_lock.claim(), write_lock.locking.lock());
        assert!(!write_lock.is_letting_go());
        drop(claim);
        assert!(write_lock.is_letting_go());
        drop(stall);
        while write_lock.is_letting_go() {
            thread::yield_now();
        }
        assert_eq!(write_lock.lock_state(), LockState::Released);
    }

    #[test]
    fn the_lock_stays_where_a_sync_has_failed() {
        let (_reader, unsyncable) = io::pipe().unwrap();
        let file = Arc::new(File::from(std::os::fd::OwnedFd::from(unsyncable)));
        let write_lock = WriteLock::new(file, Syncs::default(), true);
        write_lock.state().is_held = true;
        while write_lock.step() {}
        assert_eq!(write_lock.lock_state(), LockState::Withheld(IoError::Os(libc::EINVAL)));
        assert!(write_lock.claim().is_granted(Waker::noop()));
    }
}
