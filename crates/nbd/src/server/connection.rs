//! One client's connection at rest: between two threads, or while its export is frozen.
//!
//! A connection can come to rest at any byte, so it never waits for its client to do so. What has
//! come of a request and what is left of a reply stay in its buffers and its memory.

use std::io;
use std::sync::Arc;

use executor::{Local, SchedulingGroup};
use queue_runtime::{Queue, WorkerHandle};

use super::Shared;
use super::departure::Departure;
use super::handshake::{Handshake, HandshakeWorker};
use super::permit::Permit;
use super::selection::Negotiated;
use super::session::Session;
use super::slots::{Memory, Slot};
use super::socket::Client;
use crate::buffer::Buffer;

/// The size of each of a connection's two buffers, and so the most that it moves in one turn.
pub(super) const BUFFER: usize = 256 << 10;

pub(super) struct Connection {
    pub(super) shared: Arc<Shared>,
    pub(super) phase: Phase,
    pub(super) client: Client,
}

pub(super) enum Phase {
    Handshake(Handshake),
    Transmission(Box<Transmission>),
    /// How the connection has ended. Its memory comes along, since freeing that takes too long for a
    /// polling core.
    Ended(io::Result<()>, #[expect(dead_code, reason = "it is only dropped")] Option<Memory>),
}

/// A connection whose client has chosen an export.
pub(super) struct Transmission {
    pub(super) negotiated: Arc<Negotiated>,
    pub(super) memory: Memory,
    pub(super) input: Buffer,
    pub(super) output: Buffer,
    /// The requests that are not fully answered. Those with a reply are in the order of the replies.
    pub(super) pending: Vec<(Slot, Stage)>,
    /// Whether the client has sent `NBD_CMD_DISC`.
    pub(super) is_disconnecting: bool,
    pub(super) departure: Arc<Departure>,
    _permit: Permit,
}

/// How far a request has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// This much of a write's data has come.
    Arriving(usize),
    /// The request is whole, and has yet to be carried out.
    Unstarted,
    /// The request is done, and none of its reply is in the output buffer.
    Done,
    /// The reply's header and this much of its data have gone into the output buffer.
    Replying(usize),
}

impl Transmission {
    /// `answers` are the last of the handshake.
    pub(super) fn begin(
        shared: &Shared,
        client: &Client,
        negotiated: Negotiated,
        answers: &[u8],
    ) -> io::Result<Box<Self>> {
        let mut this = Self::with_memory(shared, client, negotiated, Memory::new()?);
        this.output.push(answers);
        Ok(this)
    }

    pub(super) fn with_memory(
        shared: &Shared,
        client: &Client,
        negotiated: Negotiated,
        memory: Memory,
    ) -> Box<Self> {
        Box::new(Self {
            departure: shared.writers.join(client.socket.clone(), !negotiated.disk.is_read_only()),
            negotiated: Arc::new(negotiated),
            memory,
            input: Buffer::new(BUFFER),
            output: Buffer::new(BUFFER),
            pending: Vec::new(),
            is_disconnecting: false,
            _permit: shared.connections.take(),
        })
    }
}

impl Queue for Connection {
    fn start(self, local: &Local, group: &SchedulingGroup) -> io::Result<WorkerHandle<Self>> {
        let Self { shared, phase, client } = self;
        match phase {
            Phase::Handshake(handshake) => WorkerHandle::spawn(local, group, |waker, guard| {
                HandshakeWorker::new((shared, client, handshake), local, waker, guard)
            }),
            Phase::Transmission(state) => WorkerHandle::spawn(local, group, |waker, guard| {
                Session::resume((shared, client, state), local, waker, guard)
            }),
            Phase::Ended(..) => Err(io::ErrorKind::NotConnected.into()),
        }
    }

    fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Ended(..))
    }

    fn is_background(&self) -> bool {
        matches!(self.phase, Phase::Handshake(_))
    }

    fn is_near(&self, node: u32) -> bool {
        match &self.phase {
            Phase::Transmission(state) => state.negotiated.disk.export.bdev.is_near(node),
            _ => true,
        }
    }
}
