//! What a disk ought to hold, and random requests that change it.

use std::ops::Range;

use crate::rng::Rng;

const SECTOR: usize = 512;
const SMALL_REQUEST: usize = 16 << 10;

/// Noise for the sector-aligned byte range `disk`. It depends on nothing but
/// `seed` and the sector, so a sector that lands in the wrong place shows.
pub fn pattern(seed: u64, disk: Range<usize>) -> Vec<u8> {
    let key = Rng::new(seed).next();
    let mut data = vec![0; disk.len()];
    for (sector, bytes) in ((disk.start / SECTOR) as u64..).zip(data.chunks_mut(SECTOR)) {
        Rng::new(Rng::new(key ^ sector).next()).fill(bytes);
    }
    data
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Read,
    Write,
    Zero { unmap: bool },
    Flush,
}

pub(super) struct Request {
    pub(super) kind: Kind,
    pub(super) disk: Range<usize>,
    /// The bytes to write, or those that a read must return.
    pub(super) data: Vec<u8>,
}

impl Request {
    pub(super) const FLUSH: Self = Self { kind: Kind::Flush, disk: 0..0, data: Vec::new() };
}

/// The sizes that a disk accepts, in bytes.
#[derive(Clone, Copy)]
pub(super) struct Geometry {
    pub(super) span: usize,
    pub(super) block: usize,
    pub(super) max_transfer: usize,
    pub(super) max_write_zeroes: usize,
}

/// The requests depend on the seed and the geometry, never on timing, so a
/// failure's seed repeats them.
pub(super) struct Model {
    pub(super) content: Vec<u8>,
    geometry: Geometry,
    rng: Rng,
    previous_end: usize,
}

impl Model {
    pub(super) fn new(seed: u64, geometry: Geometry) -> Self {
        let content = pattern(seed, 0..geometry.span);
        Self { content, geometry, rng: Rng::new(seed), previous_end: 0 }
    }

    /// Invents a request, and applies it to the model.
    pub(super) fn next_request(&mut self) -> Request {
        let Geometry { block, max_transfer, max_write_zeroes, .. } = self.geometry;
        let (kind, longest) = match self.rng.below(100) {
            0..2 => return Request::FLUSH,
            2..8 if max_write_zeroes >= block => {
                (Kind::Zero { unmap: self.rng.one_in(2) }, max_write_zeroes.min(max_transfer))
            }
            8..53 => (Kind::Write, max_transfer),
            _ => (Kind::Read, max_transfer),
        };
        let disk = self.random_range(longest);
        let bytes = &mut self.content[disk.clone()];
        match kind {
            Kind::Write => self.rng.fill(bytes),
            Kind::Zero { .. } => bytes.fill(0),
            Kind::Read | Kind::Flush => {}
        }
        let data = if matches!(kind, Kind::Zero { .. }) { Vec::new() } else { bytes.to_vec() };
        Request { kind, disk, data }
    }

    /// Half are small, and a quarter land just after the previous one, so that
    /// neighbours in one page or stripe are in flight together.
    fn random_range(&mut self, longest: usize) -> Range<usize> {
        let Geometry { span, block, .. } = self.geometry;
        let small = SMALL_REQUEST.max(block).min(longest);
        let longest = if self.rng.one_in(2) { small } else { longest };
        let len = (1 + self.rng.below(longest / block)) * block;
        let start = if self.rng.one_in(4) {
            (self.previous_end + self.rng.below(16) * block).min(span - len)
        } else {
            self.rng.below((span - len) / block + 1) * block
        };
        self.previous_end = start + len;
        start..start + len
    }
}
