//! The device side of virtqueues (virtio 1.2, sections 2.7 and 2.8), safe against any driver.
//!
//! A [`QueueConfig`] is plain data that can be sent to another thread. It *activates* into a
//! [`Queue`], which checks the ring's addresses once and from then on works in bursts:
//!
//! 1. [`pop`](Queue::pop) turns descriptors into [`Chain`]s of checked buffers;
//! 2. [`complete`](Queue::complete) ends a chain, in any order;
//! 3. [`publish`](Queue::publish) shows the driver all that is complete;
//! 4. [`needs_interrupt`](Queue::needs_interrupt) says whether it wants to be told.
//!
//! Once drained, a queue's [`position`](Queue::position) is all that it takes to go on elsewhere.
//! A chain that cannot be finished in time is [left](Queue::leave) and [put back](Queue::put_back).
//! With an [`InflightLog`] it can go on even after a crash, and with a
//! [`DirtyLog`](guest_mem::DirtyLog) it records the pages that it writes.
//!
//! ```
//! use guest_mem::{GuestAddr, Mapping, MemoryMap, Region};
//! use virtq::{Areas, QueueConfig};
//!
//! let ram = Region::new(GuestAddr(0), Mapping::anonymous(0x10000)?);
//! let memory = MemoryMap::new().with(ram)?.lease();
//! let areas = Areas::new(GuestAddr(0), GuestAddr(0x1000), GuestAddr(0x2000));
//! let mut queue = QueueConfig::new(8, areas, 0).activate(&memory, 8)?;
//!
//! // The driver offers descriptor 0: five writable bytes at 0x8000.
//! memory.write(GuestAddr(0), &[0x8000_u64.to_le(), (5_u64 | 2 << 32).to_le()])?;
//! memory.write(GuestAddr(0x1002), &1_u16.to_le())?;
//!
//! let mut popped = Vec::new();
//! queue.pop(32, &mut popped)?;
//! for id in popped {
//!     queue.chain(id).writable().write(0, b"hello")?;
//!     queue.complete(id, 5);
//! }
//! queue.publish();
//! assert!(queue.needs_interrupt());
//! assert_eq!(&memory.read::<[u8; 5]>(GuestAddr(0x8000))?, b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod chain;
mod config;
mod descriptor;
mod error;
mod fetched;
mod inflight;
mod packed;
mod queue;
mod ring;
mod split;
mod stream;
mod token;

use chain::MAX_DESCRIPTORS;
pub use chain::{Chain, ChainId};
pub use config::{Areas, FEATURES, Layout, MAX_SIZE, Position, QueueConfig};
pub use error::RingError;
pub use inflight::{InflightLog, InflightRegion};
pub use queue::Queue;
#[doc(hidden)]
pub use stream::{Access, Stream};
#[doc(hidden)]
pub use token::TokenArea;
