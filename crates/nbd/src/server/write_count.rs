//! Tells a client that reconnects after a crash if writes are lost that it had not flushed.

use std::io;
use std::path::Path;
use std::sync::atomic::AtomicU64;

use bdev::{IoError, Op, Request};
use guest_mem::Shared;

use crate::words::{self, load, store, update};

const MAGIC: u64 = u64::from_le_bytes(*b"VTNBDWC1");

/// The file's words, in their order.
#[derive(Clone, Copy)]
enum Word {
    Magic,
    /// The disk's cache epoch.
    Epoch,
    /// How many changes have completed, and how many of those a flush has covered.
    Written,
    Flushed,
    /// This is 1 while the next flush must fail.
    IsLost,
}

/// A count of one disk's unflushed writes, in a file that outlives the process. If there were any,
/// and the disk's [cache epoch](bdev::Bdev::cache_epoch) has changed since, the next flush fails.
#[derive(Clone, Debug)]
pub struct WriteCount(Shared<AtomicU64>);

impl WriteCount {
    /// Takes up the file at `path`, or makes it, for a disk that now has this cache epoch.
    pub fn open(path: &Path, epoch: u64) -> io::Result<Self> {
        let this = Self(words::map(Some(path), Word::IsLost as usize + 1)?);
        if this.get(Word::Magic) != MAGIC {
            this.0.iter().for_each(|word| store(word, 0));
            this.set(Word::Magic, MAGIC);
        }
        if this.get(Word::Epoch) != epoch && this.written() > this.get(Word::Flushed) {
            this.set(Word::IsLost, 1);
            this.note_flush();
        }
        this.set(Word::Epoch, epoch);
        Ok(this)
    }

    /// Says that the disk has been flushed while no client could write.
    pub fn note_flush(&self) {
        self.set(Word::Flushed, self.written());
    }

    #[inline]
    fn get(&self, word: Word) -> u64 {
        load(&self.0[word as usize])
    }

    #[inline]
    fn set(&self, word: Word, value: u64) {
        store(&self.0[word as usize], value);
    }

    /// Connections on different cores count at once.
    #[inline]
    fn update(&self, word: Word, change: impl Fn(u64) -> u64) -> u64 {
        update(&self.0[word as usize], change)
    }

    #[inline]
    pub(super) fn written(&self) -> u64 {
        self.get(Word::Written)
    }

    /// Notes the end of a request that was submitted when this many changes had been `written`.
    #[inline]
    pub(super) fn complete(&self, request: &mut Request, written: u64) {
        match (request.op(), request.result()) {
            (Op::Write | Op::WriteZeroes { .. }, Ok(())) if !request.is_fua() => {
                self.update(Word::Written, |count| count.saturating_add(1));
            }
            (Op::Flush, Ok(())) => {
                self.update(Word::Flushed, |flushed| flushed.max(written));
                if self.update(Word::IsLost, |_| 0) != 0 {
                    request.set_result(Err(IoError::WritesLost));
                }
            }
            // The disk has reported the loss itself.
            (Op::Flush, Err(IoError::WritesLost)) => self.set(Word::IsLost, 0),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_flush_fails_only_if_the_epoch_has_changed_under_unflushed_writes() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("count");
        let run = |epoch, op| {
            let (count, mut request) = (WriteCount::open(&path, epoch).unwrap(), Request::new());
            request.prepare(op, 0);
            count.complete(&mut request, count.written());
            request.result()
        };
        for (epoch, op) in
            [(1, Op::Write), (1, Op::Flush), (2, Op::Flush), (2, Op::Write), (3, Op::Read)]
        {
            run(epoch, op).unwrap();
        }
        let words = [3_u64, 2, 2, 1].map(u64::to_le_bytes).concat();
        assert_eq!(std::fs::read(&path).unwrap(), [b"VTNBDWC1", &words[..]].concat());
        assert_eq!([run(3, Op::Flush), run(3, Op::Flush)], [Err(IoError::WritesLost), Ok(())]);
    }
}
