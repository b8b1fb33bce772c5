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

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::log;
use crate::{process, service};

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
            let _ = prctl::set_child_subreaper(true);
        }
    }

    /// Runs no destructor. `is_to_stop` passes on a signal that came during the upgrade.
    pub(crate) fn leave(self, is_to_stop: bool) -> ! {
        if is_to_stop {
            // The successor is our child and not waited for, so the id is still its own.
            let _ = kill(Pid::from_raw(self.successor.cast_signed()), Signal::SIGTERM);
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
    signals.add(Signal::SIGCHLD);
    signals.thread_block()?;
    // A daemon that has handed over ends with 0, at any time.
    let mut code = 0;
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Ok(WaitStatus::Exited(_, status)) => code = code.max(status),
            Ok(WaitStatus::Signaled(_, signal, _)) => code = 128 + signal as i32,
            Err(Errno::ECHILD) => return Ok(code),
            _ => match signals.wait()? {
                Signal::SIGCHLD => {}
                // A daemon that has ended needs no signal.
                signal => drop(lifeline.write_all(&[signal as u8])),
            },
        }
    }
}
