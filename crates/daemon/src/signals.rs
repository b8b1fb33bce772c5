//! SIGTERM, SIGINT and SIGHUP. The first asks for a clean stop, and the second gives up on one.

use std::io;
use std::os::unix::net::UnixStream;

use rustix::process::{Signal, getpid, kill_process};
use tokio::io::unix::AsyncFd;

use super::RunError;
use super::process::stop_signals;
use super::signal_mask::SignalFd;
use super::upgrade::stand_by::FAREWELL;

/// Counts the requests to stop.
///
/// SIGHUP never counts as the second: a closing terminal can send two, and a service manager may
/// send one right after SIGTERM. Signals that are passed on are counted apart, since a signal to
/// the whole process group comes both ways.
pub(super) struct StopSignals {
    source: AsyncFd<SignalFd>,
    lifeline: Option<tokio::net::UnixStream>,
    predecessor: Option<u32>,
    direct: usize,
    passed_on: usize,
}

impl StopSignals {
    pub(super) fn new() -> io::Result<Self> {
        #[allow(deprecated, reason = "it is sound for a type that owns its descriptor")]
        let source = AsyncFd::new(SignalFd::new(&stop_signals())?)?;
        Ok(Self { source, lifeline: None, predecessor: None, direct: 0, passed_on: 0 })
    }

    /// Also takes the signals that earlier daemons' processes pass on.
    pub(super) fn follow(
        &mut self,
        predecessor: Option<u32>,
        lifeline: Option<&UnixStream>,
    ) -> io::Result<()> {
        self.predecessor = predecessor;
        if let Some(lifeline) = lifeline {
            lifeline.set_nonblocking(true)?;
            self.lifeline = Some(tokio::net::UnixStream::from_std(lifeline.try_clone()?)?);
        }
        Ok(())
    }

    pub(super) fn count(&self) -> usize {
        self.direct.max(self.passed_on)
    }

    async fn count_to(&mut self, count: usize) {
        while self.count() < count {
            let direct = self.source.async_io(tokio::io::Interest::READABLE, SignalFd::read);
            let (signal, is_direct) = tokio::select! {
                Ok((signal, sender)) = direct => (signal, Some(sender) != self.predecessor),
                signal = passed_on(&mut self.lifeline) => (signal.into(), false),
            };
            if signal != Signal::HUP.as_raw() || self.count() == 0 {
                *if is_direct { &mut self.direct } else { &mut self.passed_on } += 1;
            }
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

/// The next signal from the stand-by. If the stand-by was killed, this kills the daemon too.
async fn passed_on(lifeline: &mut Option<tokio::net::UnixStream>) -> u8 {
    while let Some(socket) = lifeline {
        let mut byte = [FAREWELL];
        match socket.readable().await.and_then(|()| socket.try_read(&mut byte)) {
            Ok(0) => drop(kill_process(getpid(), Signal::KILL)),
            Ok(_) if byte != [FAREWELL] => return byte[0],
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => *lifeline = None,
        }
    }
    std::future::pending().await
}
