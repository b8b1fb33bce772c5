//! Work that is repeated on a thread of its own, for what the kernel sends no event about.

use std::convert::Infallible;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use engine::topology::Problem;

/// Dropping it ends the thread, and waits for that.
pub struct Ticker(Option<(mpsc::Sender<Infallible>, JoinHandle<()>)>);

impl Ticker {
    /// Calls `work` at once, and again after each pause that it returns.
    pub fn start(mut work: impl FnMut() -> Duration + Send + 'static) -> Result<Self, Problem> {
        let (stop, stopped) = mpsc::channel();
        let run = move || while stopped.recv_timeout(work()) == Err(RecvTimeoutError::Timeout) {};
        let thread = thread::Builder::new().name("sriov".into()).spawn(run).map_err(|error| {
            Problem::new(format_args!("cannot start a thread: {error}"), "raise the limit on tasks")
        })?;
        Ok(Self(Some((stop, thread))))
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
