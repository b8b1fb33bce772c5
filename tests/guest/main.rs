//! Unmodified QEMU, SeaBIOS and Linux against the daemon.
//!
//! On Debian 12 the system's QEMU is 7.2, and the one from backports is 10. A
//! boot costs seconds, so each test attaches several disks.

/// Makes a test of `$test(qemu)` for each QEMU, or of `$test(qemu, ring)` for
/// each QEMU and ring layout. Two layouts by name are one for each QEMU.
macro_rules! matrix {
    ($test:ident(qemu)) => {
        mod $test {
            matrix!(@case $test, system_qemu, system);
            matrix!(@case $test, backports_qemu, backports);
        }
    };
    ($test:ident(qemu, ring)) => {
        mod $test {
            matrix!(@case $test, system_qemu_split, system, Split);
            matrix!(@case $test, system_qemu_packed, system, Packed);
            matrix!(@case $test, backports_qemu_split, backports, Split);
            matrix!(@case $test, backports_qemu_packed, backports, Packed);
        }
    };
    ($test:ident(system: $old:ident, backports: $new:ident)) => {
        mod $test {
            matrix!(@case $test, system_qemu, system, $old);
            matrix!(@case $test, backports_qemu, backports, $new);
        }
    };
    (@case $test:ident, $case:ident, $qemu:ident $(, $ring:ident)?) => {
        #[test]
        fn $case() {
            if let Some(qemu) = rig::require(rig::guest::Qemu::$qemu()) {
                super::$test(&qemu $(, crate::Ring::$ring)?);
            }
        }
    };
}

mod dm_crypt;
mod endurance;
mod ext4;
mod features;
mod firmware;
mod holding;
mod migration;
mod network;
mod printed_arguments;
mod raid;
mod restart;
mod scsi;
mod sriov;
mod tunnels;
mod volumes;

use rig::guest::{Guest, Qemu};

const BINARY: &str = env!("CARGO_BIN_EXE_vhost-target");
const MIB: usize = 1 << 20;

#[derive(Clone, Copy)]
enum Ring {
    Split,
    Packed,
}

impl Ring {
    /// The `-device` option that offers this layout.
    fn option(self) -> &'static str {
        match self {
            Self::Split => "packed=off",
            Self::Packed => "packed=on",
        }
    }
}

/// A guest that can drive our disks, and whose scripts expect `ring` on each.
/// `None` if the test must be skipped.
fn guest(qemu: &Qemu, ring: Ring, programs: &[&str]) -> Option<Guest> {
    let mut guest = rig::require(Guest::new(qemu, programs))?;
    guest.modules(&["virtio_blk", "ext4", "crc32c_generic"]);
    guest.file("checks.sh", include_str!("scripts/checks.sh"));
    guest.env("PACKED", if matches!(ring, Ring::Packed) { "1" } else { "0" });
    Some(guest)
}

/// The bytes of storage that a sparse file takes.
fn allocated(image: &std::path::Path) -> usize {
    use std::os::unix::fs::MetadataExt;
    usize::try_from(image.metadata().unwrap().blocks()).unwrap() * 512
}

/// Serves one TCP stream on port 5000 of `lan`, and sends it back as it comes.
fn start_echo(lan: &rig::net::Namespace) -> rig::Process {
    let mut echo = lan.command("busybox").unwrap();
    echo.args(["nc", "-l", "-p", "5000", "-e", "/bin/sh", "-c"]);
    echo.arg(include_str!("scripts/streaming_echo.sh"));
    rig::Process::spawn(echo).unwrap()
}
