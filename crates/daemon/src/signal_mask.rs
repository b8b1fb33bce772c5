//! Signal masks and `signalfd`, which `rustix` leaves to the C library.

#![allow(unsafe_code)]

use std::io;
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::ptr::{null, null_mut};

use rustix::process::Signal;

/// Whether the process ignores `signal`, as it does SIGHUP under `nohup`.
pub(super) fn is_ignored(signal: Signal) -> bool {
    // SAFETY: a `sigaction` of zeros is valid, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal.as_raw(), null(), &raw mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

fn set_of(signals: &[Signal]) -> libc::sigset_t {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: the set is valid as zeros, and these calls change nothing else.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for signal in signals {
            libc::sigaddset(set.as_mut_ptr(), signal.as_raw());
        }
        set.assume_init()
    }
}

/// Blocks `signals` in this thread, in the threads that it starts, and in a program that it execs.
pub(super) fn block(signals: &[Signal]) -> io::Result<()> {
    // SAFETY: the set is valid, and the old mask is not asked for.
    match unsafe { libc::pthread_sigmask(libc::SIG_BLOCK, &set_of(signals), null_mut()) } {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}

/// Waits for one of `signals`, which must be blocked, and returns its number. This needs no descriptor.
pub(super) fn wait(signals: &[Signal]) -> io::Result<i32> {
    let mut number = 0;
    // SAFETY: the set is valid, and the call writes one integer.
    match unsafe { libc::sigwait(&set_of(signals), &raw mut number) } {
        0 => Ok(number),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}

/// A descriptor from which blocked signals are read.
pub(super) struct SignalFd(OwnedFd);

impl SignalFd {
    pub(super) fn new(signals: &[Signal]) -> io::Result<Self> {
        let flags = libc::SFD_NONBLOCK | libc::SFD_CLOEXEC;
        // SAFETY: the set is valid.
        match unsafe { libc::signalfd(-1, &set_of(signals), flags) } {
            -1 => Err(io::Error::last_os_error()),
            // SAFETY: the descriptor is new, and nothing else owns it.
            fd => Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) })),
        }
    }

    /// The number of the next signal and the process that sent it, or `WouldBlock`.
    pub(super) fn read(&self) -> io::Result<(i32, u32)> {
        let mut bytes = [0_u8; size_of::<libc::signalfd_siginfo>()];
        rustix::io::read(&self.0, &mut bytes)?;
        // SAFETY: the structure is plain integers, which any bytes are valid as.
        let info: libc::signalfd_siginfo = unsafe { mem::transmute(bytes) };
        Ok((info.ssi_signo.cast_signed(), info.ssi_pid))
    }
}

impl AsRawFd for SignalFd {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
