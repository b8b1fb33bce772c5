//! Reads from a base that is plain memory, decrypted straight out of it.
//!
//! Through a buffer, the core first waits for memory and then computes. Here it does both at once.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::task::Waker;

use guest_mem::Shared;

use super::channel::CryptChannel;
use super::key::{Run, SectorKey};
use crate::{Channel, IoError, Op, Opening, Request};

/// Longer reads are cut up by the ordinary path.
const LONGEST: u64 = 64 << 10;

/// The bytes that one poll decrypts.
const BUDGET: u64 = 128 << 10;

pub(super) struct InMemory {
    ciphertext: Shared<AtomicU64>,
    key: Arc<SectorKey>,
    reads: VecDeque<Request>,
    others: CryptChannel,
    waker: Waker,
}

impl InMemory {
    pub(super) fn new(
        ciphertext: Shared<AtomicU64>,
        key: Arc<SectorKey>,
        others: CryptChannel,
        opening: &Opening<'_>,
    ) -> Self {
        let reads = VecDeque::with_capacity(opening.depth());
        Self { ciphertext, key, reads, others, waker: opening.waker().clone() }
    }

    /// Where the bytes of `read` start, if all of them are there.
    #[inline]
    fn source(&self, read: &Request) -> Option<*const u8> {
        let start = usize::try_from(read.offset()).ok()?;
        let end = start.checked_add(read.data().len())?;
        let all = &*self.ciphertext;
        (end <= size_of_val(all)).then(|| all.as_ptr().cast::<u8>().wrapping_add(start))
    }

    #[inline]
    #[allow(unsafe_code)]
    fn decrypt(&self, read: &Request, next: Option<&Request>) -> Result<(), IoError> {
        let from = self.source(read).ok_or(IoError::OutOfRange)?;
        let ahead = next.and_then(|next| self.source(next)).unwrap_or(from);
        let distance = ahead.addr().wrapping_sub(from.addr()).cast_signed();
        let mut done = 0;
        for segment in read.data().as_iovecs() {
            let (from, to) = (from.wrapping_add(done), segment.iov_base.cast());
            // SAFETY: `source` found the whole read in memory that we keep mapped, and the request
            // keeps its own mapped. No reference covers either, but to atomics.
            let run = unsafe { Run::new(read.offset() + done as u64, from, to, segment.iov_len) };
            self.key.decrypt_prefetching(run, distance);
            done += segment.iov_len;
        }
        Ok(())
    }
}

impl Channel for InMemory {
    #[inline]
    fn submit(&mut self, request: Request) {
        let sector = self.key.sector_size().bytes() as usize;
        let is_simple = request.size() <= LONGEST && request.data().is_aligned(1, sector);
        if request.op() == Op::Read && is_simple && self.source(&request).is_some() {
            self.reads.push_back(request);
        } else {
            self.others.submit(request);
        }
    }

    #[inline]
    fn poll(&mut self, done: &mut Vec<Request>) {
        self.others.poll(done);
        let mut spent = 0;
        while let Some(mut read) = self.reads.pop_front() {
            read.set_result(self.decrypt(&read, self.reads.front()));
            spent += read.size();
            done.push(read);
            if spent >= BUDGET && !self.reads.is_empty() {
                return self.waker.wake_by_ref();
            }
        }
    }

    fn hurry(&mut self) {
        self.others.hurry();
    }
}
