//! Persistent memory as a block device, and software RAID over any block devices.
//!
//! - A [`Pmem`] is device DAX, a file on a DAX filesystem, or any other file, mapped whole.
//! - An [`Array`] is linear or RAID 0, 1, 5, 6 or 10 over any [`Member`]s. If all are persistent
//!   memory, it copies and computes parity straight between the caller and the mappings.
//!   Either way a log closes the write hole, and cores write in parallel.
//! - With a [`Quorum`], the mirrors of a RAID 1 are replicas, which may be remote, slow or away.
//!
//! Both are [`bdev::Bdev`]s. A program without a VM uses a [`Session`], or for an array without
//! redundancy a [`DirectMapping`].
//!
//! ```
//! use std::sync::Arc;
//! use pmem_raid::{Array, Health, Level, Member, Pmem};
//!
//! let folder = tempfile::tempdir()?;
//! let member = |name: &str| {
//!     let pmem = Pmem::options().size(16 << 20).create(true).open(&folder.path().join(name))?;
//!     Ok::<_, bdev::OpenError>(Member::pmem(name, Arc::new(pmem)))
//! };
//!
//! let array = Array::options(Level::Raid5).open([member("a")?, member("b")?, member("c")?])?;
//! let mut session = array.session()?;
//! session.write(1000, b"kept for good")?;
//! session.persist()?;
//! drop((session, array));
//!
//! // Any order will do, and any one may be gone.
//! let array = Array::options(Level::Raid5).open([member("c")?, member("b")?])?;
//! assert_eq!(array.status().health, Health::Degraded);
//! let mut text = [0; 13];
//! array.session()?.read(1000, &mut text)?;
//! assert_eq!(&text, b"kept for good");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Inside, `geometry` and `format` say where things lie, and `channel` serves requests. `stripe`
//! loads, computes and stores locked rows. `manager` assembles, recovers and rebuilds the array,
//! and `shared` holds the state that all of those use.

#![deny(unsafe_code)]

mod array;
mod channel;
mod clock;
mod error;
mod format;
mod geometry;
mod kernels;
mod manager;
mod member;
mod pmem;
mod quorum;
mod shared;
mod stripe;
#[cfg(test)]
mod tests;

pub use array::status::{
    Health, MemberState, MemberStatus, Mismatch, Progress, ScrubReport, Status, Task,
};
pub use array::tasks::PendingTask;
pub use array::{Array, ArrayOptions, DirectMapping, Session, Trust};
pub use error::Error;
pub use geometry::Level;
#[doc(hidden)]
pub use kernels::Kernels;
pub use manager::check_unleased;
pub use member::Member;
pub use pmem::{Persistence, Pmem, PmemOptions};
pub use quorum::Quorum;
