//! Where a device has data, and where holes.

use std::os::fd::AsFd;

use rustix::fs::{FileType, SeekFrom, fstat, seek};
use rustix::io::Errno;

/// A stretch of a device, from some offset on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    size: u64,
    allocated: bool,
}

impl Extent {
    /// `size` bytes that may hold data.
    pub fn allocated(size: u64) -> Self {
        Self { size, allocated: true }
    }

    /// `size` bytes that take no space and read as zeros.
    pub fn hole(size: u64) -> Self {
        Self { size, allocated: false }
    }

    /// What lies at `offset` of a file of `size` bytes. It may block, and moves the file's
    /// position.
    #[doc(hidden)]
    pub fn in_file(file: impl AsFd, offset: u64, size: u64) -> Self {
        let rest = size.saturating_sub(offset);
        Self::in_file_with(&file, offset, rest, || match seek(&file, SeekFrom::Hole(offset)) {
            Ok(hole) if hole > offset => hole - offset,
            _ => rest,
        })
    }

    /// Like [`in_file`](Self::in_file), but takes data to go on for 256 KiB. To find its real end
    /// scans the file, which a caller that asks at each step of a copy would have done again and again.
    #[doc(hidden)]
    pub fn roughly_in_file(file: impl AsFd, offset: u64, size: u64) -> Self {
        Self::in_file_with(file, offset, size.saturating_sub(offset), || 256 << 10)
    }

    fn in_file_with(
        file: impl AsFd,
        offset: u64,
        rest: u64,
        data_len: impl FnOnce() -> u64,
    ) -> Self {
        if !fstat(&file).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_file()) {
            return Self::allocated(rest);
        }
        match seek(&file, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => Self::hole(rest),
            Ok(data) if data > offset => Self::hole(rest.min(data - offset)),
            _ => Self::allocated(rest.min(data_len())),
        }
    }

    /// The length in bytes, which is 0 only from the device's end on.
    pub fn size(self) -> u64 {
        self.size
    }

    /// Whether the extent may hold data.
    pub fn is_allocated(self) -> bool {
        self.allocated
    }

    /// This extent, cut off after `size` bytes.
    #[must_use]
    pub fn at_most(self, size: u64) -> Self {
        Self { size: self.size.min(size), ..self }
    }
}
