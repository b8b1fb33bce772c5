//! File operations, each as a blocking call, and the transfers as ring entries too.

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
    /// Writes from `buffers`.
    Write { offset: u64, buffers: *const [libc::iovec] },
    /// `fdatasync`.
    Sync,
    /// Frees a range, which then reads as zeros.
    PunchHole { offset: u64, len: u64 },
    /// Makes a range read as zeros, and keeps it allocated.
    ZeroRange { offset: u64, len: u64 },
    /// Discards a range of a block device.
    Discard { offset: u64, len: u64 },
}

impl FileOp {
    /// The ring entry of a transfer. The ring would run the others on threads that all of a
    /// core's files share, where one slow file holds up the rest.
    ///
    /// # Safety
    ///
    /// `buffers` is valid.
    #[inline]
    pub(super) unsafe fn entry(self, fd: RawFd) -> Option<squeue::Entry> {
        let (Self::Read { offset, buffers } | Self::Write { offset, buffers }) = self else {
            return None;
        };
        let fd = types::Fd(fd);
        let narrow = |len: usize| u32::try_from(len).unwrap_or(u32::MAX);
        // SAFETY: the caller's promise.
        Some(match (matches!(self, Self::Read { .. }), unsafe { &*buffers }) {
            (true, [one]) => opcode::Read::new(fd, one.iov_base.cast(), narrow(one.iov_len))
                .offset(offset)
                .build(),
            (false, [one]) => opcode::Write::new(fd, one.iov_base.cast(), narrow(one.iov_len))
                .offset(offset)
                .build(),
            (true, many) => {
                opcode::Readv::new(fd, many.as_ptr(), narrow(many.len())).offset(offset).build()
            }
            (false, many) => {
                opcode::Writev::new(fd, many.as_ptr(), narrow(many.len())).offset(offset).build()
            }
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
            let allocate = |mode: i32, offset: u64, len: u64| {
                let mode = mode | libc::FALLOC_FL_KEEP_SIZE;
                libc::fallocate(fd, mode, offset.cast_signed(), len.cast_signed()) as isize
            };
            match self {
                Self::Read { offset, buffers } => {
                    libc::preadv(fd, buffers.cast(), count(buffers), offset.cast_signed())
                }
                Self::Write { offset, buffers } => {
                    libc::pwritev(fd, buffers.cast(), count(buffers), offset.cast_signed())
                }
                Self::Sync => libc::fdatasync(fd) as isize,
                Self::PunchHole { offset, len } => {
                    allocate(libc::FALLOC_FL_PUNCH_HOLE, offset, len)
                }
                Self::ZeroRange { offset, len } => {
                    allocate(libc::FALLOC_FL_ZERO_RANGE, offset, len)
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
