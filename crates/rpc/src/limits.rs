//! Bounds on what one peer can cost the server.

use std::time::Duration;

/// What the server allows its peers.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub(crate) message_bytes: usize,
    pub(crate) nesting: usize,
    pub(crate) batch: usize,
    pub(crate) connections: usize,
    pub(crate) stall: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            message_bytes: 4 << 20,
            nesting: 32,
            batch: 1024,
            connections: 128,
            stall: Duration::from_secs(10),
        }
    }
}

impl Limits {
    /// The longest request or batch, in bytes. The default is 4 MiB.
    pub fn message_bytes(self, message_bytes: usize) -> Self {
        Self { message_bytes, ..self }
    }

    /// How deep arrays and objects may nest. The default is 32.
    pub fn nesting(self, nesting: usize) -> Self {
        Self { nesting, ..self }
    }

    /// The most requests in one batch. The default is 1024.
    pub fn batch(self, batch: usize) -> Self {
        Self { batch, ..self }
    }

    /// The most open connections. The default is 128.
    ///
    /// One more displaces the connection that has kept the server waiting longest. It is refused
    /// only if every connection has a call in progress.
    pub fn connections(self, connections: usize) -> Self {
        Self { connections, ..self }
    }

    /// How long a peer may take to finish a request it began, or to take a reply. The default is
    /// 10 seconds.
    pub fn stall(self, stall: Duration) -> Self {
        Self { stall, ..self }
    }
}
