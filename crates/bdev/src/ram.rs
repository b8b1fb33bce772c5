//! A device in memory.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use guest_mem::{Mapping, Shared};

use crate::mapped::MappedChannel;
use crate::{Bdev, BlockSize, Channel, Info, Op, OpenError, Opening, Request, checked};

/// A RAM disk. It starts as zeros, takes memory as it is written, and returns it on discard.
#[derive(Debug)]
pub struct Ram {
    info: Info,
    memory: Arc<Mapping>,
    written: Arc<AtomicBool>,
}

impl Ram {
    /// A device of `size` bytes.
    pub fn new(size: u64, block_size: BlockSize) -> Result<Self, OpenError> {
        let info = Info::new(size, block_size)?;
        let memory = Mapping::anonymous_huge(usize::try_from(size).unwrap_or(usize::MAX))
            .map_err(|cause| OpenError::Memory { size, cause })?;
        Ok(Self { info, memory: Arc::new(memory), written: Arc::default() })
    }

    /// Whether it was ever written, so that dropping it may lose something.
    pub fn is_written(&self) -> bool {
        self.written.load(Ordering::Relaxed)
    }
}

impl Bdev for Ram {
    fn info(&self) -> Info {
        self.info
    }

    fn memory(&self) -> Option<Shared<AtomicU64>> {
        Shared::new(&self.memory, 0, self.memory.size() / size_of::<u64>()).ok()
    }

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        let mapped = MappedChannel::new(self.memory.clone(), opening);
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
