//! Opening, creating and sizing the file.

use std::fs::{self, OpenOptions};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use executor::IoQueue;
use rustix::fs::{OFlags, fcntl_setfl};

use super::length::Length;
use super::lock::Role;
use super::probe::{self, Alignment, Medium};
use super::ranges::RangeLocks;
use super::realign::Realignment;
use super::{File, Syncs, Tmpfs, WriteLock, inode_id, lock, reopen};
use crate::{BlockSize, Info, OpenError};

/// How to open a [`File`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct FileOptions {
    direct: bool,
    read_only: bool,
    block_size: Option<BlockSize>,
    size: Option<u64>,
    create: bool,
    migratable: bool,
    reader: Option<u32>,
    round_up: bool,
    least_direct_block: u32,
}

/// Where a descriptor came from.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Found,
    Created,
    Adopted,
}

impl FileOptions {
    /// Bypasses the host's page cache. Buffers that are not aligned for that are copied.
    pub fn direct(self, direct: bool) -> Self {
        Self { direct, ..self }
    }

    /// Refuses changes, and shares the file with other readers.
    pub fn read_only(self, read_only: bool) -> Self {
        Self { read_only, ..self }
    }

    /// The block size. The default is a block device's own, and 512 for a file.
    pub fn block_size(self, block_size: BlockSize) -> Self {
        Self { block_size: Some(block_size), ..self }
    }

    /// Takes a file that ends within a block, as QEMU does. The rest of that block reads as zeros,
    /// and the file grows when that is written.
    pub fn round_up(self, round_up: bool) -> Self {
        Self { round_up, ..self }
    }

    /// The length that the file must have. Opening never resizes a file, unless it is empty.
    pub fn size(self, size: u64) -> Self {
        Self { size: Some(size), ..self }
    }

    /// Creates a missing file, or extends an empty one, to a sparse file of the given
    /// [`size`](Self::size). A new file is accessible to its owner alone.
    pub fn create(self, create: bool) -> Self {
        Self { create, ..self }
    }

    /// Lets other processes that also say so have the file open, for a guest to migrate between
    /// them. One at a time writes it: see [`WriteClaim`](crate::WriteClaim). This is for a regular
    /// file that is not read-only.
    pub fn migratable(self, migratable: bool) -> Self {
        Self { migratable, ..self }
    }

    /// Has a direct reader wait, as a writer does, for the last I/O of a killed process that gave
    /// the same `number`. A late read would land in memory that the guest has used again.
    #[doc(hidden)]
    pub fn reader(self, number: u32) -> Self {
        Self { reader: Some(number), ..self }
    }

    /// Has direct I/O keep to blocks of at least `bytes`, a power of two, as on storage that takes
    /// no smaller ones.
    #[doc(hidden)]
    pub fn least_direct_block(self, bytes: u32) -> Self {
        Self { least_direct_block: bytes, ..self }
    }

    fn role(&self) -> Role {
        match (self.read_only, self.migratable) {
            (true, _) => Role::Reader,
            (false, false) => Role::Writer,
            (false, true) => Role::Peer,
        }
    }

    /// Opens and locks the file. On an error, a file that this call created is removed again.
    pub fn open(&self, path: &Path) -> Result<File, OpenError> {
        if let Some(size) = self.size {
            Info::new(size, self.block_size.unwrap_or_default())?;
        }
        let (file, created) = self.open_or_create(path)?;
        // If this fails, the file is another's now, even if we made it.
        lock::acquire(&file, path, self.role())?;
        if let Some(number) = self.reader.filter(|_| self.read_only && self.direct) {
            lock::lock_reader_number(&file, path, number)?;
        }
        let opened = self.set_up(file, path, if created { Source::Created } else { Source::Found });
        if created && opened.is_err() {
            // The first error is the one to report.
            let _ = fs::remove_file(path);
        }
        opened
    }

    /// Goes on with a file that another process has [opened](Self::open) at `path` with these
    /// options, by a copy of its descriptor. The lock comes with that. Only one of the two may have
    /// channels, and the first must end without closing its own in order.
    ///
    /// The [`size`](Self::size) is only a lower bound. A file that is shorter counts as cut short.
    #[doc(hidden)]
    pub fn adopt(&self, file: OwnedFd, path: &Path) -> Result<File, OpenError> {
        let file = file.into();
        lock::admit_forced_readers(&file);
        self.set_up(file, path, Source::Adopted)
    }

    fn size_to_create(&self) -> Option<u64> {
        self.size.filter(|_| self.create && !self.read_only)
    }

    fn open_or_create(&self, path: &Path) -> Result<(fs::File, bool), OpenError> {
        let mut options = OpenOptions::new();
        options.read(true).write(!self.read_only);
        // Looked at first, since opening a pipe or a terminal can block or have effects.
        let kind = match fs::metadata(path) {
            Ok(metadata) => metadata.file_type(),
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Err(failed("open", path)(error));
            }
            Err(_) if self.size_to_create().is_some() => {
                let file = options.create_new(true).mode(0o600).open(path);
                return Ok((file.map_err(failed("create", path))?, true));
            }
            Err(_) => return Err(OpenError::Missing { path: path.into() }),
        };
        if !kind.is_file() && !kind.is_block_device() {
            return Err(OpenError::NotStorage { path: path.into() });
        }
        if kind.is_block_device() && self.role() == Role::Peer {
            return Err(OpenError::MigratableDevice { path: path.into() });
        }
        if kind.is_block_device() && !self.read_only {
            // Refuses a device that is mounted or part of another.
            options.custom_flags(libc::O_EXCL);
        }
        let file = lock::retry_while_in_use(path, || match options.open(path) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => Ok(None),
            opened => opened.map(Some).map_err(failed("open", path)),
        })?;
        Ok((file, false))
    }

    /// The size of the disk in a file of `length` bytes.
    fn size_of(&self, length: u64, block: BlockSize) -> u64 {
        if self.round_up { length.next_multiple_of(block.bytes().into()) } else { length }
    }

    fn set_up(&self, mut file: fs::File, path: &Path, source: Source) -> Result<File, OpenError> {
        let mut medium = probe::medium(&file).map_err(failed("examine", path))?;
        let block_size = self.block_size.map_or_else(|| medium.block_size().try_into(), Ok)?;
        // tmpfs is its own cache: there is nothing to bypass.
        let is_direct = self.direct && !medium.is_tmpfs();
        let no_direct_io = || OpenError::NoDirectIo { path: path.into() };
        if is_direct {
            fcntl_setfl(&file, OFlags::DIRECT).map_err(|_| no_direct_io())?;
        }

        let mut actual = file.seek(SeekFrom::End(0)).map_err(failed("measure", path))?;
        // A write cannot lengthen a block device to the end of a block.
        let found = if medium.is_device() { actual } else { self.size_of(actual, block_size) };
        let size = match (self.size, self.size_to_create()) {
            (least, _) if source == Source::Adopted => found.max(least.unwrap_or(0)),
            (_, Some(size)) if actual == 0 => {
                extend(&file, path, size).map_err(failed("extend", path))?;
                actual = size;
                size
            }
            (Some(wanted), _) if wanted != found => {
                return Err(OpenError::SizeDiffers { path: path.into(), actual, wanted });
            }
            _ => found,
        };
        let info = Info::new(size, block_size)?.with_read_only(self.read_only);
        if is_direct {
            let alignment = probe::direct_alignment(&file, medium).ok_or_else(no_direct_io)?;
            let block = alignment.block.max(self.least_direct_block);
            medium = medium.with_direct(Some(Alignment { block, ..alignment }));
        }
        let realignment = self.realignment(&file, path, medium, block_size)?;

        IoQueue::reserve_thread();
        let has_id = !medium.is_device() && probe::has_lasting_inode(&file);
        let id = has_id.then(|| inode_id(&file)).transpose().map_err(failed("examine", path))?;
        let tmpfs = medium.is_tmpfs().then(|| Tmpfs::map(&file, info, actual)).flatten();
        let (shape, file, syncs) = (info.into(), Arc::new(file), Syncs::default());
        let is_idle = source != Source::Adopted && self.role() == Role::Writer;
        let length = Length::new(file.clone(), medium, actual, is_idle);
        if source == Source::Adopted && size > found {
            length.mark_cut();
        }
        let write_lock = WriteLock::new(file.clone(), syncs.clone(), self.role() == Role::Peer);
        let (created, round_up) = (source == Source::Created, self.round_up && !medium.is_device());
        Ok(File {
            shape,
            file,
            medium,
            id,
            length,
            syncs,
            write_lock,
            tmpfs,
            realignment,
            created,
            round_up,
        })
    }

    fn realignment(
        &self,
        file: &fs::File,
        path: &Path,
        medium: Medium,
        own: BlockSize,
    ) -> Result<Option<Realignment>, OpenError> {
        let Some(Alignment { block, .. }) = medium.direct.filter(|it| it.block > own.bytes())
        else {
            return Ok(None);
        };
        if block > probe::LARGEST_BLOCK {
            return Err(OpenError::DirectBlockSize { path: path.into(), needed: block });
        }
        let is_written_file = !self.read_only && !medium.is_device();
        let buffered = is_written_file.then(|| reopen(file, true).ok()).flatten().map(Arc::new);
        Ok(Some(Realignment { block: block.into(), locks: RangeLocks::default(), buffered }))
    }
}

/// Makes the length and the name durable, or a guest's flush would save data that has no name.
fn extend(file: &fs::File, path: &Path, size: u64) -> io::Result<()> {
    file.set_len(size)?;
    file.sync_all()?;
    // Resolving every link would lose a folder that is reached through `/proc/PID/root`.
    let path = if path.is_symlink() { fs::canonicalize(path)? } else { std::path::absolute(path)? };
    fs::File::open(path.parent().unwrap_or(&path))?.sync_all()
}

pub(super) fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> OpenError {
    move |cause| OpenError::Io { action, path: path.into(), cause }
}
