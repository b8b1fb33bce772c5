//! A set of the subclusters of one cluster.

use std::iter;
use std::ops::{BitAnd, BitOr, BitXor, Range, Sub};

/// A bit for each subcluster, lowest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Mask([u128; 2]);

impl Mask {
    /// The most subclusters in a cluster.
    pub(crate) const BITS: u32 = 256;
    pub(crate) const EMPTY: Self = Self([0; 2]);

    #[inline]
    fn below(end: u32) -> Self {
        let half = |bits: u32| 1_u128.checked_shl(bits).map_or(u128::MAX, |bit| bit - 1);
        Self([half(end), half(end.saturating_sub(u128::BITS))])
    }

    #[inline]
    pub(crate) fn of(range: Range<u32>) -> Self {
        Self::below(range.end) - Self::below(range.start)
    }

    pub(super) fn from_bytes(halves: [[u8; 16]; 2]) -> Self {
        Self(halves.map(u128::from_le_bytes))
    }

    pub(super) fn to_bytes(self) -> [[u8; 16]; 2] {
        self.0.map(u128::to_le_bytes)
    }

    #[inline]
    pub(crate) fn is_empty(self) -> bool {
        self == Self::EMPTY
    }

    #[inline]
    pub(crate) fn contains(self, sub: u32) -> bool {
        self.0[usize::from(sub >= u128::BITS)] >> (sub % u128::BITS) & 1 == 1
    }

    #[inline]
    pub(crate) fn count(self) -> u32 {
        self.0[0].count_ones() + self.0[1].count_ones()
    }

    #[inline]
    pub(crate) fn first(self) -> Option<u32> {
        match self.0 {
            [0, 0] => None,
            [0, high] => Some(u128::BITS + high.trailing_zeros()),
            [low, _] => Some(low.trailing_zeros()),
        }
    }

    /// Whether `range` starts within the set, and the end of the run that has the same answer.
    #[inline]
    pub(crate) fn run(self, range: Range<u32>) -> (bool, u32) {
        let all = Self::of(range.clone());
        match (all & self).first() {
            Some(first) if first == range.start => {
                (true, (all - self).first().unwrap_or(range.end))
            }
            first => (false, first.unwrap_or(range.end)),
        }
    }

    pub(crate) fn runs(mut self) -> impl Iterator<Item = Range<u32>> {
        iter::from_fn(move || {
            let start = self.first()?;
            let run = start..self.run(start..Self::BITS).1;
            self = self - Self::of(run.clone());
            Some(run)
        })
    }

    /// The set with `by` added to each member. Members that would leave the cluster are dropped.
    #[inline]
    pub(crate) fn shifted(self, by: i32) -> Self {
        let ([low, high], bits) = (self.0, by.unsigned_abs());
        Self(match by {
            0 => self.0,
            1..128 => [low << bits, high << bits | low >> (128 - bits)],
            128..256 => [0, low << (bits - 128)],
            -127..0 => [low >> bits | high << (128 - bits), high >> bits],
            -255..-127 => [high >> (bits - 128), 0],
            _ => [0; 2],
        })
    }
}

macro_rules! operator {
    ($name:ident, $method:ident, $halves:expr) => {
        impl $name for Mask {
            type Output = Self;

            #[inline]
            fn $method(self, other: Self) -> Self {
                Self([0, 1].map(|half| $halves(self.0[half], other.0[half])))
            }
        }
    };
}

operator!(BitAnd, bitand, u128::bitand);
operator!(BitOr, bitor, u128::bitor);
operator!(BitXor, bitxor, u128::bitxor);
operator!(Sub, sub, |left: u128, right: u128| left & !right);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mask_agrees_with_a_plain_list() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (mut mask, mut list) = (Mask::EMPTY, Vec::new());
            for _ in 0..rng.u8(..5) {
                let start = rng.u32(..256);
                let run = start..rng.u32(start..=256);
                mask = mask | Mask::of(run.clone());
                list.extend(run);
            }
            list.sort_unstable();
            list.dedup();
            assert_eq!(Vec::from_iter(mask.runs().flatten()), list);
            assert_eq!(mask.count() as usize, list.len());
            let by = rng.i32(-260..260);
            let moved = list.iter().filter_map(|it| it.checked_add_signed(by));
            assert!(mask.shifted(by).runs().flatten().eq(moved.filter(|&it| it < 256)), "{by}");
        }
    }
}
