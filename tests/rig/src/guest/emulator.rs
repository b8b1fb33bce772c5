//! QEMU's user mode, which runs one program as another processor would.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use tempfile::TempDir;

use super::cache;
use super::debian::Apt;

const CACHE_ENTRY: &str = "qemu-user-backports";
const PROGRAM: &str = "qemu-x86_64";

/// The x86-64 emulator from Debian's backports. QEMU 7.2's computes VAES wrongly.
pub fn user_emulator() -> Result<PathBuf> {
    Ok(cache::find(CACHE_ENTRY)?.join(PROGRAM))
}

pub(super) fn fetch() -> Result<()> {
    cache::fill(CACHE_ENTRY, |entry| {
        let (apt, unpacked) = (Apt::update()?, TempDir::new_in(entry)?);
        apt.unpack(&apt.backports_closure(&["qemu-user"])?, unpacked.path())?;
        // The emulator is linked statically, and the other architectures take half a gigabyte.
        Ok(fs::rename(unpacked.path().join("usr/bin").join(PROGRAM), entry.join(PROGRAM))?)
    })
}
