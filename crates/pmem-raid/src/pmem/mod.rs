//! Persistent memory, or a file standing in for it, as a mapped block device.

mod channel;
pub(crate) mod host;
pub(crate) mod media;
mod open;
pub(crate) mod window;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::{fmt, io};

use bdev::{Bdev, Channel, Info, Opening, checked};

use channel::PmemChannel;
use media::Media;
pub use open::PmemOptions;

/// How writes to a [`Pmem`] become durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Persistence {
    /// Device DAX: streaming stores and a fence make writes durable.
    DeviceDax,
    /// A file mapped with `MAP_SYNC`: streaming stores and a fence make writes durable.
    MapSync,
    /// An ordinary file that is treated as persistent memory on request. A flush does nothing.
    Cpu,
    /// A file in the page cache: a flush syncs it.
    Msync,
}

impl fmt::Display for Persistence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::DeviceDax => "devdax",
            Self::MapSync => "map-sync",
            Self::Cpu => "cpu",
            Self::Msync => "msync",
        })
    }
}

/// Device DAX or a file, mapped whole, and locked against other writers.
///
/// A page that raises `SIGBUS` is taken out of the mapping. In a file it is served by system calls
/// from then on, which say what is wrong with it, and clear a bad block that is written whole.
/// On device DAX it gives I/O errors.
#[derive(Debug)]
pub struct Pmem {
    info: Info,
    pub(crate) media: Arc<Media>,
    /// The file, for I/O through system calls. Device DAX has none.
    file: Option<bdev::File>,
    /// Set for good once the file was found too short: a write would fill it up with zeros.
    truncated: Arc<AtomicBool>,
    node: Option<u32>,
}

impl Pmem {
    /// Options for opening an existing device or file.
    pub fn options() -> PmemOptions {
        PmemOptions::default()
    }

    /// How writes become durable.
    pub fn persistence(&self) -> Persistence {
        self.media.persistence
    }

    /// The NUMA node that the memory is attached to, if Linux knows.
    pub fn node(&self) -> Option<u32> {
        self.node
    }

    /// How many pages have raised `SIGBUS` since the device was opened, up to 256.
    pub fn bad_pages(&self) -> usize {
        self.media.lost_pages()
    }

    /// The file, for I/O through system calls. Device DAX has none.
    #[doc(hidden)]
    pub fn file(&self) -> Option<&bdev::File> {
        self.file.as_ref()
    }

    /// Whether the file was created when it was opened.
    pub fn was_created(&self) -> bool {
        self.file.as_ref().is_some_and(bdev::File::was_created)
    }
}

/// The descriptor, with which another process can [adopt](PmemOptions::adopt) the device.
#[doc(hidden)]
impl std::os::fd::AsFd for Pmem {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.media.file.as_fd()
    }
}

impl Bdev for Pmem {
    fn info(&self) -> Info {
        self.info
    }

    fn is_near(&self, node: u32) -> bool {
        self.node.is_none_or(|own| own == node)
    }

    /// Memory that needs no `msync` is this host's alone.
    fn is_exclusive(&self) -> bool {
        self.media.is_direct || self.file.as_ref().is_none_or(Bdev::is_exclusive)
    }

    fn drop_cache(&self, range: Range<u64>) -> io::Result<()> {
        self.file.as_ref().map_or(Ok(()), |file| file.drop_cache(range))
    }

    fn free_space(&self) -> Option<u64> {
        self.file.as_ref()?.free_space()
    }

    fn reserve(&self, range: Range<u64>) -> io::Result<()> {
        self.file.as_ref().map_or(Ok(()), |file| file.reserve(range))
    }

    fn has_failed_flush(&self) -> bool {
        self.file.iter().any(Bdev::has_failed_flush)
    }

    fn clear_flush_failure(&self) {
        self.file.iter().for_each(Bdev::clear_flush_failure);
    }

    fn disk_id(&self) -> Option<u64> {
        self.file.as_ref()?.disk_id()
    }

    fn cache_epoch(&self) -> u64 {
        self.file.as_ref().filter(|_| !self.media.is_direct).map_or(0, Bdev::cache_epoch)
    }

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        Ok(checked(self.info, opening, PmemChannel::new(self, opening)?))
    }
}
