//! A raw file or block device.

mod channel;
mod lock;
mod open;
mod probe;
mod steps;
mod tmpfs;

use std::io;
use std::sync::{Arc, OnceLock};

pub use open::FileOptions;

use crate::{Bdev, Channel, Info, IoError, Opening, checked};
use channel::FileChannel;
use probe::Medium;
use tmpfs::{Tmpfs, TmpfsChannel};

/// What a file's channels share.
#[derive(Debug)]
struct Store {
    file: Arc<std::fs::File>,
    medium: Medium,
    /// The first failure to make data durable. Linux reports it once and forgets the dirty
    /// pages, so a later sync would succeed with the data lost.
    sync_failure: OnceLock<IoError>,
}

/// A raw file or block device, locked against other writers for as long as it is in use.
#[derive(Debug)]
pub struct File {
    info: Info,
    store: Arc<Store>,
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
        let calls = FileChannel::new(self.store.clone(), opening);
        Ok(match &self.tmpfs {
            Some(tmpfs) => checked(self.info, opening, TmpfsChannel::new(tmpfs, calls, opening)),
            None => checked(self.info, opening, calls),
        })
    }
}
