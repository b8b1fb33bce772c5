//! File operations, each as a blocking call, and the transfers as ring entries too.

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use io_uring::{opcode, squeue, types};

/// `BLKDISCARD` of `<linux/fs.h>`.
const BLKDISCARD: libc::Ioctl = libc::_IO(0x12, 119);

/// The pauses between tries double from one millisecond, and add up to about a quarter of a second.
const RETRIES: u32 = 8;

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
    /// Writes from `buffers`, and ends once those bytes are durable (`RWF_DSYNC`).
    WriteDurably { offset: u64, buffers: *const [libc::iovec] },
    /// Starts writing the dirty pages of a range to the disk, and waits for none of them.
    StartWriteBack { offset: u64, len: u64 },
    /// `fdatasync`.
    Sync,
    /// Gives a count of 1 if the file is shorter than `least`, and otherwise 0.
    CheckLength { least: u64 },
    /// `fdatasync`, and then the same as `CheckLength`.
    SyncAndCheckLength { least: u64 },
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
        let (offset, buffers, flags) = match self {
            Self::Read { offset, buffers } | Self::Write { offset, buffers } => {
                (offset, buffers, 0)
            }
            Self::WriteDurably { offset, buffers } => (offset, buffers, libc::RWF_DSYNC),
            _ => return None,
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
                .rw_flags(flags)
                .build(),
            (true, many) => {
                opcode::Readv::new(fd, many.as_ptr(), narrow(many.len())).offset(offset).build()
            }
            (false, many) => opcode::Writev::new(fd, many.as_ptr(), narrow(many.len()))
                .offset(offset)
                .rw_flags(flags)
                .build(),
        })
    }

    /// Does the operation now, and again while it is interrupted. If the kernel says to try again,
    /// this does so after pauses, for a limited time.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run).
    pub(super) unsafe fn run_with_retries(self, fd: RawFd) -> i32 {
        // A sync reports a failed write-back only once, whatever its error.
        let is_sync = matches!(self, Self::Sync | Self::SyncAndCheckLength { .. });
        // SAFETY: the caller's promise.
        retry(|| unsafe { self.run(fd) }, !is_sync, std::thread::sleep)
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
            let is_shorter = |least: u64| {
                let length = u64::try_from(libc::lseek(fd, 0, libc::SEEK_END));
                length.map_or(-1, |length| isize::from(length < least))
            };
            match self {
                Self::Read { offset, buffers } => {
                    libc::preadv(fd, buffers.cast(), count(buffers), offset.cast_signed())
                }
                Self::Write { offset, buffers } => {
                    libc::pwritev(fd, buffers.cast(), count(buffers), offset.cast_signed())
                }
                Self::WriteDurably { offset, buffers } => {
                    let (count, offset) = (count(buffers), offset.cast_signed());
                    libc::pwritev2(fd, buffers.cast(), count, offset, libc::RWF_DSYNC)
                }
                Self::StartWriteBack { offset, len } => {
                    let (offset, len) = (offset.cast_signed(), len.cast_signed());
                    libc::sync_file_range(fd, offset, len, libc::SYNC_FILE_RANGE_WRITE) as isize
                }
                Self::Sync => libc::fdatasync(fd) as isize,
                Self::CheckLength { least } => is_shorter(least),
                Self::SyncAndCheckLength { least } => match libc::fdatasync(fd) {
                    // A failure to measure must not pass for lost writes.
                    0 => is_shorter(least).max(0),
                    _ => -1,
                },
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

fn retry(mut call: impl FnMut() -> i32, on_eagain: bool, mut pause: impl FnMut(Duration)) -> i32 {
    for round in 0..RETRIES {
        match call() {
            result if result == -libc::EINTR || on_eagain && result == -libc::EAGAIN => {
                pause(Duration::from_millis(1 << round));
            }
            result => return result,
        }
    }
    call()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The result, and the milliseconds of each pause.
    fn retried(answers: &[i32], on_eagain: bool) -> (i32, Vec<u128>) {
        let (mut answers, mut pauses) = (answers.iter().copied().cycle(), Vec::new());
        let result =
            retry(|| answers.next().unwrap(), on_eagain, |time| pauses.push(time.as_millis()));
        (result, pauses)
    }

    #[test]
    fn a_call_that_may_succeed_later_is_repeated_after_growing_pauses_and_not_for_ever() {
        assert_eq!(retried(&[-libc::EAGAIN, -libc::EINTR, 512], true), (512, vec![1, 2]));
        assert_eq!(retried(&[-libc::EINTR, -libc::EAGAIN], false), (-libc::EAGAIN, vec![1]));
        assert_eq!(retried(&[-libc::EIO], true), (-libc::EIO, vec![]));
        let (result, pauses) = retried(&[-libc::EAGAIN], true);
        assert_eq!((result, pauses.iter().sum()), (-libc::EAGAIN, 255));
    }
}
