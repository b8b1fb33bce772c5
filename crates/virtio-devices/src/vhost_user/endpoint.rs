//! Where a device's front ends come from: a socket that it listens on, or one that it calls.

use std::convert::Infallible;
use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use executor::{Local, Watch};
use futures_lite::future::pending;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::connection::Connection;
use crate::report::Report;

/// The wait before connecting again starts short, and doubles while no one listens.
const FIRST_RETRY: Duration = Duration::from_millis(10);
const LONGEST_RETRY: Duration = Duration::from_millis(500);

/// How long a second front end waits for the first to leave.
const DISCONNECT_GRACE: Duration = Duration::from_secs(1);

/// How a device and its VMM find each other.
#[derive(Debug)]
#[non_exhaustive]
pub enum Endpoint {
    /// The VMM connects to this socket.
    Listen(UnixListener),
    /// The VMM listens at this path. The device connects, and reconnects, whenever it can.
    Connect(PathBuf),
}

pub(super) enum OpenEndpoint {
    Listening(Watch<UnixListener>),
    Connecting(PathBuf),
}

impl OpenEndpoint {
    pub(super) fn new(local: &Local, endpoint: Endpoint) -> io::Result<Self> {
        match endpoint {
            Endpoint::Listen(listener) => {
                listener.set_nonblocking(true)?;
                Watch::socket(local, listener).map(Self::Listening)
            }
            Endpoint::Connect(path) => Ok(Self::Connecting(path)),
        }
    }

    /// The next front end. Failures are reported and tried again.
    pub(super) async fn next(&self, local: &Local, report: &Report) -> Connection {
        let mut wait = FIRST_RETRY;
        let mut last_failure = None;
        loop {
            let socket = match self {
                Self::Listening(listener) => listener.retry(|l| Ok(l.accept()?.0)).await,
                Self::Connecting(path) => {
                    // Before the first try too, or a peer that hangs up at once would keep us busy.
                    local.sleep(FIRST_RETRY).await;
                    connect(path)
                }
            };
            match socket.and_then(|socket| Connection::new(local, socket)) {
                Ok(connection) => return connection,
                Err(error) => {
                    use io::ErrorKind::{ConnectionRefused, NotFound, WouldBlock};
                    let is_absent =
                        matches!(error.kind(), NotFound | ConnectionRefused | WouldBlock);
                    if !is_absent && last_failure.replace(error.kind()) != Some(error.kind()) {
                        report.error(format_args!("cannot reach a VMM: {error}"));
                    }
                }
            }
            local.sleep(wait).await;
            wait = LONGEST_RETRY.min(wait * 2);
        }
    }

    /// Hangs up on front ends that come while another stays, so that they fail and do not hang.
    pub(super) async fn refuse_others(&self, local: &Local, report: &Report) -> Infallible {
        let Self::Listening(listener) = self else { return pending().await };
        loop {
            // An error here or below is met again, and reported, when the next front end is accepted.
            let _ = listener.retry(has_pending_connection).await;
            local.sleep(DISCONNECT_GRACE).await;
            let _ = listener
                .retry(|listener| {
                    while listener.accept().is_ok() {
                        report.error("turned away a second VMM; a device serves one at a time");
                    }
                    Ok(())
                })
                .await;
        }
    }
}

/// Never blocks, not even on a listener whose backlog is full.
fn connect(path: &Path) -> io::Result<UnixStream> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket.into())
}

fn has_pending_connection(listener: &UnixListener) -> io::Result<()> {
    match poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&Timespec::default()))? {
        0 => Err(io::ErrorKind::WouldBlock.into()),
        _ => Ok(()),
    }
}
