//! Dropping the host's cached pages of a file that other hosts write.

use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::AsRawFd;

use rustix::fs::Advice;

use super::probe;

/// The kernel drops only whole folios, which are aligned and at most this large.
const LARGEST_FOLIO: u64 = 2 << 20;

/// Drops all clean pages, unless only this host can have written the file.
pub(super) fn forget_stale_pages(file: &File) {
    if !probe::is_on_local_filesystem(file) {
        // On a regular file, this advice cannot fail.
        let _ = rustix::fs::fadvise(file, 0, None, Advice::DontNeed);
    }
}

/// The start and the length of the folios around `range`.
fn folios(range: Range<u64>) -> (u64, u64) {
    let start = range.start - range.start % LARGEST_FOLIO;
    (start, range.end.next_multiple_of(LARGEST_FOLIO) - start)
}

pub(super) fn drop_clean_pages(file: &File, range: Range<u64>) {
    let (start, len) = folios(range);
    // On a regular file or a block device, this advice cannot fail.
    let _ = rustix::fs::fadvise(file, start, NonZeroU64::new(len), Advice::DontNeed);
}

/// Writes out the pages around `range`, and drops them. An error is that of a write-back.
#[allow(unsafe_code)]
pub(super) fn write_out_and_drop(file: &File, range: Range<u64>) -> io::Result<()> {
    let (start, len) = folios(range.clone());
    let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE
        | libc::SYNC_FILE_RANGE_WRITE
        | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    // SAFETY: the call takes no pointer.
    let result = unsafe {
        libc::sync_file_range(file.as_raw_fd(), start.cast_signed(), len.cast_signed(), flags)
    };
    if result < 0 {
        let error = io::Error::last_os_error();
        match error.raw_os_error() {
            // A filter on system calls may refuse this one.
            Some(libc::ENOSYS | libc::EPERM) => file.sync_data()?,
            _ => return Err(error),
        }
    }
    drop_clean_pages(file, range);
    Ok(())
}
