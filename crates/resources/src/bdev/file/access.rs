//! Whether a file can be written. A new disk on one that cannot is read-only, and a saved disk
//! never turns so by itself, since its guest's writes would fail.

use std::fs::{self, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, CWD, StatxAttributes, StatxFlags, major, minor};

use engine::topology::host::denial;

/// What stands against writing a file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Obstacle {
    /// Opening the file for writing would fail, for this reason.
    Denied(&'static str),
    /// The device can be opened for writing, and each write fails.
    ReadOnlyDevice,
    /// No one has permission, which does not stop root.
    NoWriteBit,
}

impl Obstacle {
    pub(super) fn of(path: &Path) -> Option<Self> {
        let found = fs::metadata(path).ok()?;
        let is_flagged = || fs::read(sysfs_folder(&found).join("ro")).is_ok_and(|it| it == b"1\n");
        let is_immutable = rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::empty())
            .is_ok_and(|it| it.stx_attributes.contains(StatxAttributes::IMMUTABLE));
        match denial(path, Access::WRITE_OK) {
            Some(why) => Some(Self::Denied(why)),
            None if is_immutable => Some(Self::Denied("it is immutable")),
            None if found.file_type().is_block_device() => {
                is_flagged().then_some(Self::ReadOnlyDevice)
            }
            None => found.permissions().readonly().then_some(Self::NoWriteBit),
        }
    }

    pub(super) fn reason(self) -> &'static str {
        match self {
            Self::Denied(why) => why,
            Self::ReadOnlyDevice => "the device is read-only",
            Self::NoWriteBit => "it has no write permission",
        }
    }
}

pub(super) fn sysfs_folder(device: &Metadata) -> PathBuf {
    format!("/sys/dev/block/{}:{}", major(device.rdev()), minor(device.rdev())).into()
}
