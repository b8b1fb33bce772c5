//! A range of another device.

use std::io;
use std::sync::Arc;

use crate::{Bdev, Channel, Info, OpenError, Opening, Request, checked};

/// A range of a base device, from which no request can reach the rest.
#[derive(Debug)]
pub struct Split {
    base: Arc<dyn Bdev>,
    offset: u64,
    info: Info,
}

impl Split {
    /// The `size` bytes at `offset`, or all from there on. Both must be whole blocks.
    pub fn new(base: Arc<dyn Bdev>, offset: u64, size: Option<u64>) -> Result<Self, OpenError> {
        let whole = base.info();
        whole.block_size().check("offset", offset)?;
        let rest = whole.size().saturating_sub(offset);
        let size = size.unwrap_or(rest);
        if rest == 0 || size > rest {
            return Err(OpenError::OutsideBase { base: whole.size() });
        }
        let info = Info::new(size, whole.block_size())?.with_read_only(whole.read_only());
        Ok(Self { base, offset, info })
    }
}

impl Bdev for Split {
    fn info(&self) -> Info {
        self.info
    }

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        let base = self.base.open(opening)?;
        Ok(checked(self.info, opening, SplitChannel { base, offset: self.offset }))
    }
}

/// Its sums wrap, since the offset of a flush means nothing and is not checked.
struct SplitChannel {
    base: Box<dyn Channel>,
    offset: u64,
}

impl Channel for SplitChannel {
    #[inline]
    fn submit(&mut self, mut request: Request) {
        request.set_offset(request.offset().wrapping_add(self.offset));
        self.base.submit(request);
    }

    #[inline]
    fn poll(&mut self, done: &mut Vec<Request>) {
        let before = done.len();
        self.base.poll(done);
        for request in &mut done[before..] {
            request.set_offset(request.offset().wrapping_sub(self.offset));
        }
    }
}
