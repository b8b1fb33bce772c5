//! Drives the daemon from outside: processes, QEMU guests and libblkio.

pub mod cpu;
mod daemon;
mod process;

pub use daemon::Daemon;
pub use process::{PATIENCE, Process, scratch_dir, wait_until};
