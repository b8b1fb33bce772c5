//! A file on tmpfs is memory, so the parts of it that exist are served by copying.
//!
//! Holes go through system calls: reading one through the mapping would allocate it, and writing
//! one could not report a full filesystem.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use guest_mem::{Mapping, Shared};
use rustix::fs::{SeekFrom, seek};

use super::channel::FileChannel;
use crate::mapped::MappedChannel;
use crate::{Channel, Info, Op, Opening, Request};

/// No host has smaller pages, so a write anywhere in this many bytes allocates them all.
const PAGE: u64 = 4096;
const WORD: u64 = u64::BITS as u64;

/// A mapped file, and a bit for each page that is known to be allocated.
///
/// A wrong bit costs only speed or memory: if the mapping faults, it is given up.
#[derive(Clone, Debug)]
pub(super) struct Tmpfs {
    memory: Arc<Mapping>,
    allocated: Shared<AtomicU64>,
}

impl Tmpfs {
    /// `None` if the file cannot be mapped, which leaves the system calls.
    pub(super) fn map(file: &File, info: Info, length: u64) -> Option<Self> {
        let map = if info.read_only() { Mapping::shared_read_only } else { Mapping::shared };
        let memory = map(file.try_clone().ok()?, 0, usize::try_from(length).ok()?).ok()?;
        let words = usize::try_from(info.size().div_ceil(PAGE * WORD)).ok()?;
        let bitmap = Arc::new(Mapping::anonymous(words * size_of::<u64>()).ok()?);
        let this =
            Self { memory: Arc::new(memory), allocated: Shared::new(&bitmap, 0, words).ok()? };

        let mut end = 0;
        while let Ok(start) = seek(file, SeekFrom::Data(end)) {
            end = seek(file, SeekFrom::Hole(start)).ok()?;
            this.mark(start..end, true);
        }
        Some(this)
    }

    #[inline]
    fn is_allocated(&self, bytes: Range<u64>) -> bool {
        // What the file has grown by is not mapped.
        bytes.end <= self.memory.size() as u64
            && self.words(bytes).all(|(word, mask)| word.load(Relaxed) & mask == mask)
    }

    fn mark(&self, bytes: Range<u64>, allocated: bool) {
        for (word, mask) in self.words(bytes) {
            // Looked at first, so that clearing a vast range does not populate the bitmap.
            match (allocated, word.load(Relaxed) & mask) {
                (true, _) => _ = word.fetch_or(mask, Relaxed),
                (false, 0) => {}
                (false, _) => _ = word.fetch_and(!mask, Relaxed),
            }
        }
    }

    /// The words that hold the bits of the pages under `bytes`, each with a mask of those bits.
    #[inline]
    fn words(&self, bytes: Range<u64>) -> impl Iterator<Item = (&AtomicU64, u64)> {
        let (first, end) = (bytes.start / PAGE, bytes.end.div_ceil(PAGE));
        (first / WORD..end.div_ceil(WORD)).map_while(move |index| {
            let from_first = u64::MAX << first.saturating_sub(index * WORD);
            let before_end = u64::MAX >> ((index + 1) * WORD).saturating_sub(end);
            Some((self.allocated.get(usize::try_from(index).ok()?)?, from_first & before_end))
        })
    }
}

pub(super) struct TmpfsChannel {
    tmpfs: Tmpfs,
    copies: MappedChannel,
    calls: FileChannel,
}

impl TmpfsChannel {
    pub(super) fn new(tmpfs: &Tmpfs, calls: FileChannel, opening: &Opening<'_>) -> Self {
        Self {
            tmpfs: tmpfs.clone(),
            copies: MappedChannel::new(tmpfs.memory.clone(), opening),
            calls,
        }
    }
}

impl Channel for TmpfsChannel {
    #[inline]
    fn submit(&mut self, request: Request) {
        let can_copy = matches!(request.op(), Op::Read | Op::Write)
            && !self.tmpfs.memory.is_faulted()
            && bytes_of(&request).end <= self.calls.watched()
            && self.tmpfs.is_allocated(bytes_of(&request));
        if can_copy { self.copies.submit(request) } else { self.calls.submit(request) }
    }

    #[inline]
    fn poll(&mut self, done: &mut Vec<Request>) {
        let before = done.len();
        self.copies.poll(done);
        if self.tmpfs.memory.is_faulted() {
            // These may have touched pages that are no longer the file's.
            done.drain(before..).for_each(|request| self.calls.submit(request));
        }

        let before = done.len();
        self.calls.poll(done);
        for request in done[before..].iter().filter(|request| request.result().is_ok()) {
            match request.op() {
                Op::Write => self.tmpfs.mark(bytes_of(request), true),
                Op::Discard { .. } | Op::WriteZeroes { unmap: true, .. } => {
                    self.tmpfs.mark(bytes_of(request), false);
                }
                _ => {}
            }
        }
    }
}

#[inline]
fn bytes_of(request: &Request) -> Range<u64> {
    request.offset()..request.offset() + request.size()
}
