//! The daemon as a Unix process: its log, its limits and its signal mask.

use std::{fs, io};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};

use crate::log;

/// Room for the descriptors of about a thousand devices.
const DESCRIPTORS: u64 = 16384;

/// Must come before any thread is started, as threads inherit the signal mask.
pub(super) fn prepare() -> io::Result<()> {
    // With the signal held back, a write past RLIMIT_FSIZE fails alone and kills nothing.
    (stop_signals() | Signal::SIGXFSZ).thread_block()?;

    // Each queue takes several descriptors, and the usual soft limit is 1024.
    let raised = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map(|()| hard));
    // Once there are threads, each doubling of the table waits milliseconds for all of them.
    let highest = raised.unwrap_or(0).min(DESCRIPTORS).saturating_sub(1);
    drop(rustix::io::fcntl_dupfd_cloexec(io::stderr(), highest.try_into().unwrap_or(0)));

    log::start()?;
    if let Err(errno) = raised {
        tracing::warn!("cannot raise the limit on open files: {errno}");
    }
    Ok(())
}

/// They are blocked and read, never handled, so that none is lost across an `exec`.
pub(super) fn stop_signals() -> SigSet {
    let hangup = (!ignores_hangups()).then_some(Signal::SIGHUP);
    [Signal::SIGTERM, Signal::SIGINT].into_iter().chain(hangup).collect()
}

/// Whether `nohup` or the like started us. Asking `sigaction` instead would take unsafe code.
fn ignores_hangups() -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask & (1 << (Signal::SIGHUP as u32 - 1)) != 0)
}
