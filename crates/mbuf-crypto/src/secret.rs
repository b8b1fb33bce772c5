//! Wiping and comparing secrets.

use subtle::ConstantTimeEq;

/// Overwrites `values`, which the compiler may not skip. It uses whole vectors, where
/// `Zeroize` stores one element at a time and would cost a short batch more than its work.
#[inline]
pub(crate) fn wipe<T: Copy>(values: &mut [T], zero: T) {
    values.fill(zero);
    zeroize::optimization_barrier(values);
}

/// Whether `tag` is the start of `expected`, in a time that depends on its length alone.
#[inline]
pub(crate) fn starts_with(expected: &[u8], tag: &[u8]) -> bool {
    let difference = expected.iter().zip(tag).fold(0, |sum, (a, b)| sum | (a ^ b));
    tag.len() <= expected.len() && bool::from(difference.ct_eq(&0))
}

/// Implements `Debug` as the type's name alone.
macro_rules! opaque_debug {
    ($name:ident $(<$lifetime:lifetime>)?) => {
        impl std::fmt::Debug for $name $(<$lifetime>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
}
pub(crate) use opaque_debug;
