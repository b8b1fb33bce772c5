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
        if !fstat(&file).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_file()) {
            return Self::allocated(rest);
        }
        match seek(&file, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => Self::hole(rest),
            Ok(data) if data > offset => Self::hole(rest.min(data - offset)),
            _ => match seek(&file, SeekFrom::Hole(offset)) {
                Ok(hole) if hole > offset => Self::allocated(rest.min(hole - offset)),
                _ => Self::allocated(rest),
            },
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
