//! `upgrade`: a new process takes over from this one, and no VMM is involved.
//!
//! The `predecessor` starts its `successor` with a socket for the `wire`. Up to the last message it
//! can take everything back, since the successor has served no one until then.
//!
//! | | Predecessor | Successor |
//! |---|---|---|
//! | 1 | | `Hello` |
//! | 2 | `Estate`: the topology, the locks, the sockets and each resource's legacy | Starts, frozen, all that can overlap: `Prepared` |
//! | 3 | Freezes, and stops the rest: `Paused`, with the VMMs' sessions | Starts the rest, and takes up the sessions: `Ready` |
//! | 4 | `Go` | Thaws: `Serving` |
//!
//! Guests wait from 3 to 4. The first daemon's process then stays as a `stand_by`.

pub(super) mod predecessor;
mod settle;
pub mod stand_by;
pub(super) mod successor;
mod wire;

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use rpc::{Error, Params};
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};
use tokio::sync::oneshot;

use crate::Daemon;
use engine::Socket;
use engine::topology::Problem;

/// Set for a successor, whose standard input is then the wire.
const TAKE_OVER: &str = "VHOST_TARGET_TAKE_OVER";

const DEFAULT_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// How long an upgrade waits for the changes and starts that are under way.
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct UpgradeParams {
    /// By default, whatever is now at the path that the daemon was started from.
    pub binary: Option<PathBuf>,
    pub drain_timeout_ms: Option<u64>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Upgraded {
    pub version: String,
    pub pid: u32,
    /// From the first queue's stop until all were told to start.
    pub pause_us: u64,
}

/// What a process has by being the daemon, besides its resources.
pub(super) struct ProcessState {
    pub(super) control: Socket,
    /// Where the sockets of SPDK's controllers go, if `run` was told.
    pub(super) socket_dir: Option<std::path::PathBuf>,
    /// Our end of a socket to the stand-by, if there is one.
    pub(super) lifeline: Option<UnixStream>,
    pub(super) predecessor: Option<u32>,
    /// Told once a successor has taken over.
    pub(super) handed_over: Option<oneshot::Sender<()>>,
    pub(super) departure: Option<stand_by::Departure>,
}

impl ProcessState {
    pub(super) fn new(control: Socket) -> Self {
        Self {
            control,
            socket_dir: None,
            lifeline: None,
            predecessor: None,
            handed_over: None,
            departure: None,
        }
    }
}

pub(crate) fn upgrade(daemon: &Daemon, params: Params) -> Result<Json, Error> {
    let UpgradeParams { binary, drain_timeout_ms } = params.parse()?;
    let binary = match binary {
        Some(path) if path.is_absolute() => path,
        Some(path) => {
            let cause = format!("{path:?} is relative");
            return Err(Problem::new(cause, "give the whole path").under("binary").into());
        }
        None => own_path().map_err(Problem::from_error)?,
    };
    let mut session = daemon.engine.session();
    let busy = &session.lock_all(BUSY_TIMEOUT)? | &session.unreleased();
    if let Some(id) = busy.first() {
        session.check_released(id)?;
        return Err(Problem::new("it is being started or changed", "try again").of(id).into());
    }
    let patience = drain_timeout_ms.map_or(DEFAULT_DRAIN_TIMEOUT, Duration::from_millis);
    let outcome =
        predecessor::hand_over(&daemon.engine, &mut daemon.process.lock(), &binary, patience);
    Ok(json!(outcome.inspect_err(|problem| tracing::error!("no upgrade: {problem}"))?))
}

/// Linux marks the name of a program whose file has been replaced.
fn own_path() -> std::io::Result<PathBuf> {
    let path = std::env::current_exe()?;
    let replaced = path.to_str().and_then(|text| text.strip_suffix(" (deleted)"));
    Ok(replaced.filter(|_| !path.exists()).map_or_else(|| path.clone(), PathBuf::from))
}
