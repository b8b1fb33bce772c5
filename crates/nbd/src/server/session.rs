//! The poller that serves one connection on a core, and brings it to rest again.

use std::io;
use std::sync::Arc;
use std::task::Waker;

use executor::{Activity, Local, Poller};
use queue_runtime::WorkerGuard;

use super::Shared;
use super::connection::{Connection, Transmission};
use super::socket::Client;
use super::transmission::Transmitter;

pub(super) struct Session {
    transmitter: Option<Transmitter>,
    guard: WorkerGuard<Connection>,
}

impl Session {
    pub(super) fn resume(
        (shared, client, state): (Arc<Shared>, Client, Box<Transmission>),
        local: &Local,
        waker: &Waker,
        guard: WorkerGuard<Connection>,
    ) -> io::Result<Self> {
        let transmitter = Transmitter::resume(shared, client, state, local, waker)?;
        Ok(Self { transmitter: Some(transmitter), guard })
    }
}

impl Poller for Session {
    fn poll(&mut self) -> Activity {
        let Some(transmitter) = &mut self.transmitter else { return Activity::Finished };
        let activity = transmitter.turn(self.guard.is_to_stop());
        if let Some(transmitter) = self.transmitter.take_if(|_| activity == Activity::Finished) {
            self.guard.hand_back(transmitter.suspend());
        }
        activity
    }

    /// The socket, the channel and the alarm wake the poller by themselves.
    fn park(&mut self) -> bool {
        true
    }

    fn unpark(&mut self) {}
}
