//! The shape of a device that can grow while its channels are open.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Info, OpenError};

/// An [`Info`] whose size can grow. Clones see the growth.
#[derive(Clone, Debug)]
pub struct Shape {
    first: Info,
    size: Arc<AtomicU64>,
}

impl Shape {
    /// Starts as `info`.
    pub fn new(info: Info) -> Self {
        Self { first: info, size: Arc::new(info.size().into()) }
    }

    /// The device as it is now.
    pub fn info(&self) -> Info {
        self.first.with_size(self.size.load(Ordering::Acquire))
    }

    /// Admits requests up to `size`, which must be whole blocks. Never shrinks.
    pub fn grow(&self, size: u64) -> Result<(), OpenError> {
        self.first.block_size().check("size", size)?;
        self.size.fetch_max(size, Ordering::Release);
        Ok(())
    }
}

impl From<Info> for Shape {
    fn from(info: Info) -> Self {
        Self::new(info)
    }
}

impl From<&Shape> for Shape {
    fn from(shape: &Shape) -> Self {
        shape.clone()
    }
}
