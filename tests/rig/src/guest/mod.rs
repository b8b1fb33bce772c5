//! Throwaway QEMU guests that run a shell script as root on Debian's kernel.
//!
//! Guests are emulated (TCG), so they need neither KVM nor privileges, and have
//! no network. The kernel and a second QEMU come from Debian's packages, which
//! [`fetch`] unpacks into the user's cache; nothing is installed.

pub(crate) mod cache;
pub(crate) mod debian;
mod emulator;
mod initramfs;
mod kernel;
mod linux;
mod monitor;
mod qemu;

pub use emulator::user_emulator;
pub use linux::{Guest, Running};
pub use monitor::Monitor;
pub use qemu::Qemu;

/// Downloads whatever the cache lacks.
pub fn fetch() -> anyhow::Result<()> {
    kernel::Kernel::fetch()?;
    emulator::fetch()?;
    Qemu::fetch_backports()
}
