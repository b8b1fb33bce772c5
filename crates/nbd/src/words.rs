//! Little-endian words in a mapped file, which outlive a process that is killed.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use guest_mem::{Mapping, Shared};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

/// Maps `count` words of a private file, which is made if need be, or with no path, of memory.
pub(crate) fn map(path: Option<&Path>, count: usize) -> io::Result<Shared<AtomicU64>> {
    let len = count * size_of::<u64>();
    of(path.map_or_else(|| Mapping::anonymous(len), |path| map_file(path, len))?, count)
}

/// Maps the first `count` words of a file that has them.
pub(crate) fn map_open(file: File, count: usize) -> io::Result<Shared<AtomicU64>> {
    of(Mapping::shared(file, 0, count * size_of::<u64>())?, count)
}

fn of(mapping: Mapping, count: usize) -> io::Result<Shared<AtomicU64>> {
    Shared::new(&Arc::new(mapping), 0, count).map_err(io::Error::other)
}

fn map_file(path: &Path, len: usize) -> io::Result<Mapping> {
    let mut options = File::options();
    let file = options.read(true).write(true).create(true).mode(0o600).open(path)?;
    // A store to a hole would fault on a full filesystem.
    match fallocate(&file, FallocateFlags::empty(), 0, len as u64) {
        Err(Errno::OPNOTSUPP) => file.set_len(len as u64)?,
        allocated => allocated?,
    }
    Mapping::shared(file, 0, len)
}

/// The order of stores is kept, so that the next process never sees a later one alone.
#[inline]
pub(crate) fn store(word: &AtomicU64, value: u64) {
    word.store(value.to_le(), Ordering::Release);
}

#[inline]
pub(crate) fn load(word: &AtomicU64) -> u64 {
    u64::from_le(word.load(Ordering::Relaxed))
}

/// Changes a word that other threads change too, and returns what it held.
#[inline]
pub(crate) fn update(word: &AtomicU64, change: impl Fn(u64) -> u64) -> u64 {
    let change = |stored| Some(change(u64::from_le(stored)).to_le());
    let (Ok(stored) | Err(stored)) = word.fetch_update(Ordering::AcqRel, Ordering::Relaxed, change);
    u64::from_le(stored)
}
