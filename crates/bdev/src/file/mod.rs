//! A raw file or block device.

mod cache;
mod channel;
mod file_io;
mod fingerprint;
mod forecast;
mod gate;
mod length;
mod lock;
mod open;
mod probe;
mod ranges;
mod realign;
mod route;
mod slot;
mod space;
mod steps;
mod syncs;
mod tmpfs;
mod write_lock;

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

pub use file_io::FileIo;
pub use fingerprint::Fingerprint;
pub(crate) use fingerprint::inode_id;
pub use open::FileOptions;
pub use write_lock::{LockState, WriteClaim};

use crate::{Bdev, Channel, Info, IoError, Opening, Shape, checked};
use channel::FileChannel;
use gate::Gate;
use length::{Length, LengthCheck};
use probe::Medium;
use realign::{RealignChannel, Realignment};
use syncs::{Syncs, cause_of};
use tmpfs::{Tmpfs, TmpfsChannel};
use write_lock::WriteLock;

/// A raw file or block device, locked against other writers for as long as it is in use.
#[derive(Debug)]
pub struct File {
    shape: Shape,
    file: Arc<std::fs::File>,
    medium: Medium,
    id: Option<u64>,
    length: Arc<Length>,
    syncs: Syncs,
    write_lock: Arc<WriteLock>,
    tmpfs: Option<Tmpfs>,
    realignment: Option<Realignment>,
    created: bool,
    round_up: bool,
}

/// Opens a file again, with none of the first descriptor's locks and flags.
fn reopen(file: &std::fs::File, write: bool) -> io::Result<std::fs::File> {
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    std::fs::File::options().read(true).write(write).open(path)
}

impl File {
    /// Options for opening an existing file for buffered reading and writing.
    pub fn options() -> FileOptions {
        FileOptions::default()
    }

    /// Whether the file was created when it was opened.
    pub fn was_created(&self) -> bool {
        self.created
    }

    /// Whether QEMU or a daemon has `file` open for writing, by another descriptor.
    pub fn has_writer(file: &std::fs::File) -> bool {
        lock::has_writer(file)
    }

    /// Locks `file` as a reader, until it is closed. Returns false if it has a writer already.
    pub fn keep_writers_out(file: &std::fs::File) -> bool {
        lock::keep_writers_out(file)
    }

    /// The length that the file has reached, which is less than the size if it ends within a block.
    pub fn length(&self) -> u64 {
        self.length.known()
    }

    /// Whether the file was cut short while it was open, even if it has grown back. Every request
    /// then fails with [`IoError::Truncated`].
    pub fn is_cut_short(&self) -> bool {
        self.length.is_cut()
    }

    /// Has `callback` called when the file is first seen to be cut short.
    #[doc(hidden)]
    pub fn on_cut_short(&self, callback: impl FnOnce() + Send + 'static) {
        self.length.set_callback(Box::new(callback));
    }

    /// Has every request fail, because an earlier process saw the file cut short.
    #[doc(hidden)]
    pub fn mark_cut_short(&self) {
        self.length.mark_cut();
    }

    /// Whether this process may write the file now.
    pub fn lock_state(&self) -> LockState {
        self.write_lock.lock_state()
    }

    /// Whether the file's lock is being released, which takes a sync. A process that has
    /// [adopted](crate::FileOptions::adopt) the file shares that lock, and must not use it
    /// meanwhile.
    #[doc(hidden)]
    pub fn is_letting_go(&self) -> bool {
        self.write_lock.is_letting_go()
    }

    /// Takes up the lock that was held by the process that it was [adopted](FileOptions::adopt)
    /// from, before any other claim is made. It is then given up with the last claim, as ever.
    #[doc(hidden)]
    pub fn inherit_lock(&self) -> WriteClaim {
        self.write_lock.inherit()
    }

    /// Changes [`FileOptions::migratable`] while the file is in use. Turning it off fails if
    /// another process has the file open. This may block.
    pub fn set_migratable(&self, migratable: bool) -> io::Result<()> {
        if migratable && (self.medium.is_device() || self.info().read_only()) {
            return Err(io::Error::new(
                io::ErrorKind::Unsupported,
                "only a writable regular file can be migratable",
            ));
        }
        self.write_lock.set_migratable(migratable)
    }

    /// Why every flush fails, if one has.
    pub fn flush_failure(&self) -> Option<IoError> {
        self.syncs.failure()
    }

    /// Has `callback` called with the cause when flushes come to fail, before the first of them
    /// ends, and with `None` when that is cleared.
    #[doc(hidden)]
    pub fn on_flush_failure(&self, callback: impl Fn(Option<IoError>) + Send + 'static) {
        self.syncs.set_callback(Box::new(callback));
    }

    /// Has every flush fail, because one did in an earlier process.
    #[doc(hidden)]
    pub fn fail_flushes(&self, error: IoError) {
        self.syncs.fail(error);
    }

    /// Grows to `size` bytes while in use, and durably lengthens the file if it is shorter.
    pub fn grow(&self, size: u64) -> io::Result<()> {
        self.info().block_size().check("size", size).map_err(io::Error::other)?;
        // Filling up a file that was cut short would make it look as if nothing were lost.
        if self.length.measure()? < size {
            self.file.set_len(size)?;
        }
        self.admit(size, size)
    }

    /// Grows to `size`, now that the file holds `length` bytes.
    fn admit(&self, size: u64, length: u64) -> io::Result<()> {
        if size > self.info().size() {
            if !self.info().read_only() {
                self.write_back(std::fs::File::sync_all)?;
            }
            self.length.grow(length, false);
        }
        self.shape.grow(size).map_err(io::Error::other)
    }

    fn guarded(&self, inner: impl Channel + 'static, opening: &Opening<'_>) -> Box<dyn Channel> {
        let inner = LengthCheck::new(inner, &self.length, opening);
        checked(&self.shape, opening, Gate::new(inner, &self.write_lock, opening))
    }

    /// Has `action` write pages back beside the channels' syncs, and remembers if that fails.
    fn write_back(&self, action: impl Fn(&std::fs::File) -> io::Result<()>) -> io::Result<()> {
        // Each descriptor hears of a failed write-back once, and ours must keep that for a sync
        // that is running.
        let result = match reopen(&self.file, false) {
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
        let calls = || FileChannel::new(self, opening);
        Ok(match (&self.tmpfs, &self.realignment) {
            (Some(tmpfs), _) => self.guarded(TmpfsChannel::new(tmpfs, calls(), opening), opening),
            (_, Some(shared)) => self.guarded(RealignChannel::new(self, shared, opening), opening),
            (None, None) => self.guarded(calls(), opening),
        })
    }

    fn claim_writing(&self) -> Option<WriteClaim> {
        Some(self.write_lock.claim())
    }

    fn is_exclusive(&self) -> bool {
        self.medium.is_local
    }

    /// A file that was cut short no longer holds the disk that it did, even if it is filled again.
    fn disk_id(&self) -> Option<u64> {
        self.id.map(|id| if self.is_cut_short() { !id } else { id })
    }

    fn drop_cache(&self, range: Range<u64>) -> io::Result<()> {
        match self.clip(range) {
            Some(range) if self.medium.direct.is_none() && !self.medium.is_tmpfs() => {
                self.write_back(|file| cache::write_out_and_drop(file, range.clone()))
            }
            _ => Ok(()),
        }
    }

    fn unmaps_zeroes(&self) -> bool {
        probe::unmaps_zeroes(&self.file, self.medium)
    }

    fn free_space(&self) -> Option<u64> {
        if self.medium.is_device() { None } else { space::free(&self.file) }
    }

    fn unallocated(&self) -> Option<u64> {
        (!self.medium.is_device()).then(|| space::lacking(&self.file, self.info().size()).ok())?
    }

    fn reserve(&self, range: Range<u64>) -> io::Result<()> {
        match self.clip(range) {
            Some(_) if self.is_cut_short() => Err(io::Error::other(IoError::Truncated)),
            Some(range) if !self.medium.is_device() && !self.info().read_only() => {
                let reserved = space::reserve(&self.file, range);
                self.syncs.mark_dirty();
                reserved
            }
            _ => Ok(()),
        }
    }

    fn has_failed_flush(&self) -> bool {
        self.flush_failure().is_some()
    }

    fn clear_flush_failure(&self) {
        self.syncs.clear_failure();
    }

    fn refresh(&self) -> io::Result<()> {
        let block = u64::from(self.info().block_size().bytes());
        let length = match self.length.measure() {
            // Requests report that, and it does not stand in the way of other changes.
            Err(_) if self.is_cut_short() => return Ok(()),
            measured => measured?,
        };
        let size =
            if self.round_up { length.next_multiple_of(block) } else { length - length % block };
        self.admit(size, length.min(size))
    }
}

/// For mapping the file, or asking where its holes are.
impl std::os::fd::AsFd for File {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.file.as_fd()
    }
}
