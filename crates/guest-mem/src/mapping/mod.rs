//! Mapped pages and their lifetime.

mod huge;

use std::fs::File;
use std::io;
use std::sync::Arc;

use rustix::fs::{FsWord, fstatfs};
use rustix::param::page_size;
use vm_memory::{FileOffset, MmapRegion};

use crate::sigbus::Guard;

const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const HUGETLBFS_MAGIC: FsWord = 0x9584_58f6;

/// The size of a transparent huge page on hosts with 4 KiB pages.
const HUGE_PAGE: usize = 2 << 20;

/// An access outside a buffer, or one that the buffer does not allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("access outside the buffer")]
#[non_exhaustive]
pub struct OutOfRange;

/// Pages that any thread, or another process, may change at any time.
///
/// The first mapping of a file installs a `SIGBUS` handler for the process, which passes faults
/// at other addresses on to the handler that it replaced. See [`Mapping::is_faulted`].
#[derive(Debug)]
pub struct Mapping {
    /// Declared before `pages`, so that the handler forgets the addresses before they are reused.
    guard: Option<Guard>,
    pages: MmapRegion,
    /// Bytes of `pages` that are mapped only for alignment, before the first usable one.
    lead: usize,
    len: usize,
    page: usize,
    writable: bool,
    /// The advice that frees the mapping's pages, if they are ours to free.
    freeing: Option<i32>,
    /// Keeps `pages` mapped, if they are another's.
    _lender: Option<Arc<MmapRegion>>,
}

impl Mapping {
    /// Maps `len` private bytes that read as zeros and take memory only once written.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let pages = map(None, len, READ_WRITE, flags)?;
        let (page, freeing) = (page_size(), Some(libc::MADV_DONTNEED));
        Ok(Self { guard: None, pages, lead: 0, len, page, writable: true, freeing, _lender: None })
    }

    /// Like [`anonymous`](Self::anonymous), on transparent huge pages where the host has them.
    pub fn anonymous_huge(len: usize) -> io::Result<Self> {
        let mut mapping = Self::anonymous(len.saturating_add(HUGE_PAGE))?;
        mapping.lead = mapping.pages.as_ptr().align_offset(HUGE_PAGE);
        mapping.len = len;
        mapping.hint(libc::MADV_HUGEPAGE);
        Ok(mapping)
    }

    /// Maps `len` bytes of a file (a memfd and hugetlbfs included) for reading and writing.
    /// Neither `offset` nor `len` needs to be aligned.
    pub fn shared(file: File, offset: u64, len: usize) -> io::Result<Self> {
        Self::of_file(file, offset, len, true)
    }

    /// Like [`shared`](Self::shared), for reading only.
    #[doc(hidden)]
    pub fn shared_read_only(file: File, offset: u64, len: usize) -> io::Result<Self> {
        Self::of_file(file, offset, len, false)
    }

    fn of_file(file: File, offset: u64, len: usize, writable: bool) -> io::Result<Self> {
        let invalid = |problem: String| io::Error::new(io::ErrorKind::InvalidInput, problem);
        let metadata = file.metadata()?;
        // A device, such as DAX, does not report its length here.
        let file_len = if metadata.is_file() { metadata.len() } else { u64::MAX };
        if len == 0 || offset.checked_add(len as u64).is_none_or(|end| end > file_len) {
            let problem = format!("{len} bytes at {offset} are not within a file of {file_len}");
            return Err(invalid(problem));
        }

        let filesystem = fstatfs(&file)?;
        let page = if filesystem.f_type == HUGETLBFS_MAGIC {
            usize::try_from(filesystem.f_bsize).map_err(io::Error::other)?
        } else {
            page_size()
        };
        let lead = usize::try_from(offset % page as u64).map_err(io::Error::other)?;
        let total = (len.checked_add(lead).and_then(|n| n.checked_next_multiple_of(page)))
            .ok_or_else(|| invalid(format!("{len} bytes do not fit in the address space")))?;

        let source = FileOffset::new(file, offset - lead as u64);
        let protection = if writable { READ_WRITE } else { libc::PROT_READ };
        let pages = map(Some(source), total, protection, libc::MAP_SHARED | libc::MAP_NORESERVE)?;
        // SAFETY: `pages` outlives the guard, and tolerates its bytes turning into zeros.
        let guard = unsafe { Guard::new(pages.as_ptr(), total)? };
        let mapping = Self {
            guard: Some(guard),
            pages,
            lead,
            len,
            page,
            writable,
            freeing: None,
            _lender: None,
        };
        mapping.hint(libc::MADV_DONTDUMP);
        Ok(mapping)
    }

    /// Maps the page of a file that holds the byte at `offset`, to be copied when it is written.
    /// Also returns where that page starts.
    pub(crate) fn private_page(file: Arc<File>, offset: u64) -> io::Result<(Self, u64)> {
        let len = page_size();
        let start = offset - offset % len as u64;
        let source = FileOffset::from_arc(file, start);
        let pages = map(Some(source), len, READ_WRITE, libc::MAP_PRIVATE)?;
        // SAFETY: `pages` outlives the guard, and tolerates its bytes turning into zeros.
        let guard = Some(unsafe { Guard::new(pages.as_ptr(), len)? });
        let (lead, page, writable) = (0, len, true);
        let mapping =
            Self { guard, pages, lead, len, page, writable, freeing: None, _lender: None };
        mapping.hint(libc::MADV_DONTDUMP);
        // A fault would otherwise read the pages around it too.
        mapping.hint(libc::MADV_RANDOM);
        Ok((mapping, start))
    }

    /// The pages of `lender`, if they can be read and written.
    #[cfg(feature = "rust-vmm")]
    pub(crate) fn borrowed(lender: Arc<MmapRegion>) -> io::Result<Option<Self>> {
        if lender.prot() & READ_WRITE != READ_WRITE {
            return Ok(None);
        }
        let len = lender.size();
        // SAFETY: these are the lender's own values, and it is kept for as long as the result.
        let pages =
            unsafe { MmapRegion::build_raw(lender.as_ptr(), len, READ_WRITE, lender.flags()) };
        let (pages, page) = (pages.map_err(io::Error::other)?, page_size());
        Ok(Some(Self {
            guard: None,
            pages,
            lead: 0,
            len,
            page,
            writable: true,
            freeing: None,
            _lender: Some(lender),
        }))
    }

    /// The usable length in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }

    /// Starts loading the byte at `offset` into the cache. One out of range is harmless.
    #[doc(hidden)]
    #[inline]
    pub fn prefetch(&self, offset: usize) {
        crate::kernels::prefetch(self.start().wrapping_add(offset));
    }

    /// Whether an access found that the file was cut short or had no space left.
    ///
    /// From that access on the mapping is detached from its file: it reads as zeros and what is
    /// written to it is lost. Ask *after* an access, before trusting it.
    #[inline]
    pub fn is_faulted(&self) -> bool {
        self.guard.as_ref().is_some_and(Guard::is_tripped)
    }

    /// Sets a range to zeros.
    #[doc(hidden)]
    pub fn zero(&self, offset: usize, len: usize) -> Result<(), OutOfRange> {
        let start = self.writable_range(offset, len)?;
        // SAFETY: the range is mapped and writable, and only atomics refer to its bytes.
        unsafe { start.write_bytes(0, len) };
        Ok(())
    }

    /// Sets a range to zeros and, unless the mapping is `shared`, returns its whole pages to the
    /// host.
    #[doc(hidden)]
    pub fn release(&self, offset: usize, len: usize) -> Result<(), OutOfRange> {
        let start = self.writable_range(offset, len)?;
        let head = start.align_offset(self.page).min(len);
        let whole = (len - head) / self.page * self.page;
        let released = self.freeing.is_some_and(|advice| {
            // SAFETY: these are whole pages of our own mapping, which then read as zeros.
            unsafe { libc::madvise(start.add(head).cast(), whole, advice) == 0 }
        });
        if released {
            self.zero(offset, head)?;
            self.zero(offset + head + whole, len - head - whole)
        } else {
            self.zero(offset, len)
        }
    }

    #[inline]
    pub(crate) fn start(&self) -> *mut u8 {
        self.pages.as_ptr().wrapping_add(self.lead)
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.writable
    }

    /// The address of `len` readable bytes at `offset`.
    #[inline]
    pub(crate) fn range(&self, offset: usize, len: usize) -> Result<*mut u8, OutOfRange> {
        if offset <= self.len && len <= self.len - offset {
            Ok(self.start().wrapping_add(offset))
        } else {
            Err(OutOfRange)
        }
    }

    /// The address of `len` writable bytes at `offset`.
    #[inline]
    pub(crate) fn writable_range(&self, offset: usize, len: usize) -> Result<*mut u8, OutOfRange> {
        if self.writable { self.range(offset, len) } else { Err(OutOfRange) }
    }

    /// Gives the kernel advice that it is free to refuse.
    fn hint(&self, advice: i32) {
        // SAFETY: the range is our own, and callers pass only advice that keeps its contents.
        unsafe { libc::madvise(self.pages.as_ptr().cast(), self.pages.size(), advice) };
    }
}

fn map(
    file: Option<FileOffset>,
    len: usize,
    protection: i32,
    flags: i32,
) -> io::Result<MmapRegion> {
    MmapRegion::build(file, len, protection, flags).map_err(|error| match error {
        vm_memory::mmap::MmapRegionError::Mmap(error) => error,
        other => io::Error::other(other),
    })
}
