//! A request in flight, and the buffers of its next system call.

use executor::FileOp;
use guest_mem::Scatter;

use super::probe::Medium;
use super::steps::{Progress, Step};
use crate::{IoError, Op, Request};

/// The most that one call moves. Where the kernel copies cached data on our core, the limit bounds
/// how long one call keeps the core from its other devices.
const MAX_ON_CORE: usize = 256 << 10;
const MAX_OFF_CORE: usize = 1 << 20;

/// The most buffers that one call takes.
const MAX_BUFFERS: usize = libc::UIO_MAXIOV as usize;

const BOUNCE_SIZE: usize = 128 << 10;
const MAX_BOUNCES: usize = 32;

/// Aligned buffers, for zeros and for data that the kernel cannot take as it lies. They are made
/// when first needed, and take memory only as far as they are used.
pub(super) struct Bounces {
    free: Vec<Scatter>,
    made: usize,
}

impl Bounces {
    pub(super) fn new() -> Self {
        Self { free: Vec::with_capacity(MAX_BOUNCES), made: 0 }
    }

    pub(super) fn has_free(&self) -> bool {
        !self.free.is_empty()
    }

    fn take(&mut self) -> Result<Option<Scatter>, IoError> {
        if self.free.is_empty() && self.made < MAX_BOUNCES {
            self.free.push(Scatter::allocate(BOUNCE_SIZE)?);
            self.made += 1;
        }
        Ok(self.free.pop())
    }
}

pub(super) struct Slot {
    pub(super) request: Option<Request>,
    pub(super) progress: Progress,
    /// The file's length when the request came, if the request reaches near that.
    pub(super) length: Option<u64>,
    /// Whether the current call is a write that is durable by itself.
    pub(super) is_durable: bool,
    bounce: Option<Scatter>,
    /// The buffers of the current call, where they are not simply the request's.
    part: Scatter,
}

impl Slot {
    pub(super) fn new(progress: Progress) -> Self {
        Self {
            request: None,
            progress,
            length: None,
            is_durable: false,
            bounce: None,
            part: Scatter::new(),
        }
    }

    /// The next call and the bytes that it moves, or `None` if it has to wait for a bounce buffer.
    /// Its buffer list is on the heap, and valid until this slot is next changed.
    #[inline]
    pub(super) fn next_call(
        &mut self,
        medium: Medium,
        bounces: &mut Bounces,
    ) -> Result<Option<(FileOp, usize)>, IoError> {
        let Some(request) = &self.request else { return Ok(None) };
        let Progress { step, moved, .. } = self.progress;
        let (offset, len) = (request.offset() + moved, request.size() - moved);
        match step {
            Step::CheckLength => {
                return Ok(Some((FileOp::CheckLength { least: self.length.unwrap_or(0) }, 0)));
            }
            Step::DiscardBlocks => return Ok(Some((FileOp::Discard { offset, len }, 0))),
            Step::PunchHole => return Ok(Some((FileOp::PunchHole { offset, len }, 0))),
            Step::ZeroRange => return Ok(Some((FileOp::ZeroRange { offset, len }, 0))),
            Step::Transfer | Step::WriteZeros => {}
        }

        let left = usize::try_from(len).unwrap_or(usize::MAX);
        let is_off_core =
            medium.direct.is_some() || request.op() != Op::Read && medium.batches_writes();
        let most = if is_off_core { MAX_OFF_CORE } else { MAX_ON_CORE };
        let mut source = request.data();
        let skip = source.len().saturating_sub(left);
        if step == Step::Transfer && (moved > 0 || left > most) {
            self.part.assign(source, skip..skip + left.min(most))?;
            source = &self.part;
        }
        let as_it_is = step == Step::Transfer
            && self.bounce.is_none()
            && source.as_iovecs().len() <= MAX_BUFFERS
            && (medium.direct)
                .is_none_or(|align| source.is_aligned(align.memory as usize, align.block as usize));

        if !as_it_is {
            if self.bounce.is_none() {
                self.bounce = bounces.take()?;
            }
            let Some(bounce) = &self.bounce else { return Ok(None) };
            let len = left.min(BOUNCE_SIZE);
            if request.op() == Op::Write {
                self.part.assign(request.data(), skip..skip + len)?;
                bounce.copy_from(&self.part);
            }
            self.part.assign(bounce, 0..len)?;
            if step == Step::WriteZeros {
                self.part.zero();
            }
            source = &self.part;
        }
        let buffers = std::ptr::from_ref(source.as_iovecs());
        let op = match request.op() {
            Op::Read => FileOp::Read { offset, buffers },
            _ => FileOp::Write { offset, buffers },
        };
        Ok(Some((op, source.len())))
    }

    /// If the last call read `count` bytes into a bounce buffer, copies them to their place.
    /// Returns the bytes copied.
    #[inline]
    pub(super) fn deliver(&mut self, count: usize) -> Result<usize, IoError> {
        match (&self.request, &self.bounce) {
            (Some(request), Some(bounce)) if request.op() == Op::Read => {
                let skip = usize::try_from(self.progress.moved).map_err(|_| IoError::OutOfRange)?;
                self.part.assign(request.data(), skip..skip + count)?;
                self.part.copy_from(bounce);
                Ok(count)
            }
            _ => Ok(0),
        }
    }

    /// If the last call, of `count` bytes, has read up to the end of a file that ends within the
    /// request, fills the rest with zeros. Returns the count with those.
    #[cold]
    pub(super) fn pad(&mut self, count: usize) -> Result<usize, IoError> {
        let (Some(request), Some(length)) = (&self.request, self.length) else { return Ok(count) };
        let filled = self.progress.moved + count as u64;
        let is_reading = request.op() == Op::Read && self.progress.step == Step::Transfer;
        if !is_reading || request.offset() + filled < length {
            return Ok(count);
        }
        let filled = usize::try_from(filled).map_err(|_| IoError::OutOfRange)?;
        self.part.assign(request.data(), filled..request.data().len())?;
        self.part.zero();
        Ok(count + self.part.len())
    }

    #[inline]
    pub(super) fn release(&mut self, bounces: &mut Bounces) -> Option<Request> {
        bounces.free.extend(self.bounce.take());
        self.request.take()
    }
}
