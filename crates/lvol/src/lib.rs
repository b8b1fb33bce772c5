//! Thin and thick volumes, snapshots and clones, in a pool on any [`bdev::Bdev`].
//!
//! A [`Pool`] divides its base into clusters, and those into subclusters of 4 KiB. Each [`Volume`] is
//! a bdev with a map of its own, so a lookup costs the same under any number of snapshots.
//!
//! - Requests run on the thread that submits them, which also allocates. The lookup of a cluster
//!   that lies whole in one place takes no lock.
//! - A first write goes straight to new subclusters, and copies nothing. Scattered ones are packed,
//!   and are moved together once their cluster is half written.
//! - One thread for each pool, its commit thread, does that and stores the maps. A flush after a few
//!   first writes is one record in a log. Any other commit is a checkpoint, which overwrites nothing
//!   but a superblock. So a power failure leaves the last commit.
//! - With a [journal](Options::journal_dir), unflushed writes also outlive the process.
//! - A commit that fails is tried again. After a failed flush, the commit thread drops the mappings
//!   that no commit has, and the next flush of each volume that may have lost writes fails.
//!
//! The methods of a pool block until their change is durable, so they are not for a polling core.
//! `docs/formats.md` specifies what is stored.
//!
//! ```
//! use std::sync::Arc;
//! use bdev::{BlockSize, Op, Ram, Request, execute};
//! use executor::{Executor, PollMode};
//! use guest_mem::Scatter;
//! use lvol::{Pool, Provisioning, Volume};
//!
//! // Reads or writes a volume's first block, and returns the first byte of that.
//! let mut executor = Executor::new(PollMode::Adaptive)?;
//! let mut transfer = |volume: &Volume, op, byte: u8| {
//!     let (local, volume, mut request) = (executor.local().clone(), volume.clone(), Request::new());
//!     *request.data_mut() = Scatter::allocate(512).unwrap();
//!     request.data().put(0, &byte).unwrap();
//!     request.prepare(op, 0);
//!     let request = executor.block_on(async move { execute(&local, &volume, request).await });
//!     request.result().map(|()| request.data().read::<u8>(0).unwrap())
//! };
//!
//! let base = Arc::new(Ram::new(64 << 20, BlockSize::B512)?);
//! let pool = Pool::options().create(base.clone())?;
//! let disk = pool.create("disk", 1 << 40, Provisioning::Thin)?;
//!
//! transfer(&disk, Op::Write, 1)?;
//! pool.snapshot(&[("disk", "monday")])?;
//! transfer(&disk, Op::Write, 2)?;
//! pool.revert("disk", "monday")?;
//! drop((pool, disk));
//!
//! let disk = Pool::options().open(base)?.volume("disk")?;
//! assert_eq!(transfer(&disk, Op::Read, 0)?, 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod activity;
mod backing;
mod changes;
mod channel;
mod check;
mod commit_thread;
mod epoch;
mod error;
mod format;
mod health;
mod journal;
mod map;
mod pool;
mod probe;
mod shared;
mod space;
mod store;
mod volume;

pub use check::{Findings, check};
pub use error::Error;
pub use pool::{Inflation, Options, Pool, Usage};
pub use probe::{Contents, probe};
pub use volume::{Description, Provisioning, Volume};
