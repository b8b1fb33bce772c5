//! A part of a request, and the private buffer that holds its ciphertext.

use std::io;

use guest_mem::Scatter;

use super::key::{Run, SectorKey};
use crate::{IoError, Op, Request};

/// The base sees only the buffer, and the guest only its own memory. The cipher is the copy
/// between the two.
pub(super) struct Piece {
    /// One run of memory that nothing else maps.
    buffer: Scatter,
    /// For a read or a write, the request's own memory for this part.
    plain: Scatter,
    /// Whether the cipher goes between `plain` and the buffer. If a sector straddles two of the
    /// request's buffers, it works within ours instead.
    is_direct: bool,
    offset: u64,
    len: usize,
    /// The slot of the job that this piece belongs to.
    pub(super) job: usize,
}

impl Piece {
    pub(super) fn new(capacity: usize) -> io::Result<Self> {
        let (buffer, plain) = (Scatter::allocate(capacity)?, Scatter::with_capacity(4));
        Ok(Self { buffer, plain, is_direct: false, offset: 0, len: 0, job: 0 })
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.buffer.len()
    }

    /// Becomes as much of `parent` as fits, from `skip` bytes on, and makes `child` the request for
    /// the base. Returns the bytes of `parent` that this covers. A write has yet to be encrypted.
    #[inline]
    pub(super) fn load(
        &mut self,
        key: &SectorKey,
        parent: &Request,
        skip: u64,
        child: &mut Request,
    ) -> Result<u64, IoError> {
        let left = usize::try_from(parent.size() - skip).unwrap_or(usize::MAX);
        (self.offset, self.len) = (parent.offset() + skip, left.min(self.capacity()));
        child.data_mut().assign(&self.buffer, 0..self.len)?;
        let (op, covered) = match parent.op() {
            op @ (Op::Read | Op::Write) => {
                let skip = parent.data().len() - left;
                self.plain.assign(parent.data(), skip..skip + self.len)?;
                self.is_direct = self.plain.is_aligned(1, key.sector_size().bytes() as usize);
                if op == Op::Write && !self.is_direct {
                    self.buffer.copy_from(&self.plain);
                }
                (op, self.len as u64)
            }
            // Zeros on the base would decrypt to noise.
            Op::WriteZeroes { .. } => {
                self.is_direct = false;
                child.data().zero();
                (Op::Write, self.len as u64)
            }
            op @ (Op::Flush | Op::Discard { .. }) => (op, parent.size()),
        };
        child.prepare(op, self.offset);
        child.set_fua(parent.is_fua());
        child.set_failfast(parent.is_failfast());
        Ok(covered)
    }

    /// What has to be encrypted before a write goes to the base.
    #[inline]
    pub(super) fn to_encrypt(&self) -> impl Iterator<Item = Run<'_>> {
        self.runs(Op::Write)
    }

    /// Gives the request what a successful read has put in the buffer.
    #[inline]
    pub(super) fn deliver(&self, key: &SectorKey) {
        self.runs(Op::Read).for_each(|run| key.decrypt(run));
        if !self.is_direct {
            self.plain.copy_from(&self.buffer);
        }
    }

    #[inline]
    #[allow(unsafe_code)]
    fn runs(&self, op: Op) -> impl Iterator<Item = Run<'_>> {
        let buffer = self.buffer.as_iovecs();
        let segments = if self.is_direct { self.plain.as_iovecs() } else { buffer };
        let mut done = 0;
        segments.iter().map(move |segment| {
            let (at, len) = (done, segment.iov_len.min(self.len - done));
            done += len;
            let plain = segment.iov_base.cast::<u8>();
            let secret = buffer[0].iov_base.cast::<u8>().wrapping_add(at);
            let (from, to) = if op == Op::Read { (secret, plain) } else { (plain, secret) };
            // SAFETY: both lists keep their memory mapped while `self` is borrowed, and no
            // reference ever covers it. `at + len` is at most `self.len`, which fits the buffer.
            unsafe { Run::new(self.offset + at as u64, from, to, len) }
        })
    }
}
