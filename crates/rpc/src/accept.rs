//! Accepts connections, also when the process has run out of descriptors.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;
use tokio::net::{UnixListener, UnixStream};

/// A failed accept fails again at once unless given time.
const RETRY: Duration = Duration::from_millis(50);

/// How many peers can connect after the rest of the process has used up its descriptors.
const RESERVED_DESCRIPTORS: usize = 4;

pub(crate) struct Acceptor {
    listener: UnixListener,
    /// Descriptors that are held only to be closed when a connection needs one.
    reserve: Vec<OwnedFd>,
}

impl Acceptor {
    pub(crate) fn new(listener: std::os::unix::net::UnixListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self { listener: UnixListener::from_std(listener)?, reserve: Vec::new() })
    }

    /// Waits for the next peer. `free_descriptor` is called while one waits and the reserve is empty.
    pub(crate) async fn accept(&mut self, mut free_descriptor: impl FnMut()) -> UnixStream {
        self.refill();
        loop {
            let error = match self.listener.accept().await {
                Ok((stream, _)) => return stream,
                Err(error) => Errno::from_io_error(&error),
            };
            // Linux reports the lack of a descriptor whether or not a peer waits.
            if matches!(error, Some(Errno::MFILE | Errno::NFILE)) && self.has_waiting_peer() {
                if self.reserve.pop().is_some() {
                    continue;
                }
                free_descriptor();
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    fn refill(&mut self) {
        let spares = std::iter::from_fn(|| eventfd(0, EventfdFlags::CLOEXEC).ok());
        self.reserve.extend(spares.take(RESERVED_DESCRIPTORS - self.reserve.len()));
    }

    fn has_waiting_peer(&self) -> bool {
        poll(&mut [PollFd::new(&self.listener, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }
}
