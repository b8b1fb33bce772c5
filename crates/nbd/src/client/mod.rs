//! A bdev whose data is on an NBD server.

mod channel;
mod dial;
mod jobs;
mod keeper;
mod link;
mod options;
mod unflushed;

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fmt, io};

use bdev::{Bdev, Channel, Info, Opening, Shape, checked};

use self::link::{Link, Pulse};
pub use self::options::Options;
use self::{channel::NbdChannel, dial::Terms};
use crate::wire::can;
use crate::{ClientTls, Error, Uri};

/// What the device, its channels and its keeper share.
struct Shared {
    link: Mutex<Link>,
    pulse: Arc<Pulse>,
    shape: Shape,
    uri: Uri,
    tls: Option<ClientTls>,
    label: String,
    timeout_millis: AtomicU64,
    /// Ranges whose unflushed changes the keeper is to drop. Locked after `link`.
    forgotten: Mutex<Vec<Range<u64>>>,
    bell: Arc<OwnedFd>,
    is_closed: AtomicBool,
}

impl Shared {
    fn link(&self) -> MutexGuard<'_, Link> {
        self.link.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn forgotten(&self) -> MutexGuard<'_, Vec<Range<u64>>> {
        self.forgotten.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn timeout(&self) -> Duration {
        Duration::from_millis(self.timeout_millis.load(Relaxed))
    }
}

/// The size that a device shaped as `info` has on these terms, if it can work on them.
fn fit(terms: Terms, info: Info) -> Result<u64, Error> {
    let (block, Terms { least, most, size, .. }) = (info.block_size().bytes(), terms);
    if least > block || most < block {
        let cause = format!("the server takes {least} to {most} bytes at a time, and not {block}");
        Err(Error::new(cause, "give a block size that it takes, or change the server's"))
    } else if size < info.size() {
        let cause = format!("the export has {size} bytes, where {} are needed", info.size());
        Err(Error::new(cause, "serve the right disk there"))
    } else if terms.has(can::READ_ONLY) && !info.read_only() {
        Err(Error::new("the export has become read-only", "serve it for writing"))
    } else {
        Ok(size - size % u64::from(block))
    }
}

/// An export of an NBD server.
///
/// A request that gets no further for the [timeout](Options::timeout) fails, and once the server
/// has been away for that long, new ones fail at once. The device reconnects by itself, for as long
/// as it lives, and first makes again every change that was not flushed.
pub struct Nbd(Arc<Shared>);

/// A device's connection at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// Why there is none.
    pub trouble: Option<Error>,
    /// How many it has had.
    pub connections: u64,
    /// The bytes that it keeps until the server has flushed them.
    pub unflushed: u64,
}

impl Nbd {
    /// The first step in opening one.
    pub fn options() -> Options {
        Options::default()
    }

    /// How it is doing.
    pub fn status(&self) -> Status {
        let link = self.0.link();
        Status {
            trouble: link.trouble.as_ref().map(|(why, _)| why.clone()),
            connections: link.pulse.connections(),
            unflushed: link.unflushed.size() as u64,
        }
    }

    /// Changes the [timeout](Options::timeout), at the latest once the old one has passed.
    pub fn set_timeout(&self, timeout: Duration) {
        let millis = u32::try_from(timeout.as_millis()).unwrap_or(u32::MAX);
        self.0.timeout_millis.store(millis.max(1).into(), Relaxed);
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
        self.0.pulse.is_connected()
    }

    fn connections(&self) -> u64 {
        self.0.pulse.connections()
    }

    fn forget_unflushed(&self, range: Range<u64>) {
        let link = self.0.link();
        let mut forgotten = self.0.forgotten();
        if link.trouble.is_some() && !forgotten.contains(&range) {
            forgotten.push(range);
        }
    }
}

/// The keeper is not waited for, as it may be waiting for a server.
impl Drop for Nbd {
    fn drop(&mut self) {
        self.0.is_closed.store(true, Relaxed);
        self.0.link().close();
    }
}

impl fmt::Debug for Nbd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Nbd").field(&self.0.uri.to_string()).finish()
    }
}
