//! A RAM disk that another process can map: a memfd, filled one huge page at a time.
//!
//! Reading a hole in a memfd would allocate it, and writing one would give a small page. So a byte
//! for each chunk, after the last of them, says whether it has been made.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use guest_mem::{Mapping, OutOfRange, Shared};
use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};

const CHUNK: usize = Mapping::HUGE_PAGE;

#[derive(Clone, Debug)]
pub(crate) struct Chunks {
    pub(super) memory: Arc<Mapping>,
    exists: Shared<AtomicU8>,
    /// Held while a chunk is made or freed.
    changing: Arc<Mutex<()>>,
}

/// How many chunks a disk has, and how long its memfd is.
fn layout(size: u64) -> io::Result<(usize, usize)> {
    let count = usize::try_from(size.div_ceil(CHUNK as u64)).ok();
    let layout = count.and_then(|count| Some((count, count.checked_mul(CHUNK + 1)?)));
    layout.ok_or(io::ErrorKind::OutOfMemory.into())
}

impl Chunks {
    pub(super) fn new_memfd(size: u64) -> io::Result<OwnedFd> {
        let memfd = memfd_create("ram-disk", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&memfd, layout(size)?.1 as u64)?;
        fcntl_add_seals(&memfd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(memfd)
    }

    pub(super) fn map(memfd: &OwnedFd, size: u64) -> io::Result<Self> {
        let (count, len) = layout(size)?;
        let memory = Arc::new(Mapping::memfd_huge(memfd.as_fd(), len)?);
        let exists = Shared::new(&memory, count * CHUNK, count).map_err(io::Error::other)?;
        Ok(Self { memory, exists, changing: Arc::default() })
    }

    /// Whether the chunk around `offset` exists. If not, it stands for zeros.
    #[inline]
    pub(crate) fn has(&self, offset: usize) -> bool {
        self.exists.get(offset / CHUNK).is_none_or(|flag| flag.load(Ordering::Acquire) != 0)
    }

    pub(super) fn has_any(&self) -> bool {
        self.exists.iter().any(|flag| flag.load(Ordering::Relaxed) != 0)
    }

    #[cold]
    pub(crate) fn add(&self, offset: usize) {
        let _changing = self.changing.lock();
        if !self.has(offset) && self.memory.make_huge(offset - offset % CHUNK).is_ok() {
            self.exists[offset / CHUNK].store(1, Ordering::Release);
        }
    }

    /// Frees the chunk that starts at `offset`.
    pub(crate) fn remove(&self, offset: usize) -> Result<(), OutOfRange> {
        let _changing = self.changing.lock();
        self.exists.get(offset / CHUNK).inspect(|flag| flag.store(0, Ordering::Release));
        self.memory.release(offset, CHUNK)
    }
}
