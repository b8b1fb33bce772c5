//! One writer or many readers, by locks that QEMU's image locking also sees.

use std::fs::File;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use super::open::failed;
use crate::OpenError;

/// A killed process keeps its files until the kernel has finished its last I/O, a moment after
/// its end. Its successor has to wait for that, so that no old write lands on a new one.
const PATIENCE: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(5);

/// QEMU locks this byte of an image that it writes.
const QEMU_WRITES: i64 = 101;
/// QEMU locks this byte of an image that no one else may write.
const QEMU_FORBIDS_WRITES: i64 = 201;

/// Locks `file` until its last descriptor is closed.
pub(super) fn acquire(file: &File, path: &Path, read_only: bool) -> Result<(), OpenError> {
    patiently(path, || match try_lock(file, read_only) {
        Ok(()) => Ok(Some(())),
        Err(Errno::EAGAIN | Errno::EACCES) => Ok(None),
        Err(errno) => Err(failed("lock", path)(errno.into())),
    })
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

fn try_lock(file: &File, read_only: bool) -> nix::Result<()> {
    if !read_only {
        return fcntl(file, FcntlArg::F_OFD_SETLK(&range(libc::F_WRLCK, 0, 0))).map(drop);
    }
    fcntl(file, FcntlArg::F_OFD_SETLK(&range(libc::F_RDLCK, QEMU_FORBIDS_WRITES, 1)))?;
    let mut writer = range(libc::F_WRLCK, QEMU_WRITES, 1);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut writer))?;
    if i32::from(writer.l_type) == libc::F_UNLCK { Ok(()) } else { Err(Errno::EAGAIN) }
}

/// A length of 0 means the whole file.
#[expect(clippy::cast_possible_truncation, reason = "the constants are below 4")]
fn range(kind: i32, start: i64, len: i64) -> libc::flock {
    let (l_type, l_whence) = (kind as i16, libc::SEEK_SET as i16);
    libc::flock { l_type, l_whence, l_start: start, l_len: len, l_pid: 0 }
}
