//! A vhost-user-blk client whose front end and virtio driver are libblkio's.
//!
//! [`Checker`] judges a back end's data, and [`Load`] times it. libblkio presets
//! status bytes to OK and ignores used lengths, and it has neither packed rings
//! nor indirect descriptors: those are left to guests and to the protocol tests.

mod bridge;
mod buffer;
mod checker;
mod client;
mod fleet;
mod load;
mod model;
mod player;
mod sweep;

pub use checker::Checker;
pub use client::{Memory, Notify, Options};
pub use fleet::Fleet;
pub use load::{Load, Timing};
pub use model::pattern;
pub use player::{Operation, Player, Request};
pub use sweep::{Sweep, read_whole};
