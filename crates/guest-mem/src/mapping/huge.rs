//! Where the host puts a mapping's pages: on huge ones, and on which NUMA node.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::fs::{OFlags, SealFlags, fcntl_get_seals, fcntl_getfl, fstat, fstatfs};

use super::{HUGE_PAGE, Mapping, OutOfRange, READ_WRITE};

const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;

/// The advice of `<linux/mman.h>` that makes a huge page, since Linux 6.1.
const MADV_COLLAPSE: i32 = 25;

/// The flags of `get_mempolicy`, from `<linux/mempolicy.h>`.
const MPOL_F_NODE: libc::c_ulong = 1;
const MPOL_F_ADDR: libc::c_ulong = 2;

impl Mapping {
    /// The size of a transparent huge page on hosts with 4 KiB pages.
    #[doc(hidden)]
    pub const HUGE_PAGE: usize = HUGE_PAGE;

    /// Like [`anonymous_huge`](Self::anonymous_huge), in the first `len` bytes of a memfd that is
    /// sealed against shrinking. Reading takes memory too, and on most hosts only
    /// [`make_huge`](Self::make_huge) gives huge pages.
    #[doc(hidden)]
    pub fn memfd_huge(memfd: BorrowedFd<'_>, len: usize) -> io::Result<Self> {
        let seals = fcntl_get_seals(memfd).unwrap_or(SealFlags::empty());
        if seals.intersects(SealFlags::WRITE | SealFlags::FUTURE_WRITE) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "it is sealed against writing",
            ));
        }
        if !seals.contains(SealFlags::SHRINK) || fstat(memfd)?.st_size.cast_unsigned() < len as u64
        {
            let problem = format!("it is no sealed memfd of {len} bytes");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        if fcntl_getfl(memfd)? & OFlags::ACCMODE != OFlags::RDWR {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not open for writing"));
        }
        // On hugetlbfs, Linux would round the mapping up to a page, and so past the end of `room`.
        if fstatfs(memfd)?.f_type != TMPFS_MAGIC {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is a memfd on hugetlbfs"));
        }
        // This aligns it, and has the host refuse a size that it could never supply.
        let room = Self::anonymous_huge(len)?;
        let (start, flags) = (room.start().cast(), libc::MAP_SHARED | libc::MAP_FIXED);
        // SAFETY: this replaces pages of `room`, to which nothing refers, and which unmaps them.
        let mapped = unsafe { libc::mmap(start, len, READ_WRITE, flags, memfd.as_raw_fd(), 0) };
        if mapped == libc::MAP_FAILED {
            let error = io::Error::last_os_error();
            // An older Linux has unmapped the room by now, and another thread may have that range.
            std::mem::forget(room);
            return Err(error);
        }
        room.hint(libc::MADV_HUGEPAGE);
        room.hint(libc::MADV_DONTDUMP);
        Ok(Self { freeing: Some(libc::MADV_REMOVE), ..room })
    }

    /// Sets the [`HUGE_PAGE`](Self::HUGE_PAGE) bytes at `offset` to zeros, on one page if the host
    /// can.
    #[doc(hidden)]
    pub fn make_huge(&self, offset: usize) -> Result<(), OutOfRange> {
        self.release(offset, HUGE_PAGE)?;
        // Linux collapses no range that is empty.
        self.zero(offset, 1)?;
        let start = self.writable_range(offset, HUGE_PAGE)?;
        // SAFETY: the range is our own, and keeps its contents.
        unsafe { libc::madvise(start.cast(), HUGE_PAGE, MADV_COLLAPSE) };
        Ok(())
    }

    pub(crate) fn node_of(&self, offset: usize) -> Option<u32> {
        let (address, mut node) = (self.range(offset, 1).ok()?, 0 as libc::c_int);
        let (no_mask, flags) = (0_usize, MPOL_F_NODE | MPOL_F_ADDR);
        // SAFETY: Linux writes one int to `node`, and only looks the address up.
        let result = unsafe {
            libc::syscall(libc::SYS_get_mempolicy, &raw mut node, no_mask, no_mask, address, flags)
        };
        u32::try_from(node).ok().filter(|_| result == 0)
    }
}
