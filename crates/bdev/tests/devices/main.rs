//! Every device against the conformance suite, and what is special to each.

mod file;
mod layers;
mod memory;

const SIZE: u64 = 10 << 20;
const BLOCK_SIZES: [bdev::BlockSize; 2] = [bdev::BlockSize::B512, bdev::BlockSize::B4096];
