//! The bitmap of what has changed since a member left.

use std::ops::Range;

use crate::geometry::{ROW, bytes};

/// One bit for each region of `1 << shift` rows, over all groups.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Regions {
    pub(super) shift: u32,
    pub(super) bits: Box<[u8; ROW]>,
}

impl Regions {
    /// A clean bitmap, as fine as its size allows for members of `rows`.
    pub(crate) fn new(rows: u64) -> Self {
        let shift = rows.div_ceil(8 * ROW as u64).next_power_of_two().ilog2();
        Self { shift, bits: Box::new([0; ROW]) }
    }

    #[inline]
    pub(crate) fn has(&self, row: u64) -> bool {
        let region = bytes(row >> self.shift);
        self.bits.get(region / 8).is_none_or(|byte| byte >> (region % 8) & 1 == 1)
    }

    /// Marks `rows` as changed, and returns whether any bit was clear before.
    pub(crate) fn mark(&mut self, rows: Range<u64>) -> bool {
        let mut changed = false;
        for region in bytes(rows.start >> self.shift)..bytes(rows.end.div_ceil(1 << self.shift)) {
            if let Some(byte) = self.bits.get_mut(region / 8) {
                changed |= *byte >> (region % 8) & 1 == 0;
                *byte |= 1 << (region % 8);
            }
        }
        changed
    }

    /// Adds the marks of a bitmap of the same array.
    pub(crate) fn merge(&mut self, other: &Self) {
        self.bits.iter_mut().zip(other.bits.iter()).for_each(|(own, other)| *own |= other);
    }

    pub(crate) fn clear(&mut self) {
        self.bits.fill(0);
    }

    /// The first row of the region after that of `row`.
    pub(crate) fn end_of(&self, row: u64) -> u64 {
        ((row >> self.shift) + 1) << self.shift
    }
}
