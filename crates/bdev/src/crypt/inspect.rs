//! Looks at a base before it is opened.

use std::sync::Arc;

use executor::{Executor, PollMode};
use guest_mem::Scatter;

use crate::{Bdev, IoError, Op, Request, execute};

/// LUKS2 On-Disk Format Specification, 2.1. LUKS1 shares the first.
pub(super) const PRIMARY_MAGIC: [u8; 6] = *b"LUKS\xba\xbe";
pub(super) const SECONDARY_MAGIC: [u8; 6] = *b"SKUL\xba\xbe";

/// The sizes that a copy of a LUKS2 header can have, and so the places of the second (table 1).
pub(super) fn header_sizes() -> impl Iterator<Item = u64> {
    (0..=8).map(|doublings| (16 << 10) << doublings)
}

/// Blocking reads of a device.
pub(super) struct Inspector {
    base: Arc<dyn Bdev>,
    executor: Executor,
}

impl Inspector {
    pub(super) fn new(base: Arc<dyn Bdev>) -> Result<Self, IoError> {
        Ok(Self { base, executor: Executor::without_io_uring(PollMode::Adaptive)? })
    }

    /// The `len` bytes at `offset`, of any alignment, or `None` if the device ends first.
    pub(super) fn read(&mut self, offset: u64, len: usize) -> Result<Option<Vec<u8>>, IoError> {
        let info = self.base.info();
        if offset.saturating_add(len as u64) > info.size() {
            return Ok(None);
        }
        let block = info.block_size().bytes();
        let lead = usize::try_from(offset % u64::from(block)).unwrap_or_default();
        let mut request = Request::new();
        *request.data_mut() = Scatter::allocate((lead + len).next_multiple_of(block as usize))?;
        request.prepare(Op::Read, offset - lead as u64);

        let (local, base) = (self.executor.local().clone(), self.base.clone());
        let request = self.executor.block_on(async move { execute(&local, &*base, request).await });
        request.result()?;
        let mut bytes = vec![0; len];
        request.data().read_into(lead, &mut bytes)?;
        Ok(Some(bytes))
    }

    /// Whether either copy of a LUKS header is there, damaged or not. A guest cannot plant one
    /// through a plain device, as it does not choose the ciphertext.
    pub(super) fn finds_luks(&mut self) -> Result<bool, IoError> {
        let secondaries = header_sizes().map(|offset| (offset, SECONDARY_MAGIC));
        for (offset, magic) in [(0, PRIMARY_MAGIC)].into_iter().chain(secondaries) {
            if self.read(offset, magic.len())?.is_some_and(|found| found == magic) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
