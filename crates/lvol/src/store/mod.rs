//! The metadata on the base: reading it, and replacing it in one step.

mod assemble;
mod commit;
mod disk;
mod load;
mod pages;
mod reader;
mod tree;

pub(crate) use assemble::{Assembled, assemble};
pub(crate) use commit::{Commit, Store};
pub(crate) use disk::{Disk, Notifier, Transfer};
pub(crate) use load::{Loaded, load, read_superblocks};
