//! A disk that can lose power, and that can grow.

use std::io;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bdev::{Bdev, BlockSize, Channel, Info, Opening};
use conformance::PowerLoss;

#[derive(Clone, Debug)]
pub(super) struct Base {
    disk: PowerLoss,
    size: Arc<AtomicU64>,
}

impl Base {
    /// The first `size` bytes of `disk`.
    pub(super) fn new(disk: PowerLoss, size: u64) -> Self {
        Self { disk, size: Arc::new(size.into()) }
    }

    pub(super) fn grow(&self, by: u64) {
        self.size.fetch_add(by, Relaxed);
    }

    pub(super) fn cut(&self, time: u64, seed: u64) -> Self {
        Self::new(self.disk.cut(time, seed), self.size.load(Relaxed))
    }
}

impl Deref for Base {
    type Target = PowerLoss;

    fn deref(&self) -> &PowerLoss {
        &self.disk
    }
}

impl Bdev for Base {
    fn info(&self) -> Info {
        Info::new(self.size.load(Relaxed), BlockSize::B512).unwrap()
    }

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        self.disk.open(opening)
    }
}
