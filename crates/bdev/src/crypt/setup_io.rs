//! Looks at a base before it is opened, and prepares it.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::{Bdev, Blocking, Extent, Info, IoError, Op};

/// After this long, a request that waits for what may never come, such as free space, fails.
const TIMEOUT: Duration = Duration::from_secs(2);

/// A scan reads this much at a time, and up to `BUDGET` in order. Of a device that has more
/// allocated, it then reads `SAMPLES` places and the last `END` bytes, where formats put labels.
const STEP: u64 = 128 << 10;
const BUDGET: u64 = 256 << 20;
const SAMPLES: u64 = 256;
const END: u64 = 4 << 20;

/// The most that one request zeroes.
const ZERO_STEP: u64 = 1 << 30;

/// LUKS2 On-Disk Format Specification, 2.1. LUKS1 shares the first.
pub(super) const PRIMARY_MAGIC: [u8; 6] = *b"LUKS\xba\xbe";
pub(super) const SECONDARY_MAGIC: [u8; 6] = *b"SKUL\xba\xbe";

/// The sizes that a copy of a LUKS2 header can have, and so the places of the second (table 1).
pub(super) fn header_sizes() -> impl Iterator<Item = u64> {
    (0..=8).map(|doublings| (16 << 10) << doublings)
}

/// What [`SetupIo::scan`] has found.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scan {
    /// Every byte is zero.
    Blank,
    /// It is too large to read, and its ends and many places between are zero.
    SeemsBlank,
    /// The byte at this offset is not zero.
    Data(u64),
}

/// Blocking I/O for examining and preparing a device before it is served.
#[doc(hidden)]
pub struct SetupIo {
    base: Arc<dyn Bdev>,
    io: Blocking,
}

impl SetupIo {
    pub fn new(base: Arc<dyn Bdev>) -> Result<Self, IoError> {
        let start = Instant::now();
        Ok(Self {
            io: Blocking::new(base.clone())?.hurry_when(move || start.elapsed() > TIMEOUT),
            base,
        })
    }

    pub fn info(&self) -> Info {
        self.base.info()
    }

    /// The `len` bytes at `offset`, of any alignment, or `None` if the device ends first.
    pub fn read(&mut self, offset: u64, len: usize) -> Result<Option<Vec<u8>>, IoError> {
        let info = self.base.info();
        if offset.saturating_add(len as u64) > info.size() {
            return Ok(None);
        }
        let block = info.block_size().bytes();
        let lead = usize::try_from(offset % u64::from(block)).unwrap_or_default();
        let blocks =
            self.io.read(offset - lead as u64, (lead + len).next_multiple_of(block as usize))?;
        Ok(Some(blocks[lead..lead + len].to_vec()))
    }

    /// Writes whole blocks, and flushes.
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), IoError> {
        self.io.write(offset, bytes)?;
        self.flush()
    }

    /// Zeroes whole blocks, and flushes.
    pub fn zero(&mut self, range: Range<u64>) -> Result<(), IoError> {
        for step in 0..range.end.saturating_sub(range.start).div_ceil(ZERO_STEP) {
            let at = range.start + step * ZERO_STEP;
            let len = ZERO_STEP.min(range.end - at);
            self.io.run(Op::WriteZeroes { len, unmap: true }, at)?;
        }
        self.flush()
    }

    fn flush(&mut self) -> Result<(), IoError> {
        self.io.run(Op::Flush, 0)
    }

    /// Looks for a byte that is not zero. `extent` tells where the device has holes.
    pub fn scan(&mut self, extent: impl Fn(u64) -> Extent) -> Result<Scan, IoError> {
        let (size, mut at, mut spent) = (self.base.info().size(), 0, 0);
        while at < size && spent < BUDGET {
            let here = extent(at);
            if !here.is_allocated() && here.size() > 0 {
                at = at.saturating_add(here.size());
            } else if let Some(found) = self.data_at(at)? {
                return Ok(Scan::Data(found));
            } else {
                (at, spent) = (at + STEP, spent + STEP);
            }
        }
        if at >= size {
            return Ok(Scan::Blank);
        }
        let between = (0..SAMPLES).map(|nth| at + (size - at) / SAMPLES * nth);
        for place in between.chain((1..=END / STEP).map(|nth| size - nth * STEP)) {
            if let Some(found) = self.data_at(place)? {
                return Ok(Scan::Data(found));
            }
        }
        Ok(Scan::SeemsBlank)
    }

    /// Where the first byte that is not zero is, in one step from `offset`.
    fn data_at(&mut self, offset: u64) -> Result<Option<u64>, IoError> {
        let len = STEP.min(self.base.info().size() - offset);
        let bytes = self.read(offset, usize::try_from(len).unwrap_or(0))?.unwrap_or_default();
        // Comparing slices is many times faster than looking at each byte.
        if bytes == vec![0; bytes.len()] {
            return Ok(None);
        }
        Ok(bytes.iter().position(|&byte| byte != 0).map(|index| offset + index as u64))
    }

    /// Whether either copy of a LUKS header is there, damaged or not. A guest cannot plant one
    /// through a plain device, as it does not choose the ciphertext.
    pub fn finds_luks(&mut self) -> Result<bool, IoError> {
        let secondaries = header_sizes().map(|offset| (offset, SECONDARY_MAGIC));
        for (offset, magic) in [(0, PRIMARY_MAGIC)].into_iter().chain(secondaries) {
            if self.read(offset, magic.len())?.is_some_and(|found| found == magic) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
