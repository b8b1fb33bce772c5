//! How a device is opened.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use bdev::{BlockSize, Info};
use rustix::event::{EventfdFlags, eventfd};

use super::dial::{Terms, dial};
use super::keeper::Keeper;
use super::link::Link;
use super::unflushed::Unflushed;
use super::{Nbd, Shared, fit};
use crate::wire::can;
use crate::{ClientTls, Error, Uri};

/// How long opening waits for a server: one that it needs, and one that it can do without.
const NEEDED: Duration = Duration::from_secs(10);
const SPARED: Duration = Duration::from_secs(2);

/// See [`Nbd::options`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    timeout: Duration,
    replay_size: usize,
    read_only: bool,
    block_size: Option<BlockSize>,
    tls: Option<ClientTls>,
    label: Option<String>,
    assumed: Option<Info>,
    is_optional: bool,
    is_deferred: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(30),
            replay_size: 32 << 20,
            read_only: false,
            block_size: None,
            tls: None,
            label: None,
            assumed: None,
            is_optional: false,
            is_deferred: false,
        }
    }
}

impl Options {
    /// How long a request waits for the server, connected or not. The default is 30 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The most unflushed data to keep a copy of, from 1 MiB to 1 GiB. At half of it the server is
    /// asked to flush. The default is 32 MiB.
    pub fn replay_size(self, bytes: u64) -> Self {
        Self { replay_size: bytes.clamp(1 << 20, 1 << 30) as usize, ..self }
    }

    /// Refuses changes, even if the server takes them.
    pub fn read_only(self, read_only: bool) -> Self {
        Self { read_only, ..self }
    }

    /// The default is 512, or 4096 if the server needs that.
    pub fn block_size(self, block_size: BlockSize) -> Self {
        Self { block_size: Some(block_size), ..self }
    }

    /// What an `nbds` URI needs.
    pub fn tls(self, tls: ClientTls) -> Self {
        Self { tls: Some(tls), ..self }
    }

    /// What the log calls it. The default is its URI.
    pub fn label(self, label: impl Into<String>) -> Self {
        Self { label: Some(label.into()), ..self }
    }

    /// Lets it open while the server is away, with the shape that it had before.
    pub fn assume(self, info: Info) -> Self {
        Self { assumed: Some(info), ..self }
    }

    /// Lets it open while the server is away, for a user that can do without it. Requests then fail
    /// at once, and with no shape to [assume](Self::assume) it has one block until it connects.
    pub fn optional(self, is_optional: bool) -> Self {
        Self { is_optional, ..self }
    }

    /// If it can open while the server is away, has it do so at once and connect afterwards.
    #[doc(hidden)]
    pub fn deferred(self, is_deferred: bool) -> Self {
        Self { is_deferred, ..self }
    }

    /// Connects, which blocks for up to 10 s.
    pub fn open(self, uri: &Uri) -> Result<Nbd, Error> {
        if uri.is_tls() != self.tls.is_some() {
            return Err(Error::new(
                "an nbds URI and certificates go together",
                "give both or none",
            ));
        }
        let can_wait = self.assumed.is_some() || self.is_optional;
        let first = match can_wait {
            true if self.is_deferred => Err(Error::new("it has yet to be called", "wait")),
            true => dial(uri, self.tls.as_ref(), SPARED),
            false => dial(uri, self.tls.as_ref(), NEEDED),
        };
        let info = match (&first, self.assumed) {
            (Ok((_, terms)), _) => self.shape(*terms)?,
            (Err(_), Some(info)) => info,
            (Err(_), None) if self.is_optional => self.one_block(BlockSize::B512)?,
            (Err(why), None) => return Err(why.clone()),
        };

        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let bell = Arc::new(bell.map_err(|errno| Error::of_link(errno.into()))?);
        let (mut link, mut socket) =
            (Link::new(Unflushed::new(self.replay_size), bell.clone()), None);
        match first {
            Ok((call, terms)) => {
                socket = Some(call.stream.as_fd().try_clone_to_owned().map_err(Error::of_link)?);
                link.connect(call.stream, terms);
            }
            Err(why) => {
                let now = Instant::now();
                let long_ago = now.checked_sub(self.timeout).filter(|_| self.is_optional);
                link.trouble = Some((why, long_ago.unwrap_or(now)));
            }
        }
        let device = Nbd(Arc::new(Shared {
            pulse: link.pulse.clone(),
            link: Mutex::new(link),
            shape: info.into(),
            uri: uri.clone(),
            tls: self.tls,
            label: self.label.unwrap_or_else(|| uri.to_string()),
            timeout_millis: 0.into(),
            forgotten: Mutex::default(),
            bell,
            is_closed: false.into(),
        }));
        device.set_timeout(self.timeout);
        let keeper = Keeper { shared: device.0.clone(), socket };
        let spawned = thread::Builder::new().name("nbd".into()).spawn(|| keeper.run());
        spawned.map(|_| device).map_err(Error::of_link)
    }

    fn one_block(&self, default: BlockSize) -> Result<Info, Error> {
        let block = self.block_size.unwrap_or(default);
        sized(block.bytes().into(), block).map(|info| info.with_read_only(self.read_only))
    }

    fn shape(&self, terms: Terms) -> Result<Info, Error> {
        let is_fine = terms.least <= BlockSize::B512.bytes();
        let least = self.one_block(if is_fine { BlockSize::B512 } else { BlockSize::B4096 })?;
        let read_only = self.read_only || terms.has(can::READ_ONLY);
        let size = fit(terms, least.with_read_only(read_only))?;
        sized(size, least.block_size()).map(|info| info.with_read_only(read_only))
    }
}

fn sized(size: u64, block: BlockSize) -> Result<Info, Error> {
    Info::new(size, block).map_err(|error| Error::new(error, "check the export"))
}
