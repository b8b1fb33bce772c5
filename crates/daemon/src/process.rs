//! The daemon as a Unix process: its log, its limits and its signal mask.

use std::io;

use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};

use crate::{log, signal_mask};

/// Room for the descriptors of about a thousand devices.
const DESCRIPTORS: u64 = 16384;

/// Sets the process up. This must come before any thread is started, as threads inherit the
/// signal mask.
pub(super) fn prepare() -> io::Result<()> {
    signal_mask::block(&stop_signals())?;
    // With the signal blocked, a write past RLIMIT_FSIZE fails alone and kills nothing.
    signal_mask::block(&[Signal::XFSZ])?;

    // Each queue takes several descriptors, and the usual soft limit is 1024.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let raised = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    // Once there are threads, each doubling of the table waits milliseconds for all of them.
    let highest = maximum.unwrap_or(DESCRIPTORS).min(DESCRIPTORS).saturating_sub(1);
    drop(rustix::io::fcntl_dupfd_cloexec(io::stderr(), highest.try_into().unwrap_or(0)));

    log::start()?;
    if let Err(errno) = raised {
        tracing::warn!("cannot raise the limit on open files: {errno}");
    }
    Ok(())
}

/// The signals that stop the daemon. They are blocked and read, never handled, so that none is lost
/// across an `exec`.
pub(super) fn stop_signals() -> Vec<Signal> {
    let hangup = Some(Signal::HUP).filter(|&it| !signal_mask::is_ignored(it));
    [Signal::TERM, Signal::INT].into_iter().chain(hangup).collect()
}
