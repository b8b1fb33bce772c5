//! The running daemon, from its first socket to its last flush.
//!
//! One thread runs the control socket and waits for signals. It sets no timer while idle, and hands
//! all that can block to a short-lived thread, so `status` answers during a slow change.

pub(crate) mod api;
pub(crate) mod consent;
pub(crate) mod demo;
pub(crate) mod engine;
mod guard;
mod known;
pub(crate) mod lingering;
pub(crate) mod live;
mod observe;
pub(crate) mod pins;
mod process;
mod reopen;
pub(crate) mod report;
pub(crate) mod reporter;
pub(crate) mod request;
mod retry;
mod service;
mod signals;
pub(crate) mod socket;
pub(crate) mod state;
mod transaction;
pub(crate) mod upgrade;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::task::{JoinError, spawn_blocking};

use self::api::Api;
use self::consent::Consent;
use self::engine::{Engine, Options};
use self::live::Live;
pub(crate) use self::live::check_cores;
use self::report::Status;
use self::request::{ChangeError, Declared, Request};
use self::signals::StopSignals;
use self::socket::Socket;
use self::state::{StateDir, StateError};
use self::upgrade::Office;
pub(crate) use self::upgrade::successor::is_called_for as is_successor;
use crate::spdk::Spdk;
use crate::topology::access::Access;
use crate::topology::{Id, Problem, Problems, Topology};

/// How long calls in progress may keep a daemon that has handed over, and with it the locks.
const LAST_CALLS: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub(crate) enum RunError {
    #[error(transparent)]
    State(#[from] StateError),
    #[error("control socket: {0}")]
    Control(Problem),
    /// The topology given, or the demo, cannot be served.
    #[error(transparent)]
    Refused(#[from] Problems),
    #[error("{0}")]
    Flush(Problems),
    #[error("stopped without waiting for the devices; writes that were not flushed may be lost")]
    Interrupted,
    #[error("cannot run the control plane: {0}")]
    Runtime(#[from] io::Error),
    #[error("the control plane failed: {0}")]
    Panicked(#[from] JoinError),
}

pub(crate) struct Config {
    pub(crate) control: PathBuf,
    pub(crate) control_access: Access,
    pub(crate) state_dir: PathBuf,
    /// Applied over the saved state.
    pub(crate) topology: Option<Topology>,
    pub(crate) prune: bool,
    pub(crate) consent: Consent,
    pub(crate) socket_dir: Option<PathBuf>,
}

/// Serves until SIGTERM, SIGINT or SIGHUP. `ready` is called once every socket listens. With no
/// `config`, it takes over from the daemon that has started this process.
pub(crate) fn run(
    config: Option<Config>,
    ready: impl FnOnce(&Status, &Topology),
) -> Result<(), RunError> {
    process::prepare()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(serve(config, ready));
    // After a second signal, a thread may still be stuck on its storage.
    runtime.shutdown_background();
    result
}

async fn serve(
    config: Option<Config>,
    ready: impl FnOnce(&Status, &Topology),
) -> Result<(), RunError> {
    let mut signals = StopSignals::new()?;
    let starting =
        spawn_blocking(|| config.map_or_else(|| Ok(upgrade::successor::take_over()?), start));
    let mut engine = signals.unless_repeated(starting).await???;
    signals.follow(engine.office.predecessor, engine.office.lifeline.as_ref())?;
    let live = engine.live.clone();
    let listener = engine.office.control.listener().map_err(RunError::Control)?;
    let topology = live.lock().declared.topology.clone();
    ready(&Status::of(&live), &topology);
    drop(topology);
    service::ready();

    let (vacated, mut has_vacated) = tokio::sync::oneshot::channel();
    engine.office.vacated = Some(vacated);
    let Office { socket_dir, control, .. } = &engine.office;
    let spdk = Arc::new(Spdk::new(socket_dir.clone(), control.path(), engine.state.path()));
    let engine = Arc::new(Mutex::new(engine));
    tokio::spawn(retry::run(Arc::downgrade(&engine), live.retry_is_due.clone()));
    let api = Api { live, engine: engine.clone(), spdk };
    let (asked, stop) = tokio::sync::oneshot::channel();
    let server = rpc::serve(listener, api, rpc::Limits::default(), async {
        if stop.await.is_err() {
            return Ok(Ok(()));
        }
        let mut engine = lingering::turn(&engine).await;
        spawn_blocking(move || engine.stop()).await
    });
    let mut server = std::pin::pin!(server);
    let stopped = tokio::select! {
        biased;
        _ = &mut has_vacated => {
            drop(asked);
            tokio::time::timeout(LAST_CALLS, server).await.unwrap_or(Ok(Ok(Ok(()))))
        }
        failed = &mut server => failed,
        () = signals.first() => {
            tracing::info!("stopping; signal again to exit without waiting for the devices");
            let _ = asked.send(());
            signals.unless_repeated(server).await?
        }
    };
    if let Some(departure) = engine.lock().await.office.departure.take() {
        departure.leave(signals.count() > 0);
    }
    stopped??.map_err(RunError::Flush)
}

/// The file goes first and the rest of the saved state after it, so that a VM which is waiting to
/// reconnect never meets a saved spec that the file is about to replace.
fn start(config: Config) -> Result<Engine, RunError> {
    let state = StateDir::lock(&config.state_dir)?;
    let saved = state.load()?;
    let control =
        Socket::bind(&config.control, config.control_access).map_err(RunError::Control)?;
    let leftovers: Vec<_> = (saved.iter().flat_map(|saved| saved.resources.keys()))
        .filter(|id| config.topology.as_ref().is_some_and(|file| !file.resources.contains_key(id)))
        .cloned()
        .collect();
    let request = match (config.topology, &saved) {
        (Some(topology), _) => Some(Request::Apply { topology, prune: config.prune }),
        (None, None) => Some(Request::Demo { topology: demo::topology(&config.control)? }),
        (None, Some(saved)) => {
            let is_needed = !config.consent.erase.is_empty() || !config.consent.adopt.is_empty();
            is_needed.then(|| Request::Apply { topology: saved.clone(), prune: false })
        }
    };
    let declared = Declared { topology: saved.unwrap_or_default(), ..Declared::default() };
    let live = Live::new(declared, state.path().into()).map_err(Problems::from)?;
    let mut engine = Engine::new(live, state, Office::new(control));
    engine.office.socket_dir = config.socket_dir;
    if let Some(request) = request {
        let options = Options { consent: config.consent, is_start: true, ..Options::default() };
        engine.change(request, options).map_err(|error| with_hint(error, &leftovers))?;
    }
    engine.restore();
    Ok(engine)
}

/// A file that is sound by itself can clash with what was saved under other names, and its author
/// would look for those names in vain.
fn with_hint(error: ChangeError, leftovers: &[Id]) -> Problems {
    let (ChangeError::Invalid(mut problems) | ChangeError::Refused(mut problems)) = error;
    let text = problems.to_string();
    if let Some(id) = leftovers.iter().find(|id| text.contains(&id.to_string())) {
        let cause = format!("{id} comes from the saved state");
        problems
            .push(Problem::new(cause, "run with --prune to forget what the file does not have"));
    }
    problems
}
