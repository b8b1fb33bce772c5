//! A range of another device.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use guest_mem::Shared;

use crate::{Bdev, Channel, Extent, Info, OpenError, Opening, Request, Shape, checked};

/// A range of a base device, from which no request can reach the rest.
#[derive(Debug)]
pub struct Split {
    base: Arc<dyn Bdev>,
    offset: u64,
    /// Whether the range ends where its base does.
    follows: AtomicBool,
    shape: Shape,
}

impl Split {
    /// The `size` bytes at `offset`, or all from there on, however the base grows.
    /// Both must be whole blocks.
    pub fn new(base: Arc<dyn Bdev>, offset: u64, size: Option<u64>) -> Result<Self, OpenError> {
        let whole = base.info();
        whole.block_size().check("offset", offset)?;
        let rest = whole.size().saturating_sub(offset);
        let (follows, size) = (size.is_none(), size.unwrap_or(rest));
        if rest == 0 || size > rest {
            return Err(OpenError::OutsideBase { base: whole.size() });
        }
        let info = Info::new(size, whole.block_size())?.with_read_only(whole.read_only());
        let is_on_grid = offset.is_multiple_of(whole.granule().into());
        let info = if is_on_grid { info.with_granule(whole.granule()) } else { info };
        Ok(Self { base, offset, follows: follows.into(), shape: info.into() })
    }

    /// Whether a [`refresh`](Bdev::refresh) extends the range to the end of its base from now on.
    #[doc(hidden)]
    pub fn set_follows(&self, follows: bool) {
        self.follows.store(follows, Relaxed);
    }
}

impl Bdev for Split {
    fn info(&self) -> Info {
        self.shape.info()
    }

    /// The failure is the whole base's, so the user of one part must not clear it unasked.
    fn has_failed_flush(&self) -> bool {
        false
    }

    fn base(&self) -> Option<&dyn Bdev> {
        Some(&*self.base)
    }

    fn offset_in_base(&self) -> Option<u64> {
        Some(self.offset)
    }

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        let base = self.base.open(opening)?;
        Ok(checked(&self.shape, opening, SplitChannel { base, offset: self.offset }))
    }

    fn refresh(&self) -> io::Result<()> {
        if self.follows.load(Relaxed) {
            self.shape.grow(self.base.info().size() - self.offset).map_err(io::Error::other)?;
        }
        Ok(())
    }

    fn disk_id(&self) -> Option<u64> {
        Some(self.base.disk_id()? ^ self.offset)
    }

    /// The base's id also changes with what is written outside this range.
    fn content_id(&self) -> Option<u64> {
        None
    }

    fn memory(&self) -> Option<Shared<AtomicU64>> {
        let word = |byte: u64| usize::try_from(byte).ok().map(|byte| byte / size_of::<u64>());
        self.base.memory()?.part(word(self.offset)?..word(self.offset + self.info().size())?)
    }

    fn extent(&self, offset: u64) -> Extent {
        let rest = self.info().size().saturating_sub(offset);
        self.base.extent(offset.saturating_add(self.offset)).at_most(rest)
    }

    fn ciphertext(&self) -> Option<Arc<dyn Bdev>> {
        let stored = Self::new(self.base.ciphertext()?, self.offset, Some(self.info().size()));
        Some(Arc::new(stored.ok()?))
    }
}

/// Adds the range's offset to each request. The sums wrap, since the offset of a flush means
/// nothing and is not checked.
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

    fn hurry(&mut self) {
        self.base.hurry();
    }
}
