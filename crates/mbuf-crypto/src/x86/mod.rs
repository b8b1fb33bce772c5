//! The x86-64 kernels.
//!
//! Each is written once, over [`vector::Vector`], and is inlined whole into one function per
//! instruction set in [`select`]. A closure would not inherit that function's instruction
//! set, so none here may hold an intrinsic.
//!
//! Every branch and every address depends on lengths alone, never on keys or data.
//!
//! # Safety
//! All the unsafe functions have one contract: the processor has the instructions that they
//! come to, and the memory that they are given is as [`crate::kernels`] says.

#![allow(unsafe_op_in_unsafe_fn, reason = "nearly every line is an intrinsic, under one contract")]
#![allow(clippy::needless_range_loop, reason = "indices are lanes, shared by several arrays")]

/// Repeats `$body` with `$index` a constant. Arrays stay in registers only if every index is.
macro_rules! unroll {
    ($index:ident in [$($value:literal)*] $body:block) => {
        $({
            let $index: usize = $value;
            $body
        })*
    };
}

mod aes;
mod cbc_lanes;
mod gcm;
mod partial;
pub(crate) mod select;
mod sha1;
mod sha256;
mod sha_lanes;
mod vector;
mod xts;
