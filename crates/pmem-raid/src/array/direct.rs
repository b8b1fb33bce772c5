//! A whole array without redundancy as one range of addresses.

#![expect(unsafe_code, reason = "it makes a mapping")]

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::{fmt, io};

use futures_lite::future::block_on;

use super::Array;
use crate::geometry::bytes;
use crate::kernels::{Fence, fence, write_back};
use crate::pmem::media::{Pages, READ_WRITE};
use crate::{Error, Persistence};

/// A linear or RAID 0 array, mapped for loads and stores. It keeps the array open.
///
/// Unlike the array's channels and sessions, it lets a bad block raise `SIGBUS`.
pub struct DirectMapping {
    pages: Pages,
    /// The bytes of `pages` before the first one that suits the members' page size.
    lead: usize,
    len: usize,
    needs_msync: bool,
    _manager: Arc<dyn Send + Sync>,
}

impl DirectMapping {
    pub(super) fn new(array: &Array) -> Result<Self, Error> {
        let (shared, geometry) = (&array.shared, &array.shared.geometry);
        let refuse = |why: String| Err(Error::Unmappable(why));
        if shared.guards_writes() {
            return refuse("stores would bypass its redundancy and its log; use a session".into());
        }
        let view = shared.state().view.clone();
        let mut media = Vec::new();
        for device in view.devices.iter().flatten() {
            match &device.media {
                Some(mapped) => media.push(mapped),
                None => return refuse(format!("{:?} is not pmem; use a session", device.name)),
            }
        }
        let page = media.iter().map(|media| media.page).max().unwrap_or(1);
        let len = usize::try_from(shared.info.size()).map_err(io::Error::other)?;
        let pages = Pages::map(None, len + page, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS)?;
        let (lead, mut offset) = (pages.start().align_offset(page), 0);
        while offset < len {
            let place = geometry.locate(offset as u64);
            let (media, from) = (media[place.member], geometry.data_start + place.offset);
            if !(from | place.room).is_multiple_of(page as u64) {
                return refuse(format!(
                    "its stripe is not a multiple of {page} bytes; create it with one that is"
                ));
            }
            let (to, fd) =
                (pages.start().wrapping_add(lead + offset).cast(), media.file.as_raw_fd());
            let flags = media.persistence.flags() | libc::MAP_FIXED;
            // SAFETY: this replaces a part of the range that `pages` has reserved.
            if unsafe {
                libc::mmap(to, bytes(place.room), READ_WRITE, flags, fd, from.cast_signed())
            } != to
            {
                let cause = io::Error::last_os_error();
                return refuse(format!(
                    "{cause}; each stripe takes one of vm.max_map_count, so raise that or use a larger stripe"
                ));
            }
            offset += bytes(place.room);
        }
        // Commit first, as any first write does, so that an older copy of a member can be detected.
        block_on(shared.commit())?;
        let needs_msync = media.iter().any(|media| media.persistence == Persistence::Msync);
        Ok(Self { pages, lead, len, needs_msync, _manager: array.manager.clone() })
    }

    /// The address of the array's first byte, which is valid while the mapping lives.
    pub fn as_ptr(&self) -> *mut u8 {
        self.pages.start().wrapping_add(self.lead)
    }

    /// The length of the mapping in bytes, which is the array's size.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Makes the stores to a range durable: by writing back its cache lines and a fence, or by
    /// `msync` if a member needs that.
    pub fn persist(&self, offset: usize, len: usize) -> io::Result<()> {
        if offset > self.len || len > self.len - offset {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, bdev::IoError::OutOfRange));
        }
        let start = self.as_ptr().wrapping_add(offset);
        if self.needs_msync {
            let skew = offset % rustix::param::page_size();
            // SAFETY: the range is mapped, and this changes none of it.
            if unsafe { libc::msync(start.sub(skew).cast(), len + skew, libc::MS_SYNC) } != 0 {
                return Err(io::Error::last_os_error());
            }
        } else if len > 0 {
            // SAFETY: as above.
            unsafe { write_back(start, len) };
            fence(Fence::Data);
        }
        Ok(())
    }
}

impl fmt::Debug for DirectMapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DirectMapping").field("size", &self.len).finish_non_exhaustive()
    }
}
