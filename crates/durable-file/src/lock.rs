//! Waiting, for a bounded time, for a lock that another process holds.

use std::fs::{File, TryLockError};
use std::time::{Duration, Instant};
use std::{io, thread};

/// How long to wait for a process that was killed. It keeps its locks until the kernel has
/// finished its I/O and freed its memory, and a restart may come sooner.
pub const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

const RETRY_INTERVAL: Duration = Duration::from_millis(5);

/// Locks `file` exclusively with `flock`, until its last descriptor is closed.
///
/// Fails with [`io::ErrorKind::WouldBlock`] if another still holds the lock after `timeout`.
pub fn lock(file: &File, timeout: Duration) -> io::Result<()> {
    let attempt = || match file.try_lock() {
        Ok(()) => Ok(Some(())),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    };
    retry(timeout, attempt)?.ok_or_else(|| io::ErrorKind::WouldBlock.into())
}

/// Repeats `attempt` while it returns `Ok(None)`, which is also the result after `timeout`.
///
/// This serves other kinds of lock than [`lock`] takes, such as byte ranges and `O_EXCL`.
pub fn retry<T, E>(
    timeout: Duration,
    mut attempt: impl FnMut() -> Result<Option<T>, E>,
) -> Result<Option<T>, E> {
    let start = Instant::now();
    loop {
        match attempt()? {
            None if start.elapsed() < timeout => thread::sleep(RETRY_INTERVAL),
            outcome => return Ok(outcome),
        }
    }
}
