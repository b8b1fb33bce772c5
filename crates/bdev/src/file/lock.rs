//! One writer or many readers, by locks that QEMU's image locking also sees.
//!
//! The processes that have a migratable file open share its first bytes, which keeps all others
//! out. Whichever of them may write also locks the rest. `docs/formats.md` has the layout.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use durable_file::LOCK_TIMEOUT;
use rustix::io::Errno;

use super::open::failed;
use crate::OpenError;

/// QEMU locks this byte of an image that it reads, even with `--force-share`.
const QEMU_READS: i64 = 100;
/// QEMU takes a lock on this byte to mean that no one else may read the image at all.
const QEMU_FORBIDS_READS: i64 = 200;
/// QEMU locks this byte of an image that it writes.
const QEMU_WRITES: i64 = 101;
/// QEMU locks this byte of an image that no one else may write.
const QEMU_FORBIDS_WRITES: i64 = 201;

/// Locked by each process that has a migratable file open, once it has seen that no other program
/// has.
const PEER: i64 = 1023;
/// The bytes from here on are locked by the one peer that may write.
const WRITE_LOCK: i64 = 1024;

/// The bytes from here on are one for each number that a direct reader may have.
const READERS: i64 = 1 << 32;

/// What a process has a file open as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Reader,
    Writer,
    /// One of the processes that share a migratable file, and write it one at a time.
    Peer,
}

/// Locks `file` until its last descriptor is closed.
pub(super) fn acquire(file: &File, path: &Path, role: Role) -> Result<(), OpenError> {
    let attempt = || match role {
        Role::Reader => lock_as_reader(file),
        Role::Writer => set_from_start(file, libc::F_WRLCK, 0).inspect_err(|_| unlock_all(file)),
        Role::Peer => lock_as_peer(file),
    };
    let locked = retry_while_in_use(path, || {
        Ok(is_acquired(attempt()).map_err(failed("lock", path))?.then_some(()))
    });
    match locked {
        Err(OpenError::InUse { path }) if role == Role::Peer => {
            Err(OpenError::NotMigratable { path })
        }
        other => other,
    }
}

/// Waits until no other reader has this `number`, and takes it.
pub(super) fn lock_reader_number(file: &File, path: &Path, number: u32) -> Result<(), OpenError> {
    let byte = READERS + i64::from(number);
    let attempt = || match is_locked(file, byte, 1)? {
        true => Ok(None),
        false => set(file, libc::F_RDLCK, byte, 1).map(Some),
    };
    retry_while_in_use(path, || attempt().map_err(io::Error::from).map_err(failed("lock", path)))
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
    is_acquired(lock_as_reader(file)).unwrap_or(true)
}

/// Makes a writer a peer that holds the write lock.
pub(super) fn admit_peers(file: &File) -> io::Result<()> {
    Ok(set_from_start(file, libc::F_RDLCK, WRITE_LOCK)?)
}

/// Makes a peer the writer, if it is the only one.
pub(super) fn exclude_peers(file: &File) -> io::Result<()> {
    let is_alone = is_acquired(set_from_start(file, libc::F_WRLCK, 0))?;
    let busy = || io::Error::new(io::ErrorKind::ResourceBusy, "another daemon has it open");
    is_alone.then_some(()).ok_or_else(busy)
}

/// Takes the peers' write lock. Returns false if another peer holds it.
pub(super) fn try_write_lock(file: &File) -> io::Result<bool> {
    is_acquired(set(file, libc::F_WRLCK, WRITE_LOCK, 0))
}

pub(super) fn release_write_lock(file: &File) -> io::Result<()> {
    Ok(set(file, libc::F_UNLCK, WRITE_LOCK, 0)?)
}

fn is_acquired(attempt: rustix::io::Result<()>) -> io::Result<bool> {
    match attempt {
        Ok(()) => Ok(true),
        Err(Errno::AGAIN | Errno::ACCESS) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}

/// Repeats `attempt` for a short while, as long as it finds the file in use.
pub(super) fn retry_while_in_use<T>(
    path: &Path,
    attempt: impl FnMut() -> Result<Option<T>, OpenError>,
) -> Result<T, OpenError> {
    // A killed process keeps its files until the kernel has finished its last I/O. Waiting for that
    // keeps an old write from landing on a new one.
    durable_file::retry(LOCK_TIMEOUT, attempt)?
        .ok_or_else(|| OpenError::InUse { path: path.into() })
}

fn lock_as_reader(file: &File) -> rustix::io::Result<()> {
    set(file, libc::F_RDLCK, QEMU_FORBIDS_WRITES, 1)?;
    if is_locked(file, QEMU_WRITES, 1)? { Err(Errno::AGAIN) } else { Ok(()) }
}

/// If another peer has the file open, that peer has already kept other programs out.
fn lock_as_peer(file: &File) -> rustix::io::Result<()> {
    set_from_start(file, libc::F_RDLCK, PEER).inspect_err(|_| unlock_all(file))?;
    if is_locked(file, QEMU_WRITES, PEER - QEMU_WRITES)? && !is_locked(file, PEER, 1)? {
        // The other may be a peer that has come just as far.
        unlock_all(file);
        return Err(Errno::AGAIN);
    }
    set(file, libc::F_RDLCK, PEER, 1)
}

/// Locks all bytes before `end`, or with 0 the whole file, but for the two that `qemu-img -U`
/// needs. Every other user has a lock in the highest part, so that comes first and decides.
fn set_from_start(file: &File, kind: i32, end: i64) -> rustix::io::Result<()> {
    let highest = QEMU_FORBIDS_READS + 1;
    set(file, kind, highest, (end - highest).max(0))?;
    set(file, kind, QEMU_READS + 1, QEMU_FORBIDS_READS - QEMU_READS - 1)?;
    set(file, kind, 0, QEMU_READS)
}

fn unlock_all(file: &File) {
    // The lock ends with the descriptor in any case.
    let _ = set(file, libc::F_UNLCK, 0, 0);
}

fn set(file: &File, kind: i32, start: i64, len: i64) -> rustix::io::Result<()> {
    ofd_lock(file, libc::F_OFD_SETLK, kind, start, len).map(drop)
}

/// Whether anyone else has a lock on these bytes.
fn is_locked(file: &File, start: i64, len: i64) -> rustix::io::Result<bool> {
    ofd_lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, start, len).map(|kind| kind != libc::F_UNLCK)
}

/// Sets or tests a lock of the open file description, which `rustix` has no call for. A length of 0
/// reaches past the end of the file. Returns the kind of lock that the kernel leaves in the request.
#[allow(unsafe_code)]
#[expect(clippy::cast_possible_truncation, reason = "the constants are below 4")]
fn ofd_lock(file: &File, command: i32, kind: i32, start: i64, len: i64) -> rustix::io::Result<i32> {
    let (l_type, l_whence) = (kind as i16, libc::SEEK_SET as i16);
    let mut range = libc::flock { l_type, l_whence, l_start: start, l_len: len, l_pid: 0 };
    // SAFETY: both commands that this module passes take a pointer to one `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut range) } {
        -1 => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
        _ => Ok(range.l_type.into()),
    }
}
