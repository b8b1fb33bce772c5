//! The rotation of parity and data in RAID 5 and 6.

use super::{Mask, bit, bytes};

/// Which member holds what in one row of a parity array. Parity moves one member to the left with
/// each stripe, and the data follows it: Linux's left-symmetric layout.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Roles {
    p: usize,
    members: usize,
    pub(crate) parities: usize,
}

impl Roles {
    #[inline]
    pub(super) fn in_stripe(stripe: u64, members: usize, parities: usize) -> Self {
        Self { p: members - 1 - bytes(stripe % members as u64), members, parities }
    }

    /// The member that holds P if `nth` is 0, or Q if it is 1.
    #[inline]
    pub(crate) fn parity(self, nth: usize) -> usize {
        let member = self.p + nth;
        if member < self.members { member } else { member - self.members }
    }

    #[inline]
    pub(crate) fn data(self, unit: usize) -> usize {
        self.parity(self.parities + unit)
    }

    /// The data unit that `member` holds.
    #[inline]
    pub(crate) fn unit(self, member: usize) -> usize {
        let after_p = if member < self.p { member + self.members } else { member } - self.p;
        after_p.saturating_sub(self.parities)
    }

    #[inline]
    pub(crate) fn units(self) -> usize {
        self.members - self.parities
    }

    #[inline]
    pub(crate) fn parity_mask(self) -> Mask {
        bit(self.p) | bit(self.parity(self.parities - 1))
    }
}
