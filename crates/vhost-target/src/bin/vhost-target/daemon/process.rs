//! The daemon as a Unix process: its log, its limits and its signals.

use std::io::{self, IsTerminal};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use tokio::signal::unix::{self, SignalKind};
use tracing::level_filters::LevelFilter;

use super::RunError;

/// Must come before any thread is started, as threads inherit the signal mask.
pub(super) fn prepare() {
    let level = std::env::var("VHOST_TARGET_LOG").ok().filter(|level| !level.is_empty());
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
        .with_max_level(level.and_then(|level| level.parse().ok()).unwrap_or(LevelFilter::INFO))
        .with_target(false)
        // It would report a closed stderr by printing to stderr, and panic.
        .log_internal_errors(false)
        .init();

    // Each queue takes several descriptors, and the usual soft limit is 1024.
    let raised = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    if let Err(errno) = raised {
        tracing::warn!("cannot raise the limit on open files: {errno}");
    }
    // With the signal held back, a write past RLIMIT_FSIZE fails alone and kills nothing.
    if let Err(errno) = SigSet::from(Signal::SIGXFSZ).thread_block() {
        tracing::warn!("cannot block SIGXFSZ: {errno}");
    }
}

/// SIGTERM and SIGINT. The first asks for a clean stop, and the second gives up on one.
pub(super) struct StopSignals {
    terminate: unix::Signal,
    interrupt: unix::Signal,
    seen: usize,
}

impl StopSignals {
    pub(super) fn new() -> io::Result<Self> {
        let terminate = unix::signal(SignalKind::terminate())?;
        Ok(Self { terminate, interrupt: unix::signal(SignalKind::interrupt())?, seen: 0 })
    }

    async fn count_to(&mut self, count: usize) {
        while self.seen < count {
            tokio::select! {
                _ = self.terminate.recv() => {}
                _ = self.interrupt.recv() => {}
            }
            self.seen += 1;
        }
    }

    pub(super) async fn first(&mut self) {
        self.count_to(1).await;
    }

    /// Waits for `work`, but not beyond a second signal.
    pub(super) async fn unless_repeated<T>(
        &mut self,
        work: impl Future<Output = T>,
    ) -> Result<T, RunError> {
        tokio::select! {
            biased;
            done = work => Ok(done),
            () = self.count_to(2) => Err(RunError::Interrupted),
        }
    }
}
