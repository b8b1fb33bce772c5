//! A server of bdevs, on a thread of its own.

mod door;
mod exports;
mod haggle;
mod replies;
mod session;
mod slots;
mod write_count;

use std::net::TcpListener;
use std::num::NonZeroU64;
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, io};

use bdev::{ErrorPolicy, IoError, OnError};
use executor::{Bucket, Core, PollMode};

use self::door::Listener;
pub use self::exports::{Changes, Export, Exports};
pub use self::write_count::WriteCount;
use crate::ServerTls;
use crate::wire::Order;

/// A client's breach of the protocol.
fn broken(how: &'static str) -> io::Error {
    io::Error::other(how)
}

#[derive(Default)]
struct Counters {
    requests: AtomicU64,
    errors: AtomicU64,
    read: AtomicU64,
    written: AtomicU64,
}

impl Counters {
    #[inline]
    fn count(&self, order: Order, has_failed: bool) {
        self.requests.fetch_add(1, Relaxed);
        if has_failed {
            self.errors.fetch_add(1, Relaxed);
        } else {
            self.read.fetch_add(order.yields() as u64, Relaxed);
            self.written.fetch_add(order.payload() as u64, Relaxed);
        }
    }
}

struct Shared {
    exports: Box<dyn Exports>,
    tls: Option<ServerTls>,
    label: String,
    max_connections: usize,
    bandwidth: Option<Bucket>,
    /// Clients that have chosen an export, and that have not yet.
    connections: AtomicUsize,
    hagglers: AtomicUsize,
    /// Clients that have left with changes that may still land. No other's requests start meanwhile.
    leavers: AtomicUsize,
    policy: Arc<ErrorPolicy>,
    counters: Counters,
    last_error: Mutex<Option<String>>,
    log_lines: Bucket,
}

impl Shared {
    fn is_full(&self) -> bool {
        self.connections.load(Relaxed) >= self.max_connections
    }

    fn complain(&self, complaint: String) {
        if self.log_lines.try_take(1, Instant::now()) {
            tracing::warn!("{}: {complaint}", self.label);
        }
        *self.last_error.lock().unwrap_or_else(PoisonError::into_inner) = Some(complaint);
    }
}

/// See [`Server::options`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerOptions {
    label: String,
    max_connections: usize,
    bandwidth: Option<NonZeroU64>,
    tls: Option<ServerTls>,
    busy_cpus: Vec<usize>,
    on_error: OnError,
}

impl ServerOptions {
    /// What the log calls it.
    pub fn label(self, label: impl Into<String>) -> Self {
        Self { label: label.into(), ..self }
    }

    /// How many clients are served at once, each with up to 33 MiB of memory. The default is 16.
    pub fn max_connections(self, max_connections: usize) -> Self {
        Self { max_connections, ..self }
    }

    /// The bytes that all clients together may read and write in a second.
    pub fn bandwidth(self, bandwidth: NonZeroU64) -> Self {
        Self { bandwidth: Some(bandwidth), ..self }
    }

    /// Whether a request is held or fails if the disk is full or out of reach. The default is to
    /// hold it.
    pub fn on_error(self, on_error: OnError) -> Self {
        Self { on_error, ..self }
    }

    /// Tells nothing to a client until it has started TLS.
    pub fn tls(self, tls: ServerTls) -> Self {
        Self { tls: Some(tls), ..self }
    }

    /// Keeps its thread off these CPUs or, if it has no others, gives it a low priority.
    pub fn avoid_cpus(self, cpus: impl IntoIterator<Item = usize>) -> Self {
        Self { busy_cpus: cpus.into_iter().collect(), ..self }
    }

    /// Serves on a Unix socket.
    pub fn serve_unix(self, listener: UnixListener, exports: impl Exports) -> io::Result<Server> {
        listener.set_nonblocking(true)?;
        self.serve(Listener::Unix(listener), Box::new(exports))
    }

    /// Serves over TCP: in plain text, and to anyone, unless there is [TLS](Self::tls).
    pub fn serve_tcp(self, listener: TcpListener, exports: impl Exports) -> io::Result<Server> {
        listener.set_nonblocking(true)?;
        self.serve(Listener::Tcp(listener), Box::new(exports))
    }

    fn serve(self, listener: Listener, exports: Box<dyn Exports>) -> io::Result<Server> {
        let (now, label) = (Instant::now(), self.label.clone());
        let announce = move |cause| tracing::warn!("{label}: requests are held: {cause}");
        let shared = Arc::new(Shared {
            exports,
            tls: self.tls,
            label: self.label,
            max_connections: self.max_connections,
            bandwidth: self.bandwidth.map(|it| Bucket::new(it, Duration::from_millis(50), now)),
            connections: 0.into(),
            hagglers: 0.into(),
            leavers: 0.into(),
            policy: ErrorPolicy::new(self.on_error, announce),
            counters: Counters::default(),
            last_error: Mutex::default(),
            log_lines: Bucket::new(NonZeroU64::MIN, Duration::from_secs(20), now),
        });
        let core = Core::spawn("nbd-export", None, PollMode::Adaptive)?;
        let (own, (report, started)) = (shared.clone(), std::sync::mpsc::channel());
        core.handle().send(move |local| {
            door::give_way(&self.busy_cpus);
            drop(report.send(door::open(local, listener, own)));
        });
        started.recv().map_err(io::Error::other)??;
        Ok(Server { _core: core, shared })
    }
}

/// Serves [`Exports`] until it is dropped, which closes every connection.
pub struct Server {
    _core: Core,
    shared: Arc<Shared>,
}

/// A server at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServerStatus {
    /// The clients that have chosen an export.
    pub connections: usize,
    /// The requests that it has answered.
    pub requests: u64,
    /// Those that failed.
    pub errors: u64,
    /// The bytes of the reads that succeeded.
    pub bytes_read: u64,
    /// The bytes of the writes that succeeded.
    pub bytes_written: u64,
    /// Why requests are held, if any are.
    pub held: Option<IoError>,
    /// Why it last dropped a client.
    pub last_error: Option<String>,
}

impl Server {
    /// The first step in starting one.
    pub fn options() -> ServerOptions {
        let (label, busy_cpus) = ("NBD server".to_owned(), Vec::new());
        ServerOptions {
            label,
            max_connections: 16,
            bandwidth: None,
            tls: None,
            busy_cpus,
            on_error: OnError::Wait,
        }
    }

    /// Changes [what becomes of requests](ServerOptions::on_error), also those that it holds.
    pub fn set_on_error(&self, on_error: OnError) {
        self.shared.policy.set(on_error);
    }

    /// How it is doing.
    pub fn status(&self) -> ServerStatus {
        let Shared { connections, counters, last_error, policy, .. } = &*self.shared;
        ServerStatus {
            connections: connections.load(Relaxed),
            requests: counters.requests.load(Relaxed),
            errors: counters.errors.load(Relaxed),
            bytes_read: counters.read.load(Relaxed),
            bytes_written: counters.written.load(Relaxed),
            held: policy.held(),
            last_error: last_error.lock().unwrap_or_else(PoisonError::into_inner).clone(),
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Server").field(&self.shared.label).finish()
    }
}
