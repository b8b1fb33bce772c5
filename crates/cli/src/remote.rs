//! Calls to a running daemon.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use rpc::{CallError, Client};
use serde::Serialize;
use serde::de::DeserializeOwned;

use control_api::Outcome;
use control_api::errors;
use daemon::metrics::Sample;
use engine::topology::Problems;

/// A query waits for nothing in a healthy daemon. A change has no bound, as a drain has none.
pub(crate) const QUERY_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub(crate) enum RemoteError {
    #[error(
        "no daemon is listening on {0:?}; start one with `vhost-target run`, or give --control"
    )]
    NotRunning(PathBuf),
    #[error("cannot connect to {0:?}: {1}; check --control, and run as the daemon's user or group")]
    Connect(PathBuf, io::Error),
    #[error("the call to the daemon on {0:?} failed: {1}; see its log, and `status`")]
    Call(PathBuf, CallError),
    #[error(transparent)]
    Refused(Problems),
}

pub(crate) struct Remote {
    pub(crate) socket: PathBuf,
}

impl Remote {
    pub(crate) fn sample(&self) -> Result<Sample, RemoteError> {
        Ok(Sample::new(self.query("status")?, self.query("stats")?))
    }

    pub(crate) fn query<T: DeserializeOwned>(&self, method: &str) -> Result<T, RemoteError> {
        self.call(method, (), Some(QUERY_TIMEOUT))
    }

    pub(crate) fn change(
        &self,
        method: &str,
        params: impl Serialize,
    ) -> Result<Outcome, RemoteError> {
        self.call(method, params, None)
    }

    pub(crate) fn call<T: DeserializeOwned>(
        &self,
        method: &str,
        params: impl Serialize,
        timeout: Option<Duration>,
    ) -> Result<T, RemoteError> {
        let socket = self.socket.clone();
        let connected = Client::connect(&socket)
            .and_then(|mut client| client.set_timeout(timeout).map(|()| client));
        let mut client = connected.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
                RemoteError::NotRunning(socket.clone())
            }
            _ => RemoteError::Connect(socket.clone(), error),
        })?;
        client.call(method, params).map_err(|error| {
            let problems = match &error {
                CallError::Refused(refusal) => errors::problems(refusal),
                _ => None,
            };
            problems.map_or_else(|| RemoteError::Call(socket, error), RemoteError::Refused)
        })
    }
}
