//! `upgrade`: a new process takes over from this one, and no VMM is involved.
//!
//! The `predecessor` starts its `successor`, and keeps a `link` to it: a `wire` for `messages`. Up
//! to the last message it can take everything back, since the successor has served no one until then.
//!
//! | Step | Who waits | Module |
//! |---|---|---|
//! | The resources are divided into those that overlap and independent stacks that must be closed | No one | `plan` |
//! | What hangs, or could not be opened again, is refused | No one | `preflight` |
//! | The successor gets the manifest, and starts what overlaps with its devices frozen | No one | `predecessor`, `successor` |
//! | Each stack is frozen and closed here and opened there, side by side | The stack's guests | `stacks`, `stack`, `transfer` |
//! | A stack that is ready long before the others returns, and moves again after them | The stack's guests | `schedule` |
//! | The other devices are frozen, and the successor is told to serve | All guests | `predecessor`, `successor` |
//!
//! The first daemon's process then stays as a `stand_by`.

mod link;
mod messages;
mod plan;
mod predecessor;
mod preflight;
mod schedule;
mod stack;
mod stacks;
pub mod stand_by;
pub(super) mod successor;
mod transfer;
mod wire;

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use control_api::methods::{UpgradeParams, UpgradeResult};
use rpc::Error;
use tokio::sync::oneshot;
use virtio_devices::HandoverError;

use crate::Daemon;
use engine::Socket;
use engine::topology::Problem;

/// Set for a successor, whose standard input is then the wire.
const TAKE_OVER: &str = "VHOST_TARGET_TAKE_OVER";

const DEFAULT_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// How long an upgrade waits for the changes and starts that are under way.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

/// The sockets and the role of this process as the daemon.
pub(super) struct ProcessState {
    pub(super) control: Socket,
    /// Where the sockets of SPDK's controllers go, if `run` was told.
    pub(super) socket_dir: Option<std::path::PathBuf>,
    /// Our end of a socket to the stand-by, if there is one.
    pub(super) lifeline: Option<UnixStream>,
    pub(super) predecessor: Option<u32>,
    /// Told once a successor has taken over.
    pub(super) handed_over: Option<oneshot::Sender<()>>,
    /// Set once a successor has taken over.
    pub(super) exit_mode: Option<stand_by::ExitMode>,
}

impl ProcessState {
    pub(super) fn new(control: Socket) -> Self {
        Self {
            control,
            socket_dir: None,
            lifeline: None,
            predecessor: None,
            handed_over: None,
            exit_mode: None,
        }
    }

    fn mark_handed_over(&mut self, exit_mode: stand_by::ExitMode) {
        self.exit_mode = Some(exit_mode);
        self.handed_over.take().map(|sender| sender.send(()));
    }
}

pub(crate) fn upgrade(daemon: &Daemon, params: UpgradeParams) -> Result<UpgradeResult, Error> {
    let UpgradeParams { binary, drain_timeout_ms } = params;
    let binary = match binary {
        Some(path) if path.is_absolute() => path,
        Some(path) => {
            let cause = format!("{path:?} is relative");
            return Err(Problem::new(cause, "give the whole path").under("binary").into());
        }
        None => own_path().map_err(Problem::from_error)?,
    };
    let mut session = daemon.engine.session();
    let drain_timeout = drain_timeout_ms.map_or(DEFAULT_DRAIN_TIMEOUT, Duration::from_millis);
    let outcome = session.lock_for_handover(BUSY_TIMEOUT).and_then(|()| {
        predecessor::hand_over(&session, &mut daemon.process.lock(), &binary, drain_timeout)
    });
    Ok(outcome.inspect_err(|problem| tracing::error!("no upgrade: {problem}"))?)
}

/// Linux marks the name of a program whose file has been replaced.
fn own_path() -> std::io::Result<PathBuf> {
    let path = std::env::current_exe()?;
    let replaced = path.to_str().and_then(|text| text.strip_suffix(" (deleted)"));
    Ok(replaced.filter(|_| !path.exists()).map_or_else(|| path.clone(), PathBuf::from))
}

fn handover_problem(error: HandoverError) -> Problem {
    match error {
        HandoverError::Busy(_) => {
            Problem::new(error, "check their storage, or give a longer --drain-timeout")
        }
        _ => link::failed(error),
    }
}

/// Runs `work` on a thread that is never joined, since it may hang with its storage.
fn spawn(work: impl FnOnce() + Send + 'static) -> Result<(), Problem> {
    thread::Builder::new().name("upgrade".into()).spawn(work).map(drop).map_err(|error| {
        Problem::new(format_args!("cannot start a thread: {error}"), "raise the limit on threads")
    })
}

/// Runs `work` on another thread, and returns its result unless that takes longer than `timeout`.
fn within<T: Send + 'static>(
    timeout: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<Option<T>, Problem> {
    let (sender, result) = mpsc::channel();
    spawn(move || drop(sender.send(work())))?;
    Ok(result.recv_timeout(timeout).ok())
}
