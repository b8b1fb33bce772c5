//! One writer for a bdev across hosts, and no older copy in its place.
//!
//! A pool, an array or another layer that keeps state on its storage sets one block aside for a lease,
//! and does its I/O through the layer [`Leased`].
//!
//! | Against | The lease block has | It works as |
//! |---|---|---|
//! | A second writer | Its holder, and a heartbeat | ext4's multiple mount protection |
//! | An older copy | A counter that rises with writes, and that the host records | md's event count |
//!
//! Storage that a lock protects needs no heartbeat, and gets none.
//!
//! ```
//! use std::sync::Arc;
//! use bdev::{BlockSize, Blocking, Op, Ram};
//!
//! let state = tempfile::tempdir()?;
//! let options = lease::Options::new(4096, [7; 16]).record(state.path().join("lease"));
//! let disk = Arc::new(Ram::new(1 << 20, BlockSize::B512)?);
//! let mut io = Blocking::new(options.acquire(disk.clone())?)?;
//! io.write(0, &[1; 512])?;
//! io.run(Op::Flush, 0)?;
//! drop(io);
//!
//! let blank = Arc::new(Ram::new(1 << 20, BlockSize::B512)?);
//! assert!(matches!(options.acquire(blank), Err(lease::Error::Older)));
//! assert!(options.acquire(disk).is_ok());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod acquire;
mod block;
mod budget;
mod channel;
mod device;
mod error;
mod heartbeat;
mod record;
mod shared;
mod timing;

pub use acquire::{Options, clear_fence};
pub use block::{BLOCK_BYTES, is_block};
pub use device::Leased;
pub use error::Error;
