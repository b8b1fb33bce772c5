//! What tells a file or a block device from all others, whatever its path and its device number.

use std::fmt::Write;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use rustix::fs::{AtFlags, FileType, Stat, StatxFlags, StatxTimestamp, fstat, statx};

/// The files in a disk's sysfs folder that may name it, the most telling first.
const NAMES: [&str; 7] =
    ["dm/uuid", "md/uuid", "wwid", "device/wwid", "serial", "device/serial", "dm/name"];

/// `MAX_HANDLE_SZ` of `<fcntl.h>`.
const MAX_HANDLE: usize = 128;

/// Names that last across restarts of the host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fingerprint {
    /// A block device's WWID, serial, UUID or backing file, with its partition, if it has any.
    pub device: Option<String>,
    /// The inode of a regular file, or of the one behind a loop device. A later file that reuses
    /// the inode's number has another.
    pub inode: Option<String>,
}

impl Fingerprint {
    /// The fingerprint of the open `file`.
    pub fn of(file: impl AsFd) -> Self {
        // A copy of the descriptor could be refused, and closing one flushes the file on NFS.
        match fstat(&file) {
            Ok(node) if FileType::from_raw_mode(node.st_mode).is_block_device() => {
                Self::of_device(&super::probe::sysfs_folder(node.st_rdev))
            }
            Ok(found) => Self { device: None, inode: Some(inode(file.as_fd(), &found)) },
            Err(_) => Self::default(),
        }
    }

    /// The fingerprint of the file at `path`, which is not opened for reading or writing. It is
    /// empty after any error.
    pub fn at(path: &Path) -> Self {
        Self::try_at(path).unwrap_or_default()
    }

    /// Like [`at`](Self::at), but says why the path leads to no file.
    pub fn try_at(path: &Path) -> io::Result<Self> {
        fs::File::options().read(true).custom_flags(libc::O_PATH).open(path).map(Self::of)
    }

    fn of_device(sysfs: &Path) -> Self {
        let read = |name: &str| {
            let text = fs::read_to_string(sysfs.join(name)).ok()?;
            Some(text.trim().to_owned()).filter(|text| !text.is_empty())
        };
        let (whole, part) = if let Some(number) = read("partition") {
            (Self::of_device(&sysfs.join("..")), format!(", partition {number}"))
        } else if let Some(backing) = read("loop/backing_file") {
            let inode = Self::at(Path::new(&backing)).inode;
            let offset = read("loop/offset").filter(|offset| offset != "0");
            let part = offset.map(|offset| format!(", offset {offset}")).unwrap_or_default();
            (Self { device: Some(format!("loop on {backing}")), inode }, part)
        } else {
            let device = NAMES.into_iter().find_map(read);
            return Self { device, inode: None };
        };
        let narrow = |name: String| name + &part;
        Self { device: whole.device.map(narrow), inode: whole.inode.map(narrow) }
    }

    /// Whether both are known to be of the same storage.
    pub fn matches(&self, other: &Self) -> bool {
        match (&self.inode, &other.inode) {
            (Some(own), Some(other)) => own == other,
            _ => self.device.is_some() && self.device == other.device,
        }
    }
}

/// Tells a file from the others that the host has had since it booted, in any process. An inode's
/// number can be used again, so its time of birth is added where there is one.
pub(crate) fn inode_id(file: impl AsFd) -> io::Result<u64> {
    Ok(fstat(&file)?.st_ino ^ birth(&file).map_or(0, |time| u64::from(time.tv_nsec) << 32))
}

fn birth(file: impl AsFd) -> Option<StatxTimestamp> {
    let stat = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::BTIME).ok()?;
    (stat.stx_mask & StatxFlags::BTIME.bits() != 0).then_some(stat.stx_btime)
}

/// A file handle holds the inode's generation, and on NFS stands in for its time of birth.
fn inode(file: BorrowedFd<'_>, found: &Stat) -> String {
    let born =
        birth(file).and_then(|it| Some(Duration::new(it.tv_sec.try_into().ok()?, it.tv_nsec)));
    match (born.map_or(0, |time| time.as_nanos()), handle(file)) {
        (0, None) => format!("{}:on {}", found.st_ino, found.st_dev),
        (born, handle) => format!("{}:{born}:{}", found.st_ino, handle.unwrap_or_default()),
    }
}

#[allow(unsafe_code)]
fn handle(file: BorrowedFd<'_>) -> Option<String> {
    /// `struct file_handle`.
    #[repr(C)]
    struct Handle {
        len: u32,
        kind: i32,
        bytes: [u8; MAX_HANDLE],
    }
    let mut handle = Handle { len: MAX_HANDLE.try_into().ok()?, kind: 0, bytes: [0; MAX_HANDLE] };
    let mut mount = 0i32;
    // SAFETY: the pointers are valid, and `len` says how much room follows it.
    let result = unsafe {
        let (call, fd, flags) =
            (libc::SYS_name_to_handle_at, file.as_raw_fd(), libc::AT_EMPTY_PATH);
        libc::syscall(call, fd, c"".as_ptr(), &raw mut handle, &raw mut mount, flags)
    };
    let bytes = handle.bytes.get(..handle.len as usize).filter(|_| result == 0)?;
    let mut text = String::new();
    bytes.iter().try_for_each(|byte| write!(text, "{byte:02x}")).ok()?;
    Some(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_keeps_its_fingerprint_when_it_moves_and_a_successor_gets_another() {
        let dir = tempfile::tempdir().unwrap();
        let [a, b] = ["a", "b"].map(|name| dir.path().join(name));
        let first = Fingerprint::of(fs::File::create(&a).unwrap());
        fs::rename(&a, &b).unwrap();
        assert!(Fingerprint::at(&b).matches(&first));
        fs::write(&a, "").unwrap();
        assert!(!Fingerprint::at(&a).matches(&first));
    }

    #[test]
    fn a_partition_is_named_by_its_disk_and_its_number() {
        let sysfs = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("sda/device/wwid", "naa.5000\n"),
            ("sda/sda2/partition", "2\n"),
            ("dm-0/dm/uuid", "\n"),
            ("dm-0/dm/name", "guest\n"),
            ("vda/size", "8\n"),
        ] {
            let path = sysfs.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let name = |folder| Fingerprint::of_device(&sysfs.path().join(folder)).device;
        assert_eq!(name("sda/sda2").unwrap(), "naa.5000, partition 2");
        assert_eq!((name("dm-0").unwrap(), name("vda")), ("guest".to_owned(), None));
    }
}
