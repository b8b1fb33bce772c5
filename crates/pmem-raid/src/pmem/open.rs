//! Opening and mapping, and finding out what makes a write durable.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;

use bdev::{Bdev, BlockSize, Info, OpenError};

use super::media::{Media, Pages};
use super::{Persistence, Pmem, host};
use crate::kernels::CAN_PERSIST;

/// How to open a [`Pmem`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PmemOptions {
    size: Option<u64>,
    create: bool,
    assume_persistent: bool,
    block_size: BlockSize,
}

impl PmemOptions {
    /// The length that the device or file must have. A file is never resized, unless it is empty.
    pub fn size(self, size: u64) -> Self {
        Self { size: Some(size), ..self }
    }

    /// Creates a missing file as a sparse one of the given [`size`](Self::size).
    pub fn create(self, create: bool) -> Self {
        Self { create, ..self }
    }

    /// Treats an ordinary file as persistent memory, for measuring. Power loss then loses data.
    pub fn assume_persistent(self, assume_persistent: bool) -> Self {
        Self { assume_persistent, ..self }
    }

    /// The block size, 512 by default.
    pub fn block_size(self, block_size: BlockSize) -> Self {
        Self { block_size, ..self }
    }

    /// Opens, locks and maps the device or file. On an error, a file that this call created is
    /// removed again.
    pub fn open(&self, path: &Path) -> Result<Pmem, OpenError> {
        if let Some(device) = fs::metadata(path).ok().filter(|m| m.file_type().is_char_device()) {
            return self.map_device(path, &device, || {
                let file = File::options().read(true).write(true).open(path);
                let file = file.map_err(failed("open", path))?;
                lock(&file, path).map(|()| file)
            });
        }
        let options = bdev::File::options().create(self.create).block_size(self.block_size);
        let file = self.size.into_iter().fold(options, bdev::FileOptions::size).open(path)?;
        match self.map_file(&file) {
            Ok(media) => Ok(assemble(file.info(), media, Some(file))),
            Err(cause) => {
                if file.was_created() {
                    // The first error is the one to report.
                    let _ = fs::remove_file(path);
                }
                Err(failed("map", path)(cause))
            }
        }
    }

    /// Goes on with what another process has [opened](Self::open) at `path`, by a copy of its
    /// descriptor: see [`bdev::FileOptions::adopt`].
    #[doc(hidden)]
    pub fn adopt(&self, fd: OwnedFd, path: &Path) -> Result<Pmem, OpenError> {
        let file = File::from(fd);
        let device = file.metadata().map_err(failed("examine", path))?;
        if device.file_type().is_char_device() {
            return self.map_device(path, &device, || Ok(file));
        }
        let file = bdev::File::options().block_size(self.block_size).adopt(file.into(), path)?;
        let media = self.map_file(&file).map_err(failed("map", path))?;
        Ok(assemble(file.info(), media, Some(file)))
    }

    fn map_file(&self, opened: &bdev::File) -> io::Result<Media> {
        let file = Arc::new(File::from(opened.as_fd().try_clone_to_owned()?));
        let len = usize::try_from(opened.info().size()).map_err(io::Error::other)?;
        let map = |flags| Pages::map(Some(&file), len, flags);
        let synchronous = CAN_PERSIST.then(|| map(Persistence::MapSync.flags()).ok()).flatten();
        let (pages, persistence) = match synchronous {
            Some(pages) => (pages, Persistence::MapSync),
            None if self.assume_persistent => (map(libc::MAP_SHARED)?, Persistence::Cpu),
            None => (map(libc::MAP_SHARED)?, Persistence::Msync),
        };
        // tmpfs has nowhere to sync to.
        let in_memory = host::is_on_tmpfs(&file);
        if in_memory {
            pages.hint(libc::MADV_HUGEPAGE);
        }
        let is_direct = in_memory || persistence != Persistence::Msync;
        Media::new(pages, rustix::param::page_size(), file, persistence, is_direct)
    }

    fn map_device(
        &self,
        path: &Path,
        device: &Metadata,
        open: impl FnOnce() -> Result<File, OpenError>,
    ) -> Result<Pmem, OpenError> {
        let (actual, page) =
            host::dax(device).ok_or(OpenError::NotStorage { path: path.into() })?;
        if !CAN_PERSIST {
            let cause = io::Error::other("device DAX is supported on x86-64 only");
            return Err(failed("map", path)(cause));
        }
        if let Some(wanted) = self.size.filter(|&wanted| wanted != actual) {
            return Err(OpenError::SizeDiffers { path: path.into(), actual, wanted });
        }
        let info = Info::new(actual, self.block_size)?;
        let file = Arc::new(open()?);
        let len = usize::try_from(actual).unwrap_or(usize::MAX);
        let media = Pages::map(Some(&file), len, libc::MAP_SHARED)
            .and_then(|pages| Media::new(pages, page, file, Persistence::DeviceDax, true));
        Ok(assemble(info, media.map_err(failed("map", path))?, None))
    }
}

#[cfg(test)]
impl Pmem {
    /// Memory that behaves like device DAX: nothing reaches it but through the mapping.
    pub(crate) fn like_dax(size: u64) -> Self {
        let file =
            File::from(rustix::fs::memfd_create("pmem", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
        file.set_len(size).unwrap();
        let pages = Pages::map(Some(&file), size.try_into().unwrap(), libc::MAP_SHARED).unwrap();
        let media = Media::new(pages, 4096, Arc::new(file), Persistence::DeviceDax, true).unwrap();
        assemble(Info::new(size, BlockSize::B512).unwrap(), media, None)
    }
}

impl Persistence {
    /// The `mmap` flags for this kind of memory.
    pub(crate) fn flags(self) -> i32 {
        match self {
            Self::MapSync => libc::MAP_SHARED_VALIDATE | libc::MAP_SYNC,
            _ => libc::MAP_SHARED,
        }
    }
}

fn assemble(info: Info, media: Media, file: Option<bdev::File>) -> Pmem {
    let node = host::node_of(&media.file);
    Pmem { info, media: Arc::new(media), file, truncated: Arc::default(), node }
}

fn lock(file: &File, path: &Path) -> Result<(), OpenError> {
    durable_file::lock(file, durable_file::LOCK_TIMEOUT).map_err(|cause| match cause.kind() {
        io::ErrorKind::WouldBlock => OpenError::InUse { path: path.into() },
        _ => failed("lock", path)(cause),
    })
}

fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> OpenError {
    move |cause| OpenError::Io { action, path: path.into(), cause }
}
