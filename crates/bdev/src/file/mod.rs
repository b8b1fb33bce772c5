//! A raw file or block device.

mod cache;
mod channel;
mod gate;
mod lock;
mod open;
mod probe;
mod slot;
mod space;
mod steps;
mod syncs;
mod tenure;
mod tmpfs;

use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

pub use open::FileOptions;
pub use tenure::{LockState, WriteClaim};

use crate::{Bdev, Channel, Info, IoError, Opening, Shape, checked};
use channel::FileChannel;
use gate::Gate;
use probe::Medium;
use syncs::{Syncs, cause_of};
use tenure::Tenure;
use tmpfs::{Tmpfs, TmpfsChannel};

/// A raw file or block device, locked against other writers for as long as it is in use.
#[derive(Debug)]
pub struct File {
    shape: Shape,
    file: Arc<std::fs::File>,
    medium: Medium,
    syncs: Syncs,
    tenure: Arc<Tenure>,
    tmpfs: Option<Tmpfs>,
    created: bool,
}

impl File {
    /// Options for opening an existing file for buffered reading and writing.
    pub fn options() -> FileOptions {
        FileOptions::default()
    }

    /// Whether opening it created it.
    pub fn was_created(&self) -> bool {
        self.created
    }

    /// Whether this process may write it now.
    pub fn lock_state(&self) -> LockState {
        self.tenure.lock_state()
    }

    /// Whether it is in the middle of giving its lock up, which takes a sync. A process that has
    /// [adopted](crate::FileOptions::adopt) the file shares that lock, and must not use it meanwhile.
    #[doc(hidden)]
    pub fn is_letting_go(&self) -> bool {
        self.tenure.is_letting_go()
    }

    /// Takes up the lock that was held by the process that it was [adopted](FileOptions::adopt)
    /// from, before any other claim is made. It is then given up with the last claim, as ever.
    #[doc(hidden)]
    pub fn inherit_lock(&self) -> WriteClaim {
        self.tenure.inherit()
    }

    /// Changes [`FileOptions::migratable`] while it is in use. Turning it off fails if another
    /// process has the file open. This may block.
    pub fn set_migratable(&self, migratable: bool) -> io::Result<()> {
        if migratable && (self.medium.is_device() || self.info().read_only()) {
            return Err(io::Error::new(io::ErrorKind::Unsupported, "it is no writable file"));
        }
        self.tenure.set_migratable(migratable)
    }

    /// Why every flush fails, if one has.
    pub fn flush_failure(&self) -> Option<IoError> {
        self.syncs.failure()
    }

    /// Has `witness` called with the cause when flushes come to fail, before the first of them
    /// ends, and with `None` when that is cleared.
    #[doc(hidden)]
    pub fn on_flush_failure(&self, witness: impl Fn(Option<IoError>) + Send + 'static) {
        self.syncs.set_witness(Box::new(witness));
    }

    /// Has every flush fail, because one did in an earlier process.
    #[doc(hidden)]
    pub fn fail_flushes(&self, error: IoError) {
        self.syncs.fail(error);
    }

    /// Grows to `size` bytes while in use, and durably lengthens the file if it is shorter.
    pub fn grow(&self, size: u64) -> io::Result<()> {
        self.info().block_size().check("size", size).map_err(io::Error::other)?;
        let length = (&*self.file).seek(SeekFrom::End(0))?;
        // Filling it up with zeros would make it look as if nothing were lost.
        if length < self.info().size() {
            return Err(io::Error::other(IoError::Truncated));
        }
        if length < size {
            self.file.set_len(size)?;
        }
        self.admit(size)
    }

    fn admit(&self, size: u64) -> io::Result<()> {
        if size > self.info().size() && !self.info().read_only() {
            self.write_back(std::fs::File::sync_all)?;
        }
        self.shape.grow(size).map_err(io::Error::other)
    }

    /// Has `action` write pages back beside the channels' syncs, and remembers if that fails.
    fn write_back(&self, action: impl Fn(&std::fs::File) -> io::Result<()>) -> io::Result<()> {
        // Each descriptor hears of a failed write-back once, and ours must keep that for a sync
        // that is running.
        let result = match std::fs::File::open(format!("/proc/self/fd/{}", self.file.as_raw_fd())) {
            Ok(file) => action(&file),
            Err(_) => self.syncs.run_in_turn(|| action(&self.file)),
        };
        result.inspect_err(|error| self.syncs.fail(cause_of(error)))
    }

    /// The part of `range` that lies in the device, unless that is empty.
    fn clip(&self, range: Range<u64>) -> Option<Range<u64>> {
        Some(range.start..range.end.min(self.info().size())).filter(|range| !range.is_empty())
    }
}

impl Bdev for File {
    fn info(&self) -> Info {
        self.shape.info()
    }

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        let (calls, tenure) = (FileChannel::new(self, opening), &self.tenure);
        Ok(match &self.tmpfs {
            Some(tmpfs) => {
                let copies = TmpfsChannel::new(tmpfs, calls, opening);
                checked(&self.shape, opening, Gate::new(copies, tenure, opening))
            }
            None => checked(&self.shape, opening, Gate::new(calls, tenure, opening)),
        })
    }

    fn claim_writing(&self) -> Option<WriteClaim> {
        Some(self.tenure.claim())
    }

    fn is_exclusive(&self) -> bool {
        self.medium.is_local
    }

    fn drop_cache(&self, range: Range<u64>) -> io::Result<()> {
        match self.clip(range) {
            Some(range) if self.medium.direct.is_none() && !self.medium.is_tmpfs() => {
                self.write_back(|file| cache::write_out_and_drop(file, range.clone()))
            }
            _ => Ok(()),
        }
    }

    fn free_space(&self) -> Option<u64> {
        if self.medium.is_device() { None } else { space::free(&self.file) }
    }

    fn reserve(&self, range: Range<u64>) -> io::Result<()> {
        match self.clip(range) {
            Some(range) if !self.medium.is_device() && !self.info().read_only() => {
                space::reserve(&self.file, range)
            }
            _ => Ok(()),
        }
    }

    fn clear_flush_failure(&self) {
        self.syncs.clear_failure();
    }

    fn refresh(&self) -> io::Result<()> {
        let length = (&*self.file).seek(SeekFrom::End(0))?;
        self.admit(length - length % u64::from(self.info().block_size().bytes()))
    }
}

/// For mapping the file, or asking where its holes are.
impl std::os::fd::AsFd for File {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.file.as_fd()
    }
}
