//! One writer or many readers, by locks that QEMU's image locking also sees.
//!
//! The processes that have a migratable file open share its first bytes, which keeps all others
//! out, and take turns at locking the rest. `docs/formats.md` has the layout.

use std::fs::File;
use std::io;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use super::open::failed;
use crate::OpenError;

/// A killed process keeps its files until the kernel has finished its last I/O, a moment after
/// its end. Its successor has to wait for that, so that no old write lands on a new one.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(5);

/// QEMU locks this byte of an image that it reads, even with `--force-share`.
const QEMU_READS: i64 = 100;
/// QEMU takes a lock on this byte to mean that no one else may read the image at all.
const QEMU_FORBIDS_READS: i64 = 200;
/// QEMU locks this byte of an image that it writes.
const QEMU_WRITES: i64 = 101;
/// QEMU locks this byte of an image that no one else may write.
const QEMU_FORBIDS_WRITES: i64 = 201;

/// Locked by each process that has a migratable file open, once it has seen that no stranger has.
const PEER: i64 = 1023;
/// From here on, locked by the one of those that may write.
const TURN: i64 = 1024;

/// From here on, a byte for each number that a direct reader may have.
const READERS: i64 = 1 << 32;

/// What a process has a file open as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Reader,
    Writer,
    /// One of those that take turns at writing.
    Peer,
}

/// Locks `file` until its last descriptor is closed.
pub(super) fn acquire(file: &File, path: &Path, role: Role) -> Result<(), OpenError> {
    let attempt = || match role {
        Role::Reader => lock_as_reader(file),
        Role::Writer => set_from_start(file, libc::F_WRLCK, 0).inspect_err(|_| unlock_all(file)),
        Role::Peer => lock_as_peer(file),
    };
    let locked =
        patiently(path, || Ok(is_had(attempt()).map_err(failed("lock", path))?.then_some(())));
    match locked {
        Err(OpenError::InUse { path }) if role == Role::Peer => {
            Err(OpenError::NotMigratable { path })
        }
        other => other,
    }
}

/// Waits until no other reader has this `number`, and takes it.
pub(super) fn succeed_reader(file: &File, path: &Path, number: u32) -> Result<(), OpenError> {
    let byte = READERS + i64::from(number);
    let attempt = || match is_locked(file, byte, 1)? {
        true => Ok(None),
        false => set(file, libc::F_RDLCK, byte, 1).map(Some),
    };
    patiently(path, || attempt().map_err(io::Error::from).map_err(failed("lock", path)))
}

/// Opens the two gaps of [`set_from_start`] in a lock that came from another process.
pub(super) fn admit_forced_readers(file: &File) {
    for byte in [QEMU_READS, QEMU_FORBIDS_READS] {
        // If this fails, such a reader stays out.
        let _ = set(file, libc::F_UNLCK, byte, 1);
    }
}

/// Whether QEMU or a daemon has the file open for writing.
pub(super) fn has_writer(file: &File) -> bool {
    is_locked(file, QEMU_WRITES, 1).unwrap_or(false)
}

/// A filesystem that has no locks has no writer that could be seen either.
pub(super) fn keep_writers_out(file: &File) -> bool {
    is_had(lock_as_reader(file)).unwrap_or(true)
}

/// Makes a writer the peer whose turn it is.
pub(super) fn admit_peers(file: &File) -> io::Result<()> {
    Ok(set_from_start(file, libc::F_RDLCK, TURN)?)
}

/// Makes a peer the writer, if it is the only one.
pub(super) fn exclude_peers(file: &File) -> io::Result<()> {
    let is_alone = is_had(set_from_start(file, libc::F_WRLCK, 0))?;
    let busy = || io::Error::new(io::ErrorKind::ResourceBusy, "another daemon has it open");
    is_alone.then_some(()).ok_or_else(busy)
}

/// Returns false if it is another peer's turn.
pub(super) fn take_turn(file: &File) -> io::Result<bool> {
    is_had(set(file, libc::F_WRLCK, TURN, 0))
}

pub(super) fn leave_turn(file: &File) -> io::Result<()> {
    Ok(set(file, libc::F_UNLCK, TURN, 0)?)
}

fn is_had(attempt: nix::Result<()>) -> io::Result<bool> {
    match attempt {
        Ok(()) => Ok(true),
        Err(Errno::EAGAIN | Errno::EACCES) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}

/// Repeats `attempt` for a short while, as long as it finds the file in use.
pub(super) fn patiently<T>(
    path: &Path,
    mut attempt: impl FnMut() -> Result<Option<T>, OpenError>,
) -> Result<T, OpenError> {
    let start = Instant::now();
    loop {
        match attempt()? {
            Some(value) => return Ok(value),
            None if start.elapsed() < PATIENCE => thread::sleep(RETRY),
            None => return Err(OpenError::InUse { path: path.into() }),
        }
    }
}

fn lock_as_reader(file: &File) -> nix::Result<()> {
    set(file, libc::F_RDLCK, QEMU_FORBIDS_WRITES, 1)?;
    if is_locked(file, QEMU_WRITES, 1)? { Err(Errno::EAGAIN) } else { Ok(()) }
}

/// Where a peer is, it has kept strangers out.
fn lock_as_peer(file: &File) -> nix::Result<()> {
    set_from_start(file, libc::F_RDLCK, PEER).inspect_err(|_| unlock_all(file))?;
    if is_locked(file, QEMU_WRITES, PEER - QEMU_WRITES)? && !is_locked(file, PEER, 1)? {
        // The other may be a peer that has come just as far.
        unlock_all(file);
        return Err(Errno::EAGAIN);
    }
    set(file, libc::F_RDLCK, PEER, 1)
}

/// Locks all bytes before `end`, or with 0 the whole file, but for the two that `qemu-img -U` needs.
/// Every other user has a lock in the highest part, so that comes first and decides.
fn set_from_start(file: &File, kind: i32, end: i64) -> nix::Result<()> {
    let highest = QEMU_FORBIDS_READS + 1;
    set(file, kind, highest, (end - highest).max(0))?;
    set(file, kind, QEMU_READS + 1, QEMU_FORBIDS_READS - QEMU_READS - 1)?;
    set(file, kind, 0, QEMU_READS)
}

fn unlock_all(file: &File) {
    // The lock ends with the descriptor in any case.
    let _ = set(file, libc::F_UNLCK, 0, 0);
}

fn set(file: &File, kind: i32, start: i64, len: i64) -> nix::Result<()> {
    fcntl(file, FcntlArg::F_OFD_SETLK(&range(kind, start, len))).map(drop)
}

/// Whether anyone else has a lock on these bytes.
fn is_locked(file: &File, start: i64, len: i64) -> nix::Result<bool> {
    let mut other = range(libc::F_WRLCK, start, len);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut other))?;
    Ok(i32::from(other.l_type) != libc::F_UNLCK)
}

/// A length of 0 means the whole file.
#[expect(clippy::cast_possible_truncation, reason = "the constants are below 4")]
fn range(kind: i32, start: i64, len: i64) -> libc::flock {
    let (l_type, l_whence) = (kind as i16, libc::SEEK_SET as i16);
    libc::flock { l_type, l_whence, l_start: start, l_len: len, l_pid: 0 }
}
