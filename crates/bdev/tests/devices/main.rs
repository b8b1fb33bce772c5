//! Every device against the conformance suite, and what is special to each.

mod crypt;
mod file;
mod file_io;
mod layers;
mod luks1;
mod luks2;
mod luks_format;
mod memory;
mod migratable;

const SIZE: u64 = 10 << 20;
const BLOCK_SIZES: [bdev::BlockSize; 2] = [bdev::BlockSize::B512, bdev::BlockSize::B4096];
