//! A server's task on the control thread: it accepts clients, and hands connections over.

use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use executor::{Local, Watch};
use queue_runtime::{Command, Event, Handover, QueueSet};

use super::Shared;
use super::connection::{Connection, Phase};
use super::handshake::Handshake;
use super::socket::Client;
use crate::stream::Stream;

/// How many clients may be in their handshakes. More wait to be accepted.
const MAX_HANDSHAKES: usize = 32;

/// The pause when there is no room for a client, or no descriptor.
const PAUSE: Duration = Duration::from_millis(20);

pub(super) enum Listener {
    Unix(UnixListener),
    Tcp(TcpListener),
}

impl Listener {
    /// The next client's socket, and what the log calls the client.
    fn accept(&self) -> io::Result<(Stream, String)> {
        match self {
            Self::Unix(listener) => Ok((Stream::unix(listener.accept()?.0)?, "a client".into())),
            Self::Tcp(listener) => {
                let (socket, address) = listener.accept()?;
                Ok((Stream::tcp(socket)?, format!("the client at {address}")))
            }
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Unix(listener) => listener.as_fd(),
            Self::Tcp(listener) => listener.as_fd(),
        }
    }
}

pub(super) struct Acceptor {
    local: Local,
    listener: Watch<Listener>,
    shared: Arc<Shared>,
}

impl Acceptor {
    pub(super) fn new(local: &Local, listener: Listener, shared: Arc<Shared>) -> io::Result<Self> {
        Ok(Self { local: local.clone(), listener: Watch::socket(local, listener)?, shared })
    }

    pub(super) async fn run(self, mut connections: QueueSet<Connection>) {
        // A server that has described its connections, or has taken some up, has them still.
        let mut may_import = true;
        loop {
            match connections.next(self.accept()).await {
                Event::Stop => return,
                Event::Input(connection) => self.note_failure(connections.insert(connection)),
                Event::Failed(cause) => self.note_failure::<()>(Err(cause)),
                Event::Finished(connection) => self.note_end(connection),
                Event::Command(Command::Export(reply)) => {
                    may_import = false;
                    let mut handover = Handover::default();
                    let saved = connections.stopped().try_for_each(|it| it.save(&mut handover));
                    if connections.stopped().next().is_some() {
                        // No one listens if the handover has failed already.
                        let _ = reply.send(saved.map(|()| handover));
                    }
                }
                Event::Command(Command::Import(handover, reply)) if may_import => {
                    may_import = false;
                    let _ = reply.send(self.import(handover, &mut connections));
                }
                Event::Command(_) => {}
            }
        }
    }

    async fn accept(&self) -> Connection {
        loop {
            if self.shared.handshakes.count() < MAX_HANDSHAKES {
                let accepted = self.listener.retry(Listener::accept).await;
                match accepted.and_then(|(stream, name)| Client::new(stream, name)) {
                    Ok(client) => {
                        let phase = Phase::Handshake(Handshake::new(&self.shared));
                        return Connection { shared: self.shared.clone(), phase, client };
                    }
                    Err(error) => self.shared.report(format!("cannot accept a client: {error}")),
                }
            }
            self.local.sleep(PAUSE).await;
        }
    }

    /// A connection that cannot go on is closed. Only a lack of descriptors or memory fails the
    /// handover, since the old process can then keep every connection.
    fn import(&self, handover: Handover, connections: &mut QueueSet<Connection>) -> io::Result<()> {
        for record in handover.into_records().ok_or(ErrorKind::InvalidData)? {
            match Connection::restore(&self.shared, record).and_then(|it| connections.insert(it)) {
                Err(error) if error.raw_os_error().is_some() => return Err(error),
                result => self.note_failure(result),
            }
        }
        Ok(())
    }

    fn note_failure<T>(&self, result: io::Result<T>) {
        if let Err(error) = result {
            self.shared.report(format!("dropped a client: {error}"));
        }
    }

    fn note_end(&self, Connection { phase, client, .. }: Connection) {
        use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        if let Phase::Ended(Err(error), _) = phase
            && !matches!(error.kind(), UnexpectedEof | BrokenPipe | ConnectionReset)
        {
            self.shared.report(format!("dropped {}: {error}", client.name));
        }
    }
}
