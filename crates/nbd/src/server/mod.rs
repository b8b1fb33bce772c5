//! A server of bdevs, as a front end of `queue-runtime` whose queues are connections.
//!
//! A client is `accept`ed on the control thread, does its `handshake` on the background thread, and
//! then has a `session` on a polling core for its `transmission`. Between any two of these it is a
//! `connection` at rest, which a `handover` can describe to the next process.

mod accept;
mod block_status;
mod connection;
mod decode;
mod departure;
mod exports;
mod handover;
mod handshake;
mod options;
mod pacing;
mod permit;
mod replies;
mod selection;
mod session;
mod slots;
mod socket;
mod transmission;
mod write_count;

use std::net::TcpListener;
use std::num::NonZeroU64;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fmt, io};

use bdev::{ErrorPolicy, OnError};
use executor::{Bucket, PollMode};
use parking_lot::Mutex;
use queue_runtime::{Cores, DiskStats, Limit, Meter, ServedDevice};

use self::accept::{Acceptor, Listener};
use self::block_status::StatusThread;
use self::departure::Writers;
pub use self::exports::{Changes, Export, Exports};
use self::permit::Permits;
pub use self::write_count::WriteCount;
use crate::ServerTls;

/// What a server is called among the devices on its cores, before its name.
const KIND: &str = "export";

/// A client's breach of the protocol.
fn protocol_error(how: &'static str) -> io::Error {
    io::Error::other(how)
}

/// What all of a server's connections share.
struct Shared {
    exports: Box<dyn Exports>,
    tls: Option<ServerTls>,
    label: String,
    max_connections: usize,
    /// The clients that have chosen an export.
    connections: Permits,
    /// The clients that have yet to choose one.
    handshakes: Permits,
    writers: Writers,
    meter: Arc<Meter>,
    /// Counts every reply, also to the requests that the meter never sees.
    replies: AtomicU64,
    status_thread: Arc<StatusThread>,
    last_error: Mutex<Option<String>>,
    log_lines: Bucket,
}

impl Shared {
    fn is_full(&self) -> bool {
        self.connections.count() >= self.max_connections
    }

    fn report(&self, error: String) {
        if self.log_lines.try_take(1, Instant::now()) {
            tracing::warn!("{}: {error}", self.label);
        }
        *self.last_error.lock() = Some(error);
    }
}

/// See [`Server::options`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerOptions {
    name: String,
    cores: Option<Cores>,
    max_connections: usize,
    limits: Vec<Limit>,
    tls: Option<ServerTls>,
    on_error: OnError,
}

impl ServerOptions {
    /// Names the server, which is `export.NAME` in the log and in a handover.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Serves connections on these cores. By default the server starts one core of its own.
    pub fn cores(self, cores: &Cores) -> Self {
        Self { cores: Some(cores.clone()), ..self }
    }

    /// How many clients are served at once, each with up to 33 MiB of memory. The default is 16.
    pub fn max_connections(self, max_connections: usize) -> Self {
        Self { max_connections, ..self }
    }

    /// The rates that all clients together may not exceed.
    pub fn limits(self, limits: &[Limit]) -> Self {
        Self { limits: limits.into(), ..self }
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
        let own_core = || {
            let cpu = Vec::from_iter(executor::allowed_cpus()?.pop());
            Cores::start(&cpu, PollMode::Adaptive)
        };
        let cores = self.cores.map_or_else(own_core, Ok)?;
        let label = format!("{KIND}.{}", self.name);
        let own_label = label.clone();
        let announce = move |cause| tracing::warn!("{own_label}: requests are held: {cause}");
        let shared = Arc::new(Shared {
            exports,
            tls: self.tls,
            status_thread: StatusThread::new(cores.background()?, label.clone()),
            label,
            max_connections: self.max_connections,
            connections: Permits::default(),
            handshakes: Permits::default(),
            writers: Writers::default(),
            meter: Meter::new(ErrorPolicy::new(self.on_error, announce)),
            replies: 0.into(),
            last_error: Mutex::default(),
            log_lines: Bucket::new(NonZeroU64::MIN, Duration::from_secs(20), Instant::now()),
        });
        shared.meter.set_limits(&self.limits);
        let own = shared.clone();
        let device = cores.serve(KIND, &self.name, move |local, connections| {
            Ok(Acceptor::new(local, listener, own)?.run(connections))
        })?;
        Ok(Server { device, _status_thread: IdleOnDrop(shared.status_thread.clone()), shared })
    }
}

/// Serves [`Exports`] until it is dropped, which closes every connection. That blocks until their
/// requests have ended, so it must not happen on one of the cores' own threads.
pub struct Server {
    device: ServedDevice,
    /// Declared after `device`, so that it is dropped after the connections.
    _status_thread: IdleOnDrop,
    shared: Arc<Shared>,
}

/// Waits, when it is dropped, until the thread has let go of the server's disks.
struct IdleOnDrop(Arc<StatusThread>);

impl Drop for IdleOnDrop {
    fn drop(&mut self) {
        self.0.wait_until_idle();
    }
}

/// A server at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServerStatus {
    /// The clients that have chosen an export.
    pub connections: usize,
    /// The number and the CPU of each connection that is on a core.
    pub queues: Vec<(u16, usize)>,
    /// The requests that the server has answered, block status and failures included.
    pub requests: u64,
    /// Why the server last dropped a client.
    pub last_error: Option<String>,
}

impl Server {
    /// The first step in starting a server.
    pub fn options() -> ServerOptions {
        ServerOptions {
            name: "nbd".into(),
            cores: None,
            max_connections: 16,
            limits: Vec::new(),
            tls: None,
            on_error: OnError::Wait,
        }
    }

    /// Changes [what becomes of requests](ServerOptions::on_error), also of those that are held.
    pub fn set_on_error(&self, on_error: OnError) {
        if self.shared.meter.policy().set(on_error) != on_error {
            self.device.restart_queues();
        }
    }

    /// Replaces the [limits](ServerOptions::limits), also for the requests that are waiting.
    pub fn set_limits(&self, limits: &[Limit]) {
        self.shared.meter.set_limits(limits);
    }

    /// Keeps the connections to those of the cores that are on `cpus`, and moves them there. With no
    /// such core they may use any, as they do at first.
    pub fn set_cpus(&self, cpus: &[usize]) {
        self.device.set_cpus(cpus);
    }

    /// The server's clients, and its last error.
    pub fn status(&self) -> ServerStatus {
        let Shared { connections, replies, last_error, .. } = &*self.shared;
        ServerStatus {
            connections: connections.count(),
            queues: self.device.queues(),
            requests: replies.load(Relaxed),
            last_error: last_error.lock().clone(),
        }
    }

    /// The counters and latencies of all connections together.
    pub fn stats(&self) -> DiskStats {
        self.shared.meter.stats()
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Server").field(&self.shared.label).finish()
    }
}
