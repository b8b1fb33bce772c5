//! A raw file or block device.

mod channel;
mod lock;
mod open;
mod probe;
mod slot;
mod steps;
mod syncs;
mod tmpfs;

use std::io;
use std::sync::Arc;

pub use open::FileOptions;

use crate::{Bdev, Channel, Info, Opening, checked};
use channel::FileChannel;
use probe::Medium;
use syncs::Syncs;
use tmpfs::{Tmpfs, TmpfsChannel};

/// A raw file or block device, locked against other writers for as long as it is in use.
#[derive(Debug)]
pub struct File {
    info: Info,
    file: Arc<std::fs::File>,
    medium: Medium,
    syncs: Syncs,
    tmpfs: Option<Tmpfs>,
    created: bool,
}

impl File {
    /// Options for opening an existing file for buffered reading and writing.
    pub fn options() -> FileOptions {
        FileOptions::default()
    }

    /// Whether opening it created it.
    pub fn was_created(&self) -> bool {
        self.created
    }
}

impl Bdev for File {
    fn info(&self) -> Info {
        self.info
    }

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        let calls = FileChannel::new(self, opening);
        Ok(match &self.tmpfs {
            Some(tmpfs) => checked(self.info, opening, TmpfsChannel::new(tmpfs, calls, opening)),
            None => checked(self.info, opening, calls),
        })
    }
}
