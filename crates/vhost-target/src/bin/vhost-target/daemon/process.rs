//! The daemon as a Unix process: its log, its limits and its signals.

use std::{fs, io};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use tokio::signal::unix::{self, SignalKind};

use super::RunError;
use crate::log;

/// Must come before any thread is started, as threads inherit the signal mask.
pub(super) fn prepare() -> io::Result<()> {
    // With the signal held back, a write past RLIMIT_FSIZE fails alone and kills nothing.
    SigSet::from(Signal::SIGXFSZ).thread_block()?;
    log::start()?;

    // Each queue takes several descriptors, and the usual soft limit is 1024.
    let raised = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    if let Err(errno) = raised {
        tracing::warn!("cannot raise the limit on open files: {errno}");
    }
    Ok(())
}

/// Whether `nohup` or the like started us. Asking `sigaction` instead would take unsafe code.
fn ignores_hangups() -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask & (1 << (Signal::SIGHUP as u32 - 1)) != 0)
}

/// SIGTERM, SIGINT and SIGHUP. The first asks for a clean stop, and the second gives up on one.
///
/// SIGHUP never counts as the second: a closing terminal can send two, and a service manager may
/// send one right after SIGTERM.
pub(super) struct StopSignals {
    terminate: unix::Signal,
    interrupt: unix::Signal,
    hangup: Option<unix::Signal>,
    seen: usize,
}

impl StopSignals {
    pub(super) fn new() -> io::Result<Self> {
        let terminate = unix::signal(SignalKind::terminate())?;
        let interrupt = unix::signal(SignalKind::interrupt())?;
        let hangup =
            (!ignores_hangups()).then(|| unix::signal(SignalKind::hangup())).transpose()?;
        Ok(Self { terminate, interrupt, hangup, seen: 0 })
    }

    async fn count_to(&mut self, count: usize) {
        while self.seen < count {
            let hangup = async { self.hangup.as_mut()?.recv().await };
            tokio::select! {
                biased;
                _ = self.terminate.recv() => {}
                _ = self.interrupt.recv() => {}
                Some(()) = hangup, if self.seen == 0 => {}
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
