//! Keeps the first daemon's process id meaningful after an upgrade.
//!
//! Whoever started the daemon, such as a shell, a supervisor or a container's runtime, waits for
//! that process and signals it. So it stays, as a program that holds nothing but a *lifeline* to
//! the current daemon: it passes on signals, ends when that daemon does, and takes it along when
//! killed. systemd is told the new process id instead.

use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, wait};

use crate::log;
use crate::{process, service, signal_mask};

/// The byte which says that the end of the lifeline will mean nothing. Any other is a signal's number.
pub(crate) const FAREWELL: u8 = 0;

/// How a process leaves once its successor serves.
pub(crate) struct ExitMode {
    binary: PathBuf,
    successor: u32,
    /// This process's end of a new lifeline, if it is to stand by.
    own_end: Option<UnixStream>,
    successors_end: Option<UnixStream>,
}

impl ExitMode {
    pub(super) fn new(binary: &Path, successor: u32, has_stand_by: bool) -> io::Result<Self> {
        let is_needed = !has_stand_by && !service::is_managed();
        let (own_end, successors_end) = is_needed.then(UnixStream::pair).transpose()?.unzip();
        Ok(Self { binary: binary.into(), successor, own_end, successors_end })
    }

    pub(super) fn take_successors_end(&mut self) -> Option<UnixStream> {
        self.successors_end.take()
    }

    pub(super) fn announce(&self) {
        service::moved_to(self.successor);
        if self.own_end.is_some() {
            // So that later daemons become our children. Without it we only end early.
            let _ = set_child_subreaper(Some(getpid()));
        }
    }

    /// Runs no destructor. `is_to_stop` passes on a signal that came during the upgrade.
    pub(crate) fn leave(self, is_to_stop: bool) -> ! {
        if is_to_stop {
            // The successor is our child and not waited for, so the id is still its own.
            Pid::from_raw(self.successor.cast_signed()).map(|pid| kill_process(pid, Signal::TERM));
        }
        log::flush();
        if let Some(mut lifeline) = self.own_end {
            let error = match lifeline.try_clone().map(OwnedFd::from) {
                Ok(input) => Command::new(&self.binary).arg("stand-by").stdin(input).exec(),
                Err(error) => error,
            };
            tracing::warn!("cannot stand by ({error}); the daemon is now {}", self.successor);
            let _ = lifeline.write_all(&[FAREWELL]);
            log::flush();
        }
        std::process::exit(0)
    }
}

/// The `stand-by` command, whose standard input is the lifeline. Returns its exit status.
pub fn run() -> io::Result<i32> {
    let mut lifeline = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut signals = process::stop_signals();
    signals.push(Signal::CHILD);
    signal_mask::block(&signals)?;
    // A daemon that has handed over ends with 0, at any time.
    let mut code = 0;
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some((_, status))) => {
                let killed = status.terminating_signal().map(|signal| 128 + signal);
                code = killed.unwrap_or(code.max(status.exit_status().unwrap_or(0)));
            }
            Err(Errno::CHILD) => return Ok(code),
            _ => match signal_mask::wait(&signals)? {
                signal if signal == Signal::CHILD.as_raw() => {}
                // A daemon that has ended needs no signal.
                signal => drop(lifeline.write_all(&signal.to_le_bytes()[..1])),
            },
        }
    }
}
