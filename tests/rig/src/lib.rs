//! Drives the daemon from outside: processes, QEMU guests and libblkio.
//!
//! The rig shares no code with the product, so that the two cannot agree on a
//! mistake. [`Daemon`] runs the binary, [`guest`] boots Linux under QEMU, and
//! [`blk`] is a disk client with no VM, for data checks and benchmarks.
//!
//! ```no_run
//! use rig::{Daemon, blk};
//!
//! let topology = r#"
//!     version = 1
//!     bdev.scratch = { kind = "ram", size = "16MiB" }
//!     blk.vda = { bdev = "scratch", socket = "vda.sock" }
//! "#;
//! let daemon = Daemon::start("target/debug/vhost-target", topology)?;
//! let mut disk = blk::Checker::connect(&daemon.path("vda.sock"), blk::Options::default())?;
//! disk.verify(1, 1000)?;
//! # anyhow::Ok(())
//! ```

pub mod blk;
pub mod cpu;
mod cryptsetup;
mod daemon;
mod filesystem;
mod fuse;
pub mod guest;
pub mod impostor;
pub mod net;
mod process;
mod promtool;
mod qemu_img;
mod qemu_utils;
mod release;
pub mod remote;
mod requirement;
mod rng;
mod scratch;
mod spdk;

pub use cryptsetup::Cryptsetup;
pub use daemon::Daemon;
pub use filesystem::SmallFilesystem;
pub use fuse::FuseFile;
pub use guest::cache::cached;
pub use process::{Process, WAIT_TIMEOUT, wait_until};
pub use promtool::Promtool;
pub use qemu_img::QemuImg;
pub use qemu_utils::QemuUtils;
pub use release::Release;
pub use requirement::{optional, program, require};
pub use scratch::{disk_dir, scratch_dir, tmpfs_dir};
pub use spdk::SpdkClient;
