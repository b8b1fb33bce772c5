//! A bdev whose data is on an NBD server.

mod channel;
mod handover;
mod handshake;
mod history;
mod jobs;
mod link;
mod options;
mod reconnect;
mod repair;
mod resume;

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{fmt, io};

use bdev::{Bdev, Channel, Info, Opening, Shape, checked};
use parking_lot::{Mutex, MutexGuard};

use self::link::{Link, LinkStatus};
pub use self::options::{Options, Past};
use self::{channel::NbdChannel, handshake::ExportParams};
use crate::wire::can;
use crate::{ClientTls, Error, Uri};

/// The longest that [`Nbd::status`] waits for the link.
const STATUS_TIMEOUT: Duration = Duration::from_millis(200);

/// The state that a device, its channels and its reconnector share.
struct Shared {
    link: Mutex<Link>,
    status: Arc<LinkStatus>,
    shape: Shape,
    uri: Uri,
    tls: Option<ClientTls>,
    label: String,
    /// 0 means that the user has set no timeout.
    timeout_millis: AtomicU64,
    needs_flush: AtomicBool,
    /// Whether the link's fence stands for a disk that is not the right one. It changes only while
    /// the link is locked.
    is_refusing: AtomicBool,
    wakeup: Arc<OwnedFd>,
    is_closed: AtomicBool,
}

impl Shared {
    fn link(&self) -> MutexGuard<'_, Link> {
        self.link.lock()
    }

    fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    fn timeout(&self) -> Option<Duration> {
        Some(Duration::from_millis(self.timeout_millis.load(Relaxed))).filter(|it| !it.is_zero())
    }

    fn fit(&self, params: ExportParams) -> Result<u64, Error> {
        fit(params, self.shape.info(), self.needs_flush.load(Relaxed))
    }

    /// Fails all requests, since the server has another disk, and returns that reason.
    fn refuse(&self) -> Error {
        let cause = "the export lacks writes that were flushed, so it is another disk, an older \
                     copy, or one that another host has written";
        let why = Error::new(cause, "serve the right disk there");
        let mut link = self.link();
        if !self.is_refusing.swap(true, Relaxed) {
            tracing::error!("{}: {why}", self.label);
        }
        link.fence = Some(why.clone());
        link.wake(|_| true);
        why
    }

    fn lift_refusal(&self) {
        self.link().fence.take_if(|_| self.is_refusing.swap(false, Relaxed));
    }
}

/// The size that a device shaped as `info` has on this export, if it can use the export.
fn fit(params: ExportParams, info: Info, needs_flush: bool) -> Result<u64, Error> {
    let (block, ExportParams { least, most, size, .. }) = (info.block_size().bytes(), params);
    if least > block || most < block {
        let cause = format!("the server takes {least} to {most} bytes at a time, and not {block}");
        Err(Error::new(cause, "give a block size that it takes, or change the server's"))
    } else if size < info.size() {
        let cause = format!("the export has {size} bytes, where {} are needed", info.size());
        Err(Error::new(cause, "serve the right disk there"))
    } else if params.has(can::READ_ONLY) && !info.read_only() {
        Err(Error::new("the export has become read-only", "serve it for writing"))
    } else if needs_flush && !params.has(can::FLUSH) && !info.read_only() {
        let remedy = "turn flushing on there (for nbd-server, `flush = true`), set read_only, or \
                      set needs_flush = false if it stores each write before it answers";
        Err(Error::new("the server cannot flush, so it could lose any write", remedy))
    } else {
        Ok(size - size % u64::from(block))
    }
}

/// An export of an NBD server.
///
/// A request that gets no further for 30 s fails as [`Unavailable`](bdev::IoError::Unavailable), and
/// once the server has been away for that long, new ones fail at once. Flushes, and requests that
/// are failfast or hurried, wait only 250 ms for a server that is away. The device reconnects by
/// itself, for as long as it lives, and first makes again every change that was not flushed.
pub struct Nbd(Arc<Shared>);

/// A device's connection at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// Why there is no connection.
    pub trouble: Option<Error>,
    /// Why every request fails as [`Fenced`](bdev::IoError::Fenced).
    pub fence: Option<Error>,
    /// Whether the export is not used because it has shrunk or lacks flushed writes.
    pub is_other_disk: bool,
    /// Whether writes are lost, which no flush has reported yet.
    pub has_lost_writes: bool,
    /// How many connections the device has had.
    pub connections: u64,
    /// The bytes that the device keeps until the server has flushed them.
    pub unflushed: u64,
}

impl Nbd {
    /// The first step in opening a device.
    pub fn options() -> Options {
        Options::default()
    }

    /// The state of the connection. This waits neither for the server nor for the state files.
    pub fn status(&self) -> Status {
        let Some(link) = self.0.link.try_lock_for(STATUS_TIMEOUT) else {
            let why = || Error::new("its state files are slow", "check the state directory");
            return Status {
                trouble: (!self.is_reachable()).then(why),
                fence: None,
                is_other_disk: self.0.is_refusing.load(Relaxed),
                has_lost_writes: false,
                connections: self.0.status.connections(),
                unflushed: 0,
            };
        };
        Status {
            trouble: link.trouble.as_ref().map(|(why, _)| why.clone()),
            fence: link.fence.clone(),
            is_other_disk: self.0.is_refusing.load(Relaxed) || link.has_shrunk,
            has_lost_writes: link.history.has_lost_writes(),
            connections: link.status.connections(),
            unflushed: link.history.unflushed.size() as u64,
        }
    }

    /// Changes the [timeout](Options::timeout), at the latest once the old one has passed.
    pub fn set_timeout(&self, timeout: impl Into<Option<Duration>>) {
        let millis = |it: Duration| u32::try_from(it.as_millis()).unwrap_or(u32::MAX).max(1);
        self.0.timeout_millis.store(timeout.into().map_or(0, millis).into(), Relaxed);
    }

    /// Changes [whether the server must flush](Options::needs_flush), for the next connection.
    pub fn set_needs_flush(&self, needs_flush: bool) {
        self.0.needs_flush.store(needs_flush, Relaxed);
    }

    /// Ends the connection for good, and saves the unflushed changes in its
    /// [state files](Options::state). Dropping the device also does that, and only logs an error.
    pub fn close(&self) -> Result<(), Error> {
        if self.0.is_closed.swap(true, Relaxed) {
            return Ok(());
        }
        let mut link = self.0.link();
        link.close();
        link.forget_given_up();
        let has_abandoned_writes = link.has_abandoned_writes;
        link.history.save(has_abandoned_writes).map_err(|error| Error::unsaved(&error))
    }
}

impl Bdev for Nbd {
    fn info(&self) -> Info {
        self.0.shape.info()
    }

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        let channel = NbdChannel::new(&self.0, opening);
        Ok(checked(&self.0.shape, opening, channel))
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn is_reachable(&self) -> bool {
        self.0.status.is_connected()
    }

    fn unmaps_zeroes(&self) -> bool {
        let params = self.0.link().connection.as_ref().map(|connection| connection.params);
        params.is_some_and(|params| params.has(can::WRITE_ZEROES) && params.has(can::TRIM))
    }

    fn reconnect_generation(&self) -> u64 {
        self.0.status.connections()
    }

    fn forget_unflushed(&self, range: Range<u64>) {
        let mut link = self.0.link();
        if link.trouble.is_some() && !link.given_up.contains(&range) {
            link.given_up.push(range);
        }
    }

    fn set_lease_range(&self, range: Range<u64>) {
        self.0.link().history.hold_lease(range);
    }

    fn clear_lease_ranges(&self, within: Range<u64>) {
        let mut link = self.0.link();
        link.history.release_leases(&within);
        if !link.history.holds_lease() && !self.0.is_refusing.load(Relaxed) {
            link.fence = None;
        }
    }

    /// The epoch is final once a read has succeeded, since only the server can tell what is lost.
    fn cache_epoch(&self) -> u64 {
        self.0.status.epoch()
    }

    fn clear_flush_failure(&self) {
        self.0.link().history.set_lost_writes(false);
    }
}

/// The reconnector is not waited for, as it may be waiting for a server.
impl Drop for Nbd {
    fn drop(&mut self) {
        self.close().unwrap_or_else(|why| tracing::error!("{}: {why}", self.0.label));
    }
}

impl fmt::Debug for Nbd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Nbd").field(&self.0.uri.to_string()).finish()
    }
}
