//! Work that may block, on a thread of its own.
//!
//! tokio's `spawn_blocking` panics when the system has no thread to give.

use std::sync::Arc;
use std::{io, thread};

use parking_lot::Mutex;
use tokio::sync::oneshot;

#[derive(Debug, thiserror::Error)]
pub enum ThreadError {
    #[error("cannot start a thread: {0}; raise the daemon's limit on tasks, or try again")]
    Spawn(io::Error),
    #[error("a thread has panicked")]
    Panicked,
}

/// Fails if no thread can be had.
pub(crate) async fn run<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, ThreadError> {
    let (sender, result) = oneshot::channel();
    let spawned =
        thread::Builder::new().name("call".into()).spawn(move || drop(sender.send(work())));
    spawned.map_err(ThreadError::Spawn)?;
    result.await.map_err(|_| ThreadError::Panicked)
}

/// Does the work on the caller's thread if no other can be had.
pub(crate) async fn run_anyway<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, ThreadError> {
    let work = Arc::new(Mutex::new(Some(work)));
    let take_and_run = move || {
        let work = work.lock().take();
        work.map(|work| work()).ok_or(ThreadError::Panicked)
    };
    run(take_and_run.clone()).await.unwrap_or_else(|_| take_and_run())
}
