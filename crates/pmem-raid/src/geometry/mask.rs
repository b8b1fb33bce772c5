//! Sets of members.

/// A set of members, with bit `n` for the one in slot `n`.
pub(crate) type Mask = u32;

#[inline]
pub(crate) fn bit(member: usize) -> Mask {
    1 << member
}

/// The members in a set, lowest first.
#[inline]
pub(crate) fn each(mut set: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (set != 0).then(|| set.trailing_zeros() as usize);
        set &= set.wrapping_sub(1);
        lowest
    })
}
