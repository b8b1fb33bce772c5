//! The metadata on the base: reading it, adding to its log, and replacing it in one step.

mod assemble;
mod commit;
mod disk;
mod load;
mod log;
mod pages;
mod reader;
mod replay;
mod tree;
mod version_1;

pub(crate) use assemble::{Assembled, assemble};
pub(crate) use commit::{Commit, Store, flush};
pub(crate) use disk::{Disk, Notifier, Transfer, checksum_of};
pub(crate) use load::{Loaded, load, read_superblocks};
