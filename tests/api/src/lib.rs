//! The API check: what the last release's manual and examples show must still compile.
//!
//! The files in `examples/` are copies of the release's, byte for byte, and `manual` uses each
//! snippet and name of its manual. Nothing here runs. If this crate stops compiling, an embedder's
//! code does too: restore the name, and do not edit this crate. Only a new release renews it.

// The copies' own tests belong to the release's tree.
#![cfg(not(test))]
#![allow(unused, clippy::all)]

#[rustfmt::skip]
mod examples {
    mod hash_chunks;
    mod in_process_queue;
    mod own_bdev;
    mod switch_alone;
}
mod manual;
