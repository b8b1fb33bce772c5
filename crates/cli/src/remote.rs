//! Calls to a running daemon.

use std::io;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::time::Duration;

use control_api::errors;
use control_api::methods::{Method, NoParams};
use engine::topology::Problems;
use rpc::{CallError, Client};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A query waits for nothing in a healthy daemon. A change has no bound, as a drain has none.
const QUERY_TIMEOUT: Duration = Duration::from_secs(30);

/// How often, and after what pause, a change that has met an upgrade is sent again.
const UPGRADE_RETRIES: usize = 20;
const UPGRADE_PAUSE: Duration = Duration::from_millis(50);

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
    /// Calls a method that has no parameters, and waits for nothing.
    pub(crate) fn report<R: DeserializeOwned>(
        &self,
        method: Method<NoParams, R>,
    ) -> Result<R, RemoteError> {
        self.query(method, NoParams {})
    }

    /// Calls a method that waits for nothing.
    pub(crate) fn query<P: Serialize, R: DeserializeOwned>(
        &self,
        method: Method<P, R>,
        params: P,
    ) -> Result<R, RemoteError> {
        self.send(method.name, params, None, Some(QUERY_TIMEOUT))
    }

    /// Calls a method, and waits for as long as it takes.
    pub(crate) fn call<P: Serialize, R: DeserializeOwned>(
        &self,
        method: Method<P, R>,
        params: P,
    ) -> Result<R, RemoteError> {
        self.send(method.name, params, None, None)
    }

    /// Like [`Self::call`], and passes `descriptor` to the daemon with the call.
    pub(crate) fn call_with<P: Serialize, R: DeserializeOwned>(
        &self,
        method: Method<P, R>,
        params: &P,
        descriptor: Option<BorrowedFd<'_>>,
    ) -> Result<R, RemoteError> {
        self.send(method.name, params, descriptor, None)
    }

    fn send<R: DeserializeOwned>(
        &self,
        method: &str,
        params: impl Serialize,
        descriptor: Option<BorrowedFd<'_>>,
        timeout: Option<Duration>,
    ) -> Result<R, RemoteError> {
        let just_upgraded = Problems::from(control_api::Problem::just_upgraded());
        for _ in 0..UPGRADE_RETRIES {
            match self.send_once(method, &params, descriptor, timeout) {
                // The old daemon may still be accepting connections for a moment.
                Err(RemoteError::Refused(problems)) if problems == just_upgraded => {
                    std::thread::sleep(UPGRADE_PAUSE);
                }
                result => return result,
            }
        }
        self.send_once(method, &params, descriptor, timeout)
    }

    fn send_once<R: DeserializeOwned>(
        &self,
        method: &str,
        params: impl Serialize,
        descriptor: Option<BorrowedFd<'_>>,
        timeout: Option<Duration>,
    ) -> Result<R, RemoteError> {
        let socket = self.socket.clone();
        let connected = Client::connect(&socket)
            .and_then(|mut client| client.set_timeout(timeout).map(|()| client));
        let mut client = connected.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
                RemoteError::NotRunning(socket.clone())
            }
            _ => RemoteError::Connect(socket.clone(), error),
        })?;
        client.call_with(method, params, descriptor).map_err(|error| {
            let problems = match &error {
                CallError::Refused(refusal) => errors::problems(refusal),
                _ => None,
            };
            problems.map_or_else(|| RemoteError::Call(socket, error), RemoteError::Refused)
        })
    }
}
