//! The running daemon, from its first socket to its last flush.
//!
//! It puts an [`Engine`] behind a control socket, and adds SPDK's methods, metrics, upgrades, signals
//! and the log. One thread runs the control socket and waits for signals. It sets no timer while
//! idle, and hands all that can block to short-lived threads, so `status` answers during a change.
//!
//! ```
//! let registry = daemon::registry();
//! assert_eq!(registry.sections().last().map(|section| section.key()), Some("metrics"));
//! ```

#![deny(unsafe_code)]
#![allow(missing_docs, reason = "only the commands use this crate")]

mod api;
pub mod demo;
pub mod log;
mod methods;
pub mod metrics;
mod process;
mod service;
mod signal_mask;
mod signals;
pub mod spdk;
mod start;
mod threads;
pub mod upgrade;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{future, io};

use control_api::Status;
use engine::topology::access::Access;
use engine::topology::file::FileError;
use engine::topology::{Problem, Problems, Topology};
use engine::{Consent, Engine, Registry, StateError};
use parking_lot::Mutex;

use self::api::Api;
use self::signals::StopSignals;
use self::spdk::Spdk;
pub use self::start::FileArgument;
use self::upgrade::ProcessState;
pub use self::upgrade::successor::is_called_for as is_successor;

/// How long a start that makes no progress may hold up the control socket, and then `ready`.
const CONTROL_TIMEOUT: Duration = Duration::from_secs(2);
const READY_TIMEOUT: Duration = Duration::from_secs(5);

/// How much longer `ready` waits for a card that is making its VFs, which VMs may need to start.
const CARD_TIMEOUT: Duration = Duration::from_secs(60);

/// How long a stop may take before the log names what it waits for.
const SLOW_STOP: Duration = Duration::from_secs(10);

/// How long calls in progress may keep a daemon that has handed over, and with it the locks.
const LAST_CALLS: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum RunError {
    #[error(transparent)]
    State(#[from] StateError),
    #[error("control socket: {0}")]
    Control(Problem),
    /// There is no saved state, and the file cannot be served.
    #[error(transparent)]
    File(#[from] FileError),
    /// The cores or the demo cannot be started.
    #[error(transparent)]
    Refused(#[from] Problems),
    #[error("{0}")]
    Flush(Problems),
    #[error("stopped without waiting for the devices; writes that were not flushed may be lost")]
    Interrupted,
    #[error("cannot run the control plane: {0}")]
    Runtime(#[from] io::Error),
    #[error("the control plane failed: {0}")]
    Thread(#[from] threads::ThreadError),
}

pub struct Config {
    pub control: PathBuf,
    pub control_access: Access,
    pub state_dir: PathBuf,
    pub consent: Consent,
    pub socket_dir: Option<PathBuf>,
}

/// An engine, and what makes it a daemon.
struct Daemon {
    /// Declared before `engine`, so that the control socket is gone by the time the state directory
    /// is unlocked. An upgrade holds this throughout.
    process: Mutex<ProcessState>,
    spdk: Spdk,
    engine: Arc<Engine>,
}

impl Daemon {
    fn new(engine: Arc<Engine>, process: ProcessState) -> Self {
        let (sockets, control) = (process.socket_dir.clone(), process.control.path());
        let spdk = Spdk::new(sockets, control, engine.state().path());
        Self { process: Mutex::new(process), spdk, engine }
    }

    fn stop(&self) -> Result<(), Problems> {
        if self.process.lock().exit_mode.is_none() {
            service::stopping();
        }
        self.engine.stop()
    }
}

/// The kinds that the daemon serves: the standard ones, and its metrics endpoint.
pub fn registry() -> Registry {
    resources::registry().with_section(metrics::endpoint::kinds())
}

/// Serves until SIGTERM, SIGINT or SIGHUP. `ready` is called once every socket listens. With no
/// `config`, it takes over from the daemon that has started this process.
pub fn run(
    config: Option<Config>,
    file: Option<FileArgument>,
    ready: impl FnOnce(&Status, &Topology),
) -> Result<(), RunError> {
    process::prepare()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(serve(config, file, ready));
    // After a second signal, a thread may still be stuck on its storage.
    runtime.shutdown_background();
    result
}

async fn serve(
    config: Option<Config>,
    file: Option<FileArgument>,
    ready: impl FnOnce(&Status, &Topology),
) -> Result<(), RunError> {
    let mut signals = StopSignals::new()?;
    let starting = threads::run_anyway(|| -> Result<_, RunError> {
        let daemon = match config {
            Some(config) => start::start(config, file)?,
            None => start::take_over(file)?,
        };
        let is_settled = daemon.engine.wait_for_starts(CONTROL_TIMEOUT);
        Ok((Arc::new(daemon), is_settled))
    });
    let (daemon, is_settled) = signals.unless_repeated(starting).await???;
    let (handed_over, mut has_handed_over) = tokio::sync::oneshot::channel();
    let listener = {
        let mut process = daemon.process.lock();
        signals.follow(process.predecessor, process.lifeline.as_ref())?;
        process.handed_over = Some(handed_over);
        process.control.listener().map_err(RunError::Control)?
    };
    let announce = async {
        let engine = daemon.engine.clone();
        if !is_settled {
            let _ = threads::run(move || {
                if !engine.wait_for_starts(READY_TIMEOUT) {
                    resources::sriov::wait_for_cards(&engine, CARD_TIMEOUT);
                }
            })
            .await;
        }
        ready(&daemon.engine.status(), &daemon.engine.declared().topology);
        service::ready();
        future::pending().await
    };

    let (asked, stop) = tokio::sync::oneshot::channel();
    let server = rpc::serve(listener, Api::new(daemon.clone()), rpc::Limits::default(), async {
        if stop.await.is_err() {
            return Ok(Ok(()));
        }
        let daemon = daemon.clone();
        threads::run_anyway(move || daemon.stop()).await
    });
    let mut server = std::pin::pin!(server);
    let stopped = tokio::select! {
        biased;
        never = announce => never,
        _ = &mut has_handed_over => {
            drop(asked);
            tokio::time::timeout(LAST_CALLS, server).await.unwrap_or(Ok(Ok(Ok(()))))
        }
        failed = &mut server => failed,
        () = signals.first() => {
            tracing::info!("stopping; signal again to exit without waiting for the devices");
            let _ = asked.send(());
            let report_delay = async {
                tokio::time::sleep(SLOW_STOP).await;
                let busy = control_api::text::list(daemon.engine.busy());
                tracing::warn!("the stop still waits for {busy}; check that storage");
                future::pending().await
            };
            tokio::select! {
                stopped = signals.unless_repeated(server) => stopped?,
                never = report_delay => never,
            }
        }
    };
    if let Some(exit_mode) = daemon.process.lock().exit_mode.take() {
        exit_mode.leave(signals.count() > 0);
    }
    stopped??.map_err(RunError::Flush)
}
