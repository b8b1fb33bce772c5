//! Why a device cannot be made, and why a request failed.

use std::io;
use std::path::PathBuf;

/// Why a request failed. Making one allocates nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum IoError {
    /// The request reaches past the end of the device.
    #[error("the request reaches past the end of the device")]
    OutOfRange,
    /// The request's offset or length is no multiple of the block size.
    #[error("the request is not aligned to the block size")]
    Unaligned,
    /// The request would change a read-only device.
    #[error("the device is read-only")]
    ReadOnly,
    /// The storage under the device is full, or a quota is reached.
    #[error("the storage under the device has no space left")]
    NoSpace,
    /// The file under the device has become shorter than the device.
    #[error("the file under the device was cut short")]
    Truncated,
    /// The channel was hurried while another process was the file's writer.
    #[error("another daemon has the lock of the file under the device")]
    Locked,
    /// The server under the device, or a quorum of its replicas, is out of reach.
    #[error("the storage under the device is out of reach")]
    Unavailable,
    /// The storage stayed out of reach for longer than the timeout that its user has set.
    #[error("the storage under the device did not answer within its timeout")]
    TimedOut,
    /// A flush has found that writes which had completed before it are lost.
    #[error("writes that had not been flushed are lost")]
    WritesLost,
    /// Another writer has taken the storage over, or another disk has taken its place.
    #[error("another host has taken over the storage under the device, or it was replaced")]
    Fenced,
    /// The host reported this error number.
    #[error("{}", io::Error::from_raw_os_error(*.0))]
    Os(i32),
}

impl IoError {
    /// Whether the cause can pass. Nothing that had completed is lost, so the request may be
    /// submitted again, even if it is a flush. A layer passes such an error on and stays in
    /// service.
    pub fn is_transient(self) -> bool {
        matches!(self, Self::NoSpace | Self::Unavailable | Self::TimedOut)
    }

    /// Whether the host had no descriptor, thread or memory for the request, which says nothing
    /// about the storage.
    pub fn is_exhaustion(self) -> bool {
        matches!(self, Self::Os(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::EAGAIN))
    }
}

impl From<io::Error> for IoError {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error().unwrap_or(libc::EIO) {
            libc::ENOSPC | libc::EDQUOT => Self::NoSpace,
            other => Self::Os(other),
        }
    }
}

impl From<guest_mem::OutOfRange> for IoError {
    fn from(_: guest_mem::OutOfRange) -> Self {
        Self::OutOfRange
    }
}

/// Why a device cannot be made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum OpenError {
    #[error("a block size of {0} is not supported; use 512 or 4096")]
    BlockSize(u32),
    #[error("the size is 0; a device needs at least one block")]
    Empty,
    #[error("the {what} of {bytes} bytes is no multiple of the {block}-byte block size; round it")]
    #[non_exhaustive]
    Unaligned { what: &'static str, bytes: u64, block: u32 },
    #[error("the range ends past the {base} bytes of its base; lower the offset or the size")]
    OutsideBase { base: u64 },
    #[error("cannot reserve {size} bytes of memory: {cause}; lower the size")]
    #[non_exhaustive]
    Memory { size: u64, cause: io::Error },
    #[error("{path:?} does not exist; correct the path, or create the file")]
    #[non_exhaustive]
    Missing { path: PathBuf },
    #[error("{path:?} is neither a regular file nor a block device")]
    NotStorage { path: PathBuf },
    #[error("{path:?} is in use by another program, device or mount; stop that one first")]
    InUse { path: PathBuf },
    #[error(
        "{path:?} is in use by a program that does not hand it over; \
         make it migratable there too, or stop that one first"
    )]
    #[non_exhaustive]
    NotMigratable { path: PathBuf },
    #[error("{path:?} is a block device, whose lock no other host sees; leave migratable out")]
    MigratableDevice { path: PathBuf },
    #[error("{path:?} holds {actual} bytes, not {wanted}; leave the size out, or resize the file")]
    SizeDiffers { path: PathBuf, actual: u64, wanted: u64 },
    #[error("the filesystem of {path:?} has no direct I/O; turn direct off")]
    #[non_exhaustive]
    NoDirectIo { path: PathBuf },
    #[error(
        "direct I/O on {path:?} needs {needed}-byte blocks, which are too large; turn direct off"
    )]
    #[non_exhaustive]
    DirectBlockSize { path: PathBuf, needed: u32 },
    #[error("cannot {action} {path:?}: {cause}; {}", remedy(cause))]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
}

fn remedy(cause: &io::Error) -> &'static str {
    match cause.raw_os_error() {
        Some(libc::EACCES | libc::EPERM) => "give this user access to it and to its folder",
        Some(libc::EROFS) => "open it read-only, or mount its filesystem for writing",
        Some(libc::ENOENT | libc::ENOTDIR) => "create its folder, or correct the path",
        Some(libc::EFBIG) => "lower the size, or use a filesystem that takes larger files",
        Some(libc::ENOSPC | libc::EDQUOT) => "free some space on its filesystem",
        Some(libc::EMFILE | libc::ENFILE) => "raise the limit on open files",
        _ => "check the path, the size and the filesystem",
    }
}
