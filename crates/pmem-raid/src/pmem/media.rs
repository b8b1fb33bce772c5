//! A mapping of persistent memory, which loses a page to a bad block and keeps the rest.

#![expect(unsafe_code, reason = "it makes mappings")]

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst, compiler_fence};

use guest_mem::Rescue;

use super::Persistence;
use crate::kernels::prefetch;

/// With more lost pages than this, the whole mapping is given up.
const MAX_LOST: usize = 256;

pub(crate) const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

/// An address range, unmapped on drop.
#[derive(Debug)]
pub(crate) struct Pages {
    start: *mut u8,
    len: usize,
}

// SAFETY: this owns a range of addresses, and hands out only raw pointers.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    /// Maps the start of `file`, or with none only reserves addresses.
    pub(crate) fn map(file: Option<&File>, len: usize, flags: i32) -> io::Result<Self> {
        let (protection, fd) = file.map_or((libc::PROT_NONE, -1), |f| (READ_WRITE, f.as_raw_fd()));
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), len, protection, flags, fd, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { start: start.cast(), len })
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.start
    }

    /// Gives the kernel advice that keeps the contents, and that it is free to refuse.
    pub(super) fn hint(&self, advice: i32) {
        // SAFETY: the range is our own.
        unsafe { libc::madvise(self.start.cast(), self.len, advice) };
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the range is our own, and whoever points into it keeps this alive.
        unsafe { libc::munmap(self.start.cast(), self.len) };
    }
}

/// The pages that faulted, and were replaced with ordinary memory so that the access could end.
#[derive(Debug)]
struct Lost {
    count: AtomicUsize,
    /// The numbers of the lost pages. Each is recorded before it is replaced, so whoever touched a
    /// replacement finds it here.
    pages: [AtomicUsize; MAX_LOST],
}

#[derive(Debug)]
pub(crate) struct Media {
    /// Declared before `pages`, so that the handler forgets the addresses before they are reused.
    _rescue: Rescue,
    pages: Pages,
    lost: Arc<Lost>,
    /// The offset of a file's last byte, which faults once the file is cut short. The page that it
    /// then ends in does not fault, and reads as zeros.
    last: Option<usize>,
    /// The size of the pages in which the kernel maps the memory.
    pub(crate) page: usize,
    pub(crate) file: Arc<File>,
    pub(crate) persistence: Persistence,
    /// Whether a fence is all that a write needs, since it is durable then or never.
    pub(crate) is_direct: bool,
}

impl Media {
    pub(super) fn new(
        pages: Pages,
        page: usize,
        file: Arc<File>,
        persistence: Persistence,
        is_direct: bool,
    ) -> io::Result<Self> {
        let lost = Lost { count: 0.into(), pages: std::array::from_fn(|_| usize::MAX.into()) };
        let lost = Arc::new(lost);
        let (list, start) = (lost.clone(), pages.start.expose_provenance());
        let replace = move |offset: usize| {
            let Some(entry) = list.pages.get(list.count.fetch_add(1, SeqCst)) else { return false };
            entry.store(offset / page, SeqCst);
            let address = std::ptr::with_exposed_provenance_mut(start + offset / page * page);
            let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            // SAFETY: the page is ours, and `is_sound` disowns whatever is done with it now.
            let done = unsafe { libc::mmap(address, page, READ_WRITE, flags, -1, 0) } == address;
            if !done {
                list.count.fetch_add(MAX_LOST, SeqCst);
            }
            done
        };
        // SAFETY: `pages` outlives it; `replace` uses atomics and one system call.
        let rescue = unsafe { Rescue::new(pages.start, pages.len, replace)? };
        pages.hint(libc::MADV_DONTDUMP);
        let last = (persistence != Persistence::DeviceDax).then(|| pages.len - 1);
        Ok(Self { _rescue: rescue, pages, lost, last, page, file, persistence, is_direct })
    }

    /// The address of a range, which the caller knows to be within the mapping.
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "it is below a length")]
    pub(crate) fn at(&self, offset: u64, len: usize) -> *mut u8 {
        assert!(len <= self.pages.len && offset <= (self.pages.len - len) as u64);
        self.pages.start.wrapping_add(offset as usize)
    }

    /// Starts the walk of the page tables for an offset. A store waits for its walk alone, where
    /// those of a whole batch can overlap: that measured 40% faster on small pages.
    #[inline]
    pub(crate) fn approach(&self, offset: u64) {
        prefetch(self.at(offset, 0));
    }

    /// The word at the start of a row, unless its page is bad.
    pub(crate) fn peek(&self, offset: u64) -> Option<u64> {
        // SAFETY: it is mapped and aligned.
        let word = unsafe { self.at(offset, size_of::<u64>()).cast::<u64>().read_volatile() };
        self.is_sound(offset, size_of::<u64>()).then_some(word)
    }

    /// Whether no page has faulted. Ask *after* an access, before trusting it.
    #[inline]
    pub(crate) fn is_whole(&self) -> bool {
        if let Some(last) = self.last {
            // SAFETY: it is mapped.
            unsafe { self.pages.start.add(last).read_volatile() };
        }
        compiler_fence(SeqCst);
        self.lost.count.load(SeqCst) == 0
    }

    /// Whether no page of a range has faulted. Ask *after* an access, before trusting it.
    #[inline]
    pub(crate) fn is_sound(&self, offset: u64, len: usize) -> bool {
        self.is_whole() || !self.has_lost(offset, len)
    }

    #[cold]
    fn has_lost(&self, offset: u64, len: usize) -> bool {
        let pages = offset / self.page as u64..(offset + len as u64).div_ceil(self.page as u64);
        let lost = self.lost.pages.get(..self.lost.count.load(SeqCst));
        let is_lost = |page: usize| {
            pages.contains(&(page as u64))
                || self.last.is_some_and(|last| last / self.page == page) && self.is_cut_short()
        };
        lost.is_none_or(|lost| lost.iter().any(|page| is_lost(page.load(SeqCst))))
    }

    /// Whether the file has become shorter than the mapping. This is a system call.
    pub(crate) fn is_cut_short(&self) -> bool {
        let length = || (&*self.file).seek(SeekFrom::End(0));
        self.last.is_some_and(|last| length().is_ok_and(|length| length <= last as u64))
    }

    pub(crate) fn lost_pages(&self) -> usize {
        self.lost.count.load(SeqCst).min(MAX_LOST)
    }
}
