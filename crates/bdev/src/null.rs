//! A device with no storage, for measuring everything else.

use std::io;

use crate::{Bdev, BlockSize, Channel, Info, OpenError, Opening, Request, checked};

/// Completes every request at once. Writes are dropped, and reads leave their buffers as they are.
#[derive(Debug)]
pub struct Null {
    info: Info,
}

impl Null {
    /// A device of `size` bytes.
    pub fn new(size: u64, block_size: BlockSize) -> Result<Self, OpenError> {
        Ok(Self { info: Info::new(size, block_size)? })
    }
}

impl Bdev for Null {
    fn info(&self) -> Info {
        self.info
    }

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        Ok(checked(self.info, opening, NullChannel(Vec::with_capacity(opening.depth()))))
    }
}

struct NullChannel(Vec<Request>);

impl Channel for NullChannel {
    #[inline]
    fn submit(&mut self, request: Request) {
        self.0.push(request);
    }

    #[inline]
    fn poll(&mut self, done: &mut Vec<Request>) {
        done.append(&mut self.0);
    }
}
