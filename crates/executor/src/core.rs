//! An executor on a thread of its own.

use std::io;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use crate::{Executor, Handle, PollMode, affinity};

/// A thread that runs an [`Executor`]. Dropping it drops the executor's work and ends the thread.
#[derive(Debug)]
pub struct Core {
    handle: Handle,
    thread: Option<JoinHandle<()>>,
}

impl Core {
    /// Starts a thread called `name`, pinned to `cpu` if there is one.
    pub fn spawn(name: &str, cpu: Option<usize>, mode: PollMode) -> io::Result<Self> {
        let (report, started) = mpsc::channel();
        let thread = thread::Builder::new().name(name.replace('\0', "")).spawn(move || {
            // Pinned first, so that the executor's memory is on this CPU's node.
            match cpu.map_or(Ok(()), affinity::pin).and_then(|()| Executor::new(mode)) {
                Ok(mut executor) => {
                    drop(report.send(Ok(executor.local().handle())));
                    executor.run();
                }
                Err(error) => drop(report.send(Err(error))),
            }
        })?;
        let handle = started.recv().map_err(io::Error::other)??;
        Ok(Self { handle, thread: Some(thread) })
    }

    /// The way to give this core work.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        self.handle.send(|local| local.stop());
        // The last owner may be work on the core itself, which cannot wait for its own end.
        if let Some(thread) = self.thread.take_if(|t| t.thread().id() != thread::current().id()) {
            drop(thread.join());
        }
    }
}
