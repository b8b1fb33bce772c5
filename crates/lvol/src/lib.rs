//! Thin and thick volumes, snapshots and clones, in a pool on any [`bdev::Bdev`].
//!
//! A [`Pool`] divides its base into clusters. Each [`Volume`] is a bdev with a map of its own from
//! its clusters to the pool's, so a lookup costs the same under any number of snapshots.
//!
//! - Requests run on the thread that submits them, which also allocates. A lookup takes no lock.
//! - The first write to a cluster goes straight to a new one. What the volume has not overwritten
//!   by the next flush is zeroed or copied then, and only then does the map change.
//! - One thread for each pool, its keeper, does that and stores the maps. Nothing is overwritten
//!   but a superblock, so a power failure leaves the last commit.
//! - With a [journal](Options::journal_dir), unflushed writes also outlive the process.
//!
//! The methods of a pool block until their change is durable, so they are not for a polling core.
//! `docs/formats.md` specifies what is stored.
//!
//! ```
//! use std::sync::Arc;
//! use bdev::{BlockSize, Ram};
//! use conformance::User;
//! use lvol::{Pool, Provisioning};
//!
//! let base = Arc::new(Ram::new(64 << 20, BlockSize::B512)?);
//! let pool = Pool::options().create(base.clone())?;
//! let disk = pool.create("disk", 1 << 40, Provisioning::Thin)?;
//!
//! User::new(&disk, true).write(0, &[1; 512])?;
//! pool.snapshot(&[("disk", "monday")])?;
//! User::new(&disk, true).write(0, &[2; 512])?;
//! pool.revert("disk", "monday")?;
//! drop((pool, disk));
//!
//! let disk = Pool::options().open(base)?.volume("disk")?;
//! assert_eq!(User::new(&disk, true).read(0, 1024)?, [[1; 512], [0; 512]].concat());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod changes;
mod channel;
mod check;
mod epoch;
mod error;
mod format;
mod journal;
mod keeper;
mod map;
mod pool;
mod probe;
mod shared;
mod space;
mod store;
mod volume;

pub use check::{Findings, check};
pub use error::Error;
pub use pool::{Options, Pool, Usage};
pub use probe::{Contents, probe};
pub use volume::{Description, Provisioning, Volume};
