//! A device in memory.

mod chunks;

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use guest_mem::{Mapping, Shared};

pub(crate) use self::chunks::Chunks;
use crate::mapped::MappedChannel;
use crate::{Bdev, BlockSize, Channel, Info, Op, OpenError, Opening, Request, checked};

/// A RAM disk. It starts as zeros, takes memory as it is written, and returns it on discard.
#[derive(Debug)]
pub struct Ram {
    info: Info,
    memory: Arc<Mapping>,
    written: Arc<AtomicBool>,
    id: u64,
    shared: Option<(OwnedFd, Chunks)>,
}

impl Ram {
    /// A device of `size` bytes.
    pub fn new(size: u64, block_size: BlockSize) -> Result<Self, OpenError> {
        let info = Info::new(size, block_size)?;
        let memory = Mapping::anonymous_huge(usize::try_from(size).unwrap_or(usize::MAX))
            .map_err(|cause| OpenError::Memory { size, cause })?;
        let id = RandomState::new().hash_one(size);
        Ok(Self { info, memory: Arc::new(memory), written: Arc::default(), id, shared: None })
    }

    /// A device of `size` bytes in a [`memfd`](Self::memfd), by which it can outlive this process.
    /// It gets huge pages from Linux 6.1 on, and before that only if shared memory is set up for
    /// them.
    #[doc(hidden)]
    pub fn shared(size: u64, block_size: BlockSize) -> Result<Self, OpenError> {
        Info::new(size, block_size)?;
        let memfd = Chunks::new_memfd(size).map_err(|cause| OpenError::Memory { size, cause })?;
        Self::adopt(memfd, size, block_size)
    }

    /// The device of this size whose [`memfd`](Self::memfd) this is. Only one process at a time may
    /// have channels to it.
    #[doc(hidden)]
    pub fn adopt(memfd: OwnedFd, size: u64, block_size: BlockSize) -> Result<Self, OpenError> {
        let info = Info::new(size, block_size)?;
        let failed = |cause| OpenError::Memory { size, cause };
        let chunks = Chunks::map(&memfd, size).map_err(failed)?;
        let id = crate::file::inode_id(&memfd).map_err(failed)?;
        let memory = chunks.memory.clone();
        Ok(Self { info, memory, written: Arc::default(), id, shared: Some((memfd, chunks)) })
    }

    /// The memory that a device of `size` bytes takes once all of it is written.
    #[doc(hidden)]
    pub fn footprint(size: u64) -> u64 {
        size.checked_next_multiple_of(Mapping::HUGE_PAGE as u64).unwrap_or(u64::MAX)
    }

    /// The memfd that holds a [`shared`](Self::shared) device.
    #[doc(hidden)]
    pub fn memfd(&self) -> Option<BorrowedFd<'_>> {
        self.shared.as_ref().map(|(memfd, _)| memfd.as_fd())
    }

    /// Whether the device was ever written, so that dropping it may lose something.
    #[doc(hidden)]
    pub fn is_written(&self) -> bool {
        self.written.load(Ordering::Relaxed)
            || self.shared.as_ref().is_some_and(|(_, chunks)| chunks.has_any())
    }
}

impl Bdev for Ram {
    fn info(&self) -> Info {
        self.info
    }

    fn disk_id(&self) -> Option<u64> {
        Some(self.id)
    }

    fn memory(&self) -> Option<Shared<AtomicU64>> {
        let size = usize::try_from(self.info.size()).ok()?;
        Shared::new(&self.memory, 0, size / size_of::<u64>()).ok()
    }

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        let mut mapped = MappedChannel::new(self.memory.clone(), opening);
        mapped.chunks = self.shared.as_ref().map(|(_, chunks)| chunks.clone());
        Ok(checked(
            self.info,
            opening,
            RamChannel { mapped, unwritten: Some(self.written.clone()) },
        ))
    }
}

struct RamChannel {
    mapped: MappedChannel,
    /// The device's flag, until this channel has set it.
    unwritten: Option<Arc<AtomicBool>>,
}

impl Channel for RamChannel {
    #[inline]
    fn submit(&mut self, request: Request) {
        if let Some(written) = self.unwritten.take_if(|_| request.op() == Op::Write) {
            written.store(true, Ordering::Relaxed);
        }
        self.mapped.submit(request);
    }

    #[inline]
    fn poll(&mut self, done: &mut Vec<Request>) {
        self.mapped.poll(done);
    }
}
