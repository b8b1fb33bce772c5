//! How a device is opened.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use bdev::{BlockSize, Info};
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};
use rustix::net::{Shutdown, shutdown};

use super::channel::DEFAULT_TIMEOUT;
use super::handover::{Inherited, InheritedSocket};
use super::handshake::{BlockingStream, ExportParams, connect};
use super::history::History;
use super::link::Link;
use super::reconnect::{NewConnection, Reconnector};
use super::{Nbd, Shared, fit};
use crate::stream::Stream;
use crate::wire::can;
use crate::{ClientTls, Error, Uri};

/// How long opening waits for a server: one that it needs, and one that it can do without.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const OPTIONAL_CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// Which disk a device's [state files](Options::state) describe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Past {
    /// The files are this disk's, and are taken up.
    Same,
    /// The files may be another disk's. If they hold unflushed writes, those are lost.
    Other,
    /// The files no longer matter.
    None,
}

/// See [`Nbd::options`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    timeout: Option<Duration>,
    needs_flush: bool,
    state: Option<(PathBuf, Past)>,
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
            timeout: None,
            needs_flush: true,
            state: None,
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
    /// How long a request waits for the server, connected or not, before it fails as
    /// [`TimedOut`](bdev::IoError::TimedOut). By default none does.
    pub fn timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { timeout: timeout.into(), ..self }
    }

    /// Whether a server that cannot flush is refused for writing, as it is by default.
    pub fn needs_flush(self, needs_flush: bool) -> Self {
        Self { needs_flush, ..self }
    }

    /// Keeps files at `stem` plus an extension, so that the next process can replay unflushed
    /// writes, or tell that they are lost. Only one device at a time may have them.
    pub fn state(self, stem: impl Into<PathBuf>, past: Past) -> Self {
        Self { state: Some((stem.into(), past)), ..self }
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

    /// The block size. The default is 512, or 4096 if the server needs that.
    pub fn block_size(self, block_size: BlockSize) -> Self {
        Self { block_size: Some(block_size), ..self }
    }

    /// The certificates, which an `nbds` URI needs.
    pub fn tls(self, tls: ClientTls) -> Self {
        Self { tls: Some(tls), ..self }
    }

    /// The name of the device in the log. The default is its URI.
    pub fn label(self, label: impl Into<String>) -> Self {
        Self { label: Some(label.into()), ..self }
    }

    /// Lets the device open while the server is away, with the shape that it had before. A smaller export
    /// is then not used.
    pub fn assume(self, info: Info) -> Self {
        Self { assumed: Some(info), ..self }
    }

    /// Lets the device open while the server is away, for a user that can do without it. Requests then fail
    /// at once, and with no shape to [assume](Self::assume) it has one block until it connects.
    pub fn optional(self, is_optional: bool) -> Self {
        Self { is_optional, ..self }
    }

    /// Makes a device that can open without its server do so at once, and connect afterwards.
    #[doc(hidden)]
    pub fn deferred(self, is_deferred: bool) -> Self {
        Self { is_deferred, ..self }
    }

    /// Connects, which blocks for up to 10 s.
    pub fn open(self, uri: &Uri) -> Result<Nbd, Error> {
        self.open_with(uri, None, None)
    }

    /// Opens the device that [`Nbd::hand_over`] has turned into `fds`, on the same connection. With
    /// TLS it connects anew, and lets go of the old connection only after that if the server allows.
    pub fn take_over(self, uri: &Uri, fds: &[impl AsFd]) -> Result<Nbd, Error> {
        let Inherited { info, history, socket } = Inherited::read(fds).map_err(|error| {
            Error::new(format_args!("cannot take over its connection: {error}"), "open it afresh")
        })?;
        let is_deferred = self.is_deferred || socket.is_none();
        self.assume(info).deferred(is_deferred).open_with(uri, Some(history), socket)
    }

    fn connect(&self, uri: &Uri, previous: Option<&OwnedFd>) -> Result<NewConnection, Error> {
        let timeout = match self.assumed.is_some() || self.is_optional {
            true if self.is_deferred => return Err(Error::new("it has yet to connect", "wait")),
            true => OPTIONAL_CONNECT_TIMEOUT,
            false => CONNECT_TIMEOUT,
        };
        connect(uri, self.tls.as_ref(), timeout, previous).map(Into::into)
    }

    /// The first connection, and an older one on which writes may still land.
    fn first_connection(
        &self,
        uri: &Uri,
        inherited: Option<InheritedSocket>,
    ) -> (Result<NewConnection, Error>, Option<OwnedFd>) {
        match inherited {
            None => (self.connect(uri, None), None),
            Some(InheritedSocket::Usable(socket, params, unanswered, mark)) => {
                let (stream, deadline) = (Stream::inherited(socket), Instant::now());
                let peer = BlockingStream { stream, deadline };
                (Ok(NewConnection { peer, params, inherited: Some((unanswered, mark)) }), None)
            }
            Some(InheritedSocket::Unusable { socket, may_have_writes }) => {
                let first = self.connect(uri, Some(&socket));
                // An idle one is only closed, so that the sender's copy keeps the server running.
                let last = may_have_writes.then_some(socket);
                (first, last.inspect(|socket| _ = shutdown(socket, Shutdown::Write)))
            }
        }
    }

    fn open_with(
        self,
        uri: &Uri,
        history: Option<File>,
        socket: Option<InheritedSocket>,
    ) -> Result<Nbd, Error> {
        if uri.is_tls() != self.tls.is_some() {
            return Err(Error::new(
                "an nbds URI and certificates go together",
                "give both or none",
            ));
        }
        let (first, last) = self.first_connection(uri, socket);
        let info = match (first.as_ref().map(|it| it.params), self.assumed) {
            // The reconnector then waits for the right disk, as it would have without a restart.
            (Ok(params), Some(info)) if params.size < info.size() && !self.is_optional => info,
            (Ok(params), _) => self.shape(params)?,
            (Err(_), Some(info)) => info,
            (Err(_), None) if self.is_optional => self.one_block(BlockSize::B512)?,
            (Err(why), None) => return Err(why.clone()),
        };

        let wakeup = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let wakeup = Arc::new(wakeup.map_err(|errno| Error::of_link(errno.into()))?);
        let label = self.label.clone().unwrap_or_else(|| uri.to_string());
        let mut link =
            Link::new(self.history(&label, history)?, info.block_size().bytes(), wakeup.clone());
        link.has_abandoned_writes = link.history.take_abandoned_writes() || last.is_some();
        let last = last.map(Arc::new);
        link.last_socket = last.as_ref().map(Arc::downgrade).unwrap_or_default();
        let now = Instant::now();
        link.trouble = Some(match &first {
            Ok(_) => (Error::new("it is checking the disk", "wait"), now),
            Err(why) => {
                let long_ago = now.checked_sub(self.timeout.unwrap_or(DEFAULT_TIMEOUT));
                (why.clone(), long_ago.filter(|_| self.is_optional).unwrap_or(now))
            }
        });
        let device = Nbd(Arc::new(Shared {
            status: link.status.clone(),
            link: Mutex::new(link),
            shape: info.into(),
            uri: uri.clone(),
            tls: self.tls,
            label,
            timeout_millis: 0.into(),
            needs_flush: self.needs_flush.into(),
            is_refusing: false.into(),
            wakeup,
            is_closed: false.into(),
        }));
        device.set_timeout(self.timeout);
        let (reconnector, (started, wait)) =
            (Reconnector { shared: device.0.clone(), socket: last }, mpsc::channel());
        let thread = thread::Builder::new().name("nbd".into());
        thread.spawn(|| reconnector.run(first.ok(), started)).map_err(Error::of_link)?;
        // A replay that takes longer goes on while requests wait.
        let _ = wait.recv_timeout(OPTIONAL_CONNECT_TIMEOUT);
        Ok(device)
    }

    fn history(&self, label: &str, handed_over: Option<File>) -> Result<History, Error> {
        let unusable = |error| {
            Error::new(format_args!("cannot keep its state: {error}"), "check the state directory")
        };
        let mut history = History::new(self.replay_size, self.is_optional).map_err(unusable)?;
        if self.read_only {
            return Ok(history);
        }
        let (stem, past) = self.state.as_ref().map(|(stem, past)| (stem, *past)).unzip();
        let mapped = stem.map_or(Ok(()), |stem| history.keep_at(stem));
        if let Err(error) = history.restore(handed_over).and(mapped) {
            tracing::warn!("{label}: a crash could hide lost writes: {error}");
        }
        let past = past.unwrap_or(Past::Same);
        if past != Past::Same && history.reset().map_err(unusable)? && past == Past::Other {
            history.note_loss();
        }
        Ok(history)
    }

    fn one_block(&self, default: BlockSize) -> Result<Info, Error> {
        let block = self.block_size.unwrap_or(default);
        sized(block.bytes().into(), block).map(|info| info.with_read_only(self.read_only))
    }

    fn shape(&self, params: ExportParams) -> Result<Info, Error> {
        let is_fine = params.least <= BlockSize::B512.bytes();
        let least = self.one_block(if is_fine { BlockSize::B512 } else { BlockSize::B4096 })?;
        let read_only = self.read_only || params.has(can::READ_ONLY);
        let size = fit(params, least.with_read_only(read_only), self.needs_flush)?;
        sized(size, least.block_size()).map(|info| info.with_read_only(read_only))
    }
}

fn sized(size: u64, block: BlockSize) -> Result<Info, Error> {
    Info::new(size, block).map_err(|error| Error::new(error, "check the export"))
}
