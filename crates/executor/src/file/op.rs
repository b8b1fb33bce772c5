//! File operations, each as a ring entry and as a blocking call.

use std::io;
use std::os::fd::RawFd;

use io_uring::{opcode, squeue, types};

/// `BLKDISCARD` of `<linux/fs.h>`.
const BLKDISCARD: libc::Ioctl = libc::_IO(0x12, 119);

/// One operation on a file. Offsets and lengths are in bytes.
///
/// A read or write takes at most 1024 buffers of less than 2 GiB in all, and may be short.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum FileOp {
    /// Reads into `buffers`.
    Read { offset: u64, buffers: *const [libc::iovec] },
    /// Writes from `buffers`. If `durable`, it completes once the data is on stable storage.
    Write { offset: u64, buffers: *const [libc::iovec], durable: bool },
    /// `fdatasync`.
    Sync,
    /// `fallocate`, with its `FALLOC_FL_*` flags as `mode`.
    Allocate { offset: u64, len: u64, mode: i32 },
    /// Discards a range of a block device.
    Discard { offset: u64, len: u64 },
}

impl FileOp {
    /// The ring entry, if every kernel that we use io_uring on has one for this.
    ///
    /// # Safety
    ///
    /// `buffers` is valid.
    #[inline]
    pub(super) unsafe fn entry(self, fd: RawFd) -> Option<squeue::Entry> {
        let fd = types::Fd(fd);
        let narrow = |len: usize| u32::try_from(len).unwrap_or(u32::MAX);
        Some(match self {
            // SAFETY: the caller's promise.
            Self::Read { offset, buffers } => match unsafe { &*buffers } {
                [one] => opcode::Read::new(fd, one.iov_base.cast(), narrow(one.iov_len))
                    .offset(offset)
                    .build(),
                many => {
                    opcode::Readv::new(fd, many.as_ptr(), narrow(many.len())).offset(offset).build()
                }
            },
            // SAFETY: the caller's promise.
            Self::Write { offset, buffers, durable } => match unsafe { &*buffers } {
                [one] => opcode::Write::new(fd, one.iov_base.cast(), narrow(one.iov_len))
                    .offset(offset)
                    .rw_flags(write_flags(durable))
                    .build(),
                many => opcode::Writev::new(fd, many.as_ptr(), narrow(many.len()))
                    .offset(offset)
                    .rw_flags(write_flags(durable))
                    .build(),
            },
            Self::Sync => opcode::Fsync::new(fd).flags(types::FsyncFlags::DATASYNC).build(),
            Self::Allocate { offset, len, mode } => {
                opcode::Fallocate::new(fd, len).offset(offset).mode(mode).build()
            }
            Self::Discard { .. } => return None,
        })
    }

    /// Does the operation now. Returns what a ring would: a count, or a negated error number.
    ///
    /// # Safety
    ///
    /// `fd` is open, and `buffers` and the memory that it lists are valid.
    pub(super) unsafe fn run(self, fd: RawFd) -> i32 {
        let count =
            |buffers: *const [libc::iovec]| i32::try_from(buffers.len()).unwrap_or(i32::MAX);
        // SAFETY: the caller's promise. A value that turns negative is refused by the kernel.
        let result = unsafe {
            match self {
                Self::Read { offset, buffers } => {
                    libc::preadv(fd, buffers.cast(), count(buffers), offset.cast_signed())
                }
                Self::Write { offset, buffers, durable } => {
                    let flags = write_flags(durable);
                    libc::pwritev2(fd, buffers.cast(), count(buffers), offset.cast_signed(), flags)
                }
                Self::Sync => libc::fdatasync(fd) as isize,
                Self::Allocate { offset, len, mode } => {
                    libc::fallocate(fd, mode, offset.cast_signed(), len.cast_signed()) as isize
                }
                Self::Discard { offset, len } => {
                    libc::ioctl(fd, BLKDISCARD, &[offset, len]) as isize
                }
            }
        };
        if result < 0 {
            -io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO)
        } else {
            // Linux moves less than 2 GiB in one call.
            i32::try_from(result).unwrap_or(i32::MAX)
        }
    }
}

fn write_flags(durable: bool) -> i32 {
    if durable { libc::RWF_DSYNC } else { 0 }
}
