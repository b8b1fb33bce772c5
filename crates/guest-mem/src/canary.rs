//! Noticing with no system call that a file was truncated.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::{Mapping, Shared};

/// A random number in a private copy of one page of a file.
///
/// Linux discards such a copy when the file is truncated to before that page, and keeps it through
/// writes and punched holes. So the number is gone for good, even if the file grows back at once.
#[derive(Clone, Debug)]
pub struct Canary {
    word: Shared<AtomicU64>,
    value: u64,
    offset: u64,
}

impl Canary {
    /// Watches the page that holds the last of the file's `length` bytes. This reads that page,
    /// and on tmpfs allocates it. Nothing is written to the file.
    pub fn new(file: Arc<File>, length: u64) -> io::Result<Self> {
        let (mapping, offset) = Mapping::private_page(file, length.saturating_sub(1))?;
        let mapping = Arc::new(mapping);
        let word = Shared::new(&mapping, 0, 1).map_err(io::Error::other)?;
        // A mapping that has faulted reads as zeros.
        let canary = Self { word, value: RandomState::new().hash_one(offset) | 1, offset };
        canary.word[0].store(canary.value, Relaxed);
        match mapping.is_faulted() {
            true => Err(io::Error::other("the file's last page cannot be mapped")),
            false => Ok(canary),
        }
    }

    /// Where the canary's page starts. A cut after that goes unnoticed.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Whether this host has never cut the file at or before [`offset`](Self::offset).
    #[inline]
    pub fn is_intact(&self) -> bool {
        self.word[0].load(Relaxed) == self.value
    }
}
