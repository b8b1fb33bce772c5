//! Block devices that stack, with one channel per core and no allocation per request.
//!
//! A [`Bdev`] is shared between threads. Each thread that uses it opens a [`Channel`], hands it
//! owned [`Request`]s through `submit`, and gets each one back, exactly once, from `poll`.
//!
//! | Device | What it is |
//! |---|---|
//! | [`Null`] | Completes everything and stores nothing |
//! | [`Ram`] | Memory |
//! | [`File`] | A raw file or block device, buffered or direct |
//! | [`Split`] | A range of another device |
//! | [`Crypt`] | Another device, encrypted as by dm-crypt; with the `luks2` feature, a LUKS volume |
//! | [`Faulty`] | Another device, with errors and stalls on demand |
//!
//! A back end implements the two traits, and wraps its channel with [`checked()`] so that it sees
//! only valid requests. Code off the fast path can use [`execute()`] in place of a channel. A user
//! that is to wait out a lack of space or a lost server wraps its channel in a [`Retry`]. A back end
//! with files of its own reaches the core's io_uring through [`FileIo`].
//!
//! ```
//! use std::sync::Arc;
//! use bdev::{BlockSize, Op, Ram, Request, Split, execute};
//! use executor::{Executor, PollMode};
//! use guest_mem::Scatter;
//!
//! let ram = Arc::new(Ram::new(1 << 20, BlockSize::B512)?);
//! let upper_half = Split::new(ram.clone(), 1 << 19, None)?;
//!
//! let mut executor = Executor::new(PollMode::Adaptive)?;
//! let local = executor.local().clone();
//! let first_byte = executor.block_on(async move {
//!     let mut request = Request::new();
//!     *request.data_mut() = Scatter::allocate(512).unwrap();
//!     request.data().write(0, &[7]).unwrap();
//!     request.prepare(Op::Write, 0);
//!     let mut request = execute(&local, &upper_half, request).await;
//!
//!     request.data().zero();
//!     request.prepare(Op::Read, 1 << 19);
//!     let request = execute(&local, &*ram, request).await;
//!     request.result().map(|()| request.data().read::<u8>(0))
//! });
//! assert_eq!(first_byte, Ok(Ok(7)));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![deny(unsafe_code)]

mod blocking;
mod channel;
mod checked;
mod crypt;
mod error;
mod execute;
mod extent;
mod faulty;
mod file;
mod host_memory;
mod info;
mod mapped;
mod null;
mod ram;
mod request;
mod retry;
mod shape;
mod signature;
mod split;

pub use blocking::Blocking;
pub use channel::{Bdev, Channel, Opening};
pub use checked::checked;
pub use crypt::{Cipher, Crypt, CryptError, CryptOptions, Luks, Scan, SetupIo};
pub use error::{IoError, OpenError};
pub use execute::execute;
pub use extent::Extent;
pub use faulty::{Fault, Faulty};
pub use file::{File, FileIo, FileOptions, Fingerprint, LockState, WriteClaim};
#[doc(hidden)]
pub use host_memory::{HostMemory, MemoryLimit};
pub use info::{BlockSize, Info};
pub use null::Null;
pub use ram::Ram;
pub use request::{Op, Request};
pub use retry::{ErrorPolicy, OnError, Retry};
pub use shape::Shape;
pub use signature::{Container, Signature};
pub use split::Split;
