//! A thread-per-core executor that polls while there is work and sleeps when there is none.
//!
//! An [`Executor`] runs two kinds of work, in turns that give each of them one go:
//!
//! - A [`Poller`] is called on every turn and does a bounded burst. After a short idle window it
//!   is *parked*, and costs nothing until its waker is woken. When all are parked, the thread
//!   sleeps. [`PollMode::Busy`] never parks. The pollers of a [`SchedulingGroup`] share one go.
//! - A task is an ordinary future, which need not be `Send`.
//!
//! Both reach the executor's services through [`Local`]: descriptor readiness ([`Watch`]), timers,
//! and the one io_uring that the crate `bdev` uses. Other threads send work through a
//! [`Handle`]. A [`Core`] is an executor on a thread of its own; an embedder with a loop of its
//! own calls [`Executor::turn`] instead.
//!
//! Syncs, buffered writes and other file operations that block run on one bounded pool of threads, which all the
//! executors of a process share. Where io_uring is forbidden, transfers run there too, and the
//! executor sleeps in epoll.
//!
//! ```
//! use std::time::Duration;
//! use executor::{Core, PollMode};
//!
//! let cpu = executor::allowed_cpus()?[0];
//! let core = Core::spawn("example", Some(cpu), PollMode::Adaptive)?;
//!
//! let (sender, receiver) = std::sync::mpsc::channel();
//! core.handle().send(move |local| {
//!     let nap = local.sleep(Duration::from_millis(1));
//!     local.spawn(async move {
//!         nap.await;
//!         sender.send("awake").unwrap();
//!     });
//! });
//! assert_eq!(receiver.recv()?, "awake");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod affinity;
mod bucket;
mod core;
mod eventfd;
mod executor;
mod fair_share;
mod file;
mod group;
mod idle;
mod mailbox;
mod poller;
mod reactor;
mod timer;
mod uring;
mod watch;
mod yielding;

#[doc(hidden)]
pub use affinity::unpin;
pub use affinity::{allowed_cpus, usable_cpus};
#[doc(hidden)]
pub use bucket::Bucket;
pub use core::Core;
pub use executor::{Executor, Local};
#[doc(hidden)]
pub use file::run_on_io_thread;
#[doc(hidden)]
pub use file::{FileOp, IoQueue};
pub use group::SchedulingGroup;
pub use mailbox::Handle;
pub use poller::{Activity, PollMode, Poller};
pub use timer::{Alarm, Sleep};
pub use watch::Watch;
