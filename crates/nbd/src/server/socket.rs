//! A client's socket: reading it in bounded steps, and knowing when that is worth a system call.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Wake, Waker};

use executor::{Local, Watch};

use crate::stream::Stream;

/// The most reads of a TLS socket in one turn. Each brings about 4 KiB.
const TLS_READS: usize = 16;

pub(super) struct Client {
    pub(super) stream: Stream,
    /// A duplicate of the stream's socket, for watching it.
    pub(super) socket: Arc<OwnedFd>,
    /// What the log calls the client.
    pub(super) name: String,
}

impl Client {
    pub(super) fn new(stream: Stream, name: String) -> io::Result<Self> {
        Ok(Self { socket: Arc::new(stream.as_fd().try_clone_to_owned()?), stream, name })
    }

    /// Returns the count of bytes, and whether another read may give more without a new event.
    #[inline]
    pub(super) fn read(&mut self, bytes: &mut [u8]) -> io::Result<(usize, bool)> {
        let mut budget = TLS_READS;
        let count = self.stream.read_bounded(bytes, &mut budget)?;
        Ok((count, count > 0 || budget == 0))
    }
}

/// Tells a poller whether its socket has had an event, so that an idle client costs a spinning core
/// no system calls.
pub(super) struct Readiness {
    signal: Arc<Signal>,
    _watch: Watch<Arc<OwnedFd>>,
}

/// Only the poller's own thread touches `has_event`.
struct Signal {
    has_event: AtomicBool,
    poller: Waker,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.has_event.store(true, Relaxed);
        self.poller.wake_by_ref();
    }
}

impl Readiness {
    pub(super) fn watch(local: &Local, client: &Client, poller: &Waker) -> io::Result<Self> {
        let signal = Arc::new(Signal { has_event: true.into(), poller: poller.clone() });
        let watch = Watch::on_socket(local, client.socket.clone(), &signal.clone().into())?;
        Ok(Self { signal, _watch: watch })
    }

    /// Whether there has been an event since the last call. The first call says that there has.
    #[inline]
    pub(super) fn take(&self) -> bool {
        let has_event = self.signal.has_event.load(Relaxed);
        self.signal.has_event.store(false, Relaxed);
        has_event
    }
}
