//! Passing a device to another process without closing its connection, since some servers exit
//! when their last client leaves.
//!
//! The process that hands over waits for nothing. It passes on the bytes that it has not sent or
//! parsed, and the next process finishes those requests before it sends its own.

mod format;
mod unanswered;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bdev::Info;
use guest_mem::Shared;
use rustix::fs::{MemfdFlags, memfd_create};

use self::format::{Saved, SocketKind, USAGE_WORD};
pub(super) use self::unanswered::Unanswered;
use super::Nbd;
use super::handshake::ExportParams;
use super::link::Link;
use crate::{Error, words};

/// The values of a [`UsageMark`].
const UNTOUCHED: u64 = 0;
const IDLE: u64 = 1;
const BUSY: u64 = 2;

/// A word that tells the sender of a socket whether a request is on it. If the receiver dies, the
/// sender can then use the socket again, which would be unsafe after half of a request.
pub(super) struct UsageMark(Shared<AtomicU64>);

impl UsageMark {
    #[inline]
    pub(super) fn set_busy(&self, is_busy: bool) {
        words::store(&self.0[USAGE_WORD], if is_busy { BUSY } else { IDLE });
    }
}

/// The connection that the last process has left.
pub(super) enum InheritedSocket {
    Usable(OwnedFd, ExportParams, Unanswered, UsageMark),
    /// The socket has a TLS session, or requests that no one can finish. It stays open only until
    /// the server has accepted the next.
    Unusable {
        socket: OwnedFd,
        may_have_writes: bool,
    },
}

/// The contents of the descriptors from [`Nbd::hand_over`].
pub(super) struct Inherited {
    pub(super) info: Info,
    pub(super) history: File,
    pub(super) socket: Option<InheritedSocket>,
}

fn memfd(contents: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create("nbd-handover", MemfdFlags::CLOEXEC)?);
    file.write_all(contents).map(|()| file)
}

/// Reads a whole memfd, and leaves the offset that it shares with other processes alone.
pub(super) fn read_memfd(file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?];
    file.read_exact_at(&mut bytes, 0).map(|()| bytes)
}

impl Inherited {
    pub(super) fn read(fds: &[impl AsFd]) -> io::Result<Self> {
        let damaged = || io::Error::other("it is damaged, or of a later version");
        let mut fds = fds.iter().map(|fd| fd.as_fd().try_clone_to_owned());
        let state = File::from(fds.next().ok_or_else(damaged)??);
        let history = File::from(fds.next().ok_or_else(damaged)??);
        let Saved { info, kind, params, unanswered } =
            Saved::decode(&read_memfd(&state)?).ok_or_else(damaged)?;
        let mark = UsageMark(words::map_open(state, USAGE_WORD + 1)?);
        let usage = words::load(&mark.0[USAGE_WORD]);
        let socket = fds.next().transpose()?.map(|socket| match (kind, usage) {
            (SocketKind::Plain, UNTOUCHED) => {
                InheritedSocket::Usable(socket, params, unanswered, mark)
            }
            (SocketKind::Plain, IDLE) => {
                InheritedSocket::Usable(socket, params, Unanswered::default(), mark)
            }
            _ => InheritedSocket::Unusable { socket, may_have_writes: kind != SocketKind::IdleTls },
        });
        Ok(Self { info, history, socket })
    }
}

/// The first descriptor and the socket, if there is one. This changes nothing.
fn export_connection(link: &Link, info: Info) -> io::Result<(OwnedFd, Option<OwnedFd>)> {
    let Some(connection) = &link.connection else {
        // Only the end of that socket tells the next process that its changes can no longer land.
        let last = link.last_socket.upgrade().filter(|_| link.has_abandoned_writes);
        let last = last.map(|socket| socket.try_clone()).transpose()?;
        let kind = if last.is_some() { SocketKind::Busy } else { SocketKind::Plain };
        let (params, unanswered) = Default::default();
        return Ok((memfd(&Saved { info, kind, params, unanswered }.encode())?.into(), last));
    };
    let (kind, unanswered) = match connection.stream.is_tls() {
        false => (SocketKind::Plain, link.unanswered()),
        // A server may write the cache of a connection back when that ends.
        true if link.changes > 0 || !link.history.unflushed.is_empty() => {
            (SocketKind::Busy, Unanswered::default())
        }
        true => (SocketKind::IdleTls, Unanswered::default()),
    };
    let saved = Saved { info, kind, params: connection.params, unanswered };
    Ok((memfd(&saved.encode())?.into(), Some(connection.stream.as_fd().try_clone_to_owned()?)))
}

impl Nbd {
    /// Closes the device, and returns its connection and its unflushed writes as descriptors for
    /// [`Options::take_over`](super::Options::take_over). This never waits for the server.
    ///
    /// If the process that gets them dies, copies of the descriptors can be taken over again. If
    /// this fails, the device is still to be [closed](Self::close).
    pub fn hand_over(&self) -> Result<Vec<OwnedFd>, Error> {
        let failed = |error| {
            let cause = format!("cannot hand the connection over: {error}");
            Error::new(cause, "raise the limits on open files and memory")
        };
        let mut link = self.0.link();
        if self.0.is_closed() {
            return Err(Error::closed());
        }
        let (state, socket) = export_connection(&link, self.0.shape.info()).map_err(failed)?;
        let mut history = memfd(&[]).map_err(failed)?;

        // Under the lock, or the reconnector would take leave of the server.
        self.0.is_closed.store(true, Relaxed);
        drop(link.take_connection(Error::closed(), std::time::Instant::now()));
        link.wake_reconnector();
        link.forget_given_up();
        let has_abandoned_writes = link.has_abandoned_writes;
        let written = history.write_all(&link.history.export(has_abandoned_writes));
        match (link.history.save(has_abandoned_writes), written) {
            (Err(error), Err(_)) => return Err(Error::unsaved(&error)),
            (Err(error), Ok(())) => tracing::warn!("{}: {}", self.0.label, Error::unsaved(&error)),
            // An empty file sends the next process to the state directory.
            (Ok(()), Err(_)) => history.set_len(0).map_err(failed)?,
            (Ok(()), Ok(())) => {}
        }
        Ok([state, history.into()].into_iter().chain(socket).collect())
    }
}
