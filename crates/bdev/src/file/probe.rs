//! What kind of storage a file is, and what direct I/O needs there.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::PathBuf;

use rustix::fs::{AtFlags, StatxFlags};

const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;

const XFS: u32 = 0x5846_5342;
const NFS: u32 = 0x6969;
const FAT: u32 = 0x4d44;
const EXFAT: u32 = 0x2011_bab0;
const NTFS: u32 = 0x7366_746e;

/// The filesystems that only one kernel can have mounted for writing, by their magic numbers.
const LOCAL_FILESYSTEMS: &[u32] = &[
    0x0102_1994, // tmpfs
    0x8584_58f6, // ramfs
    0x0000_ef53, // ext2, ext3 and ext4
    0x9123_683e, // Btrfs
    0x2fc1_2fc1, // ZFS
    0xca45_1a4e, // bcachefs
    0xf2f5_2010, // F2FS
    0x3153_464a, // JFS
    0x794c_7630, // OverlayFS, whose upper layer is local
    XFS,
    FAT,
    EXFAT,
    NTFS,
];

/// The largest blocks that direct I/O can be fitted to.
pub(super) const LARGEST_BLOCK: u32 = 64 << 10;

/// What direct I/O requires, in bytes. Both are powers of two.
#[derive(Clone, Copy, Debug)]
pub(super) struct Alignment {
    /// The alignment of a buffer's address.
    pub(super) memory: u32,
    /// The alignment of a buffer's length, and of offsets in the file.
    pub(super) block: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    File,
    Tmpfs,
    Device { block_size: u32 },
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Medium {
    kind: Kind,
    /// Whether no other host can write the file.
    pub(super) is_local: bool,
    /// Whether io_uring does a buffered write as it is submitted, unless that would block.
    pub(super) has_nowait_writes: bool,
    /// Set if the file is open for direct I/O.
    pub(super) direct: Option<Alignment>,
}

impl Medium {
    pub(super) fn is_tmpfs(self) -> bool {
        self.kind == Kind::Tmpfs
    }

    pub(super) fn is_device(self) -> bool {
        matches!(self.kind, Kind::Device { .. })
    }

    /// Whether writes may go to a thread in batches, where io_uring would hand each to a worker.
    pub(super) fn batches_writes(self) -> bool {
        self.direct.is_none() && self.kind == Kind::File
    }

    pub(super) fn block_size(self) -> u32 {
        match self.kind {
            Kind::Device { block_size } => block_size,
            Kind::File | Kind::Tmpfs => 512,
        }
    }

    pub(super) fn with_direct(self, direct: Option<Alignment>) -> Self {
        Self { direct, ..self }
    }
}

pub(super) fn medium(file: &File) -> io::Result<Medium> {
    // A device comes first: its node lives on a tmpfs.
    let kind = if file.metadata()?.file_type().is_block_device() {
        Kind::Device { block_size: rustix::fs::ioctl_blksszget(file)? }
    } else if rustix::fs::fstatfs(file)?.f_type == TMPFS_MAGIC {
        Kind::Tmpfs
    } else {
        Kind::File
    };
    let is_local = !matches!(kind, Kind::Device { .. }) && is_on_local_filesystem(file);
    let has_nowait_writes = filesystem(file) == Some(XFS) && is_linux_6_or_later();
    Ok(Medium { kind, is_local, has_nowait_writes, direct: None })
}

/// Only a write would tell for sure what the kernel can do, and a wrong guess costs only speed.
fn is_linux_6_or_later() -> bool {
    let names = rustix::system::uname();
    let release = names.release().to_string_lossy();
    release.split('.').next().and_then(|major| major.parse().ok()).is_some_and(|it: u32| it >= 6)
}

/// The alignment for a file that is open for direct I/O, and not empty. `None` if the filesystem
/// says that it has no direct I/O.
pub(super) fn direct_alignment(file: &File, medium: Medium) -> Option<Alignment> {
    let stat = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok();
    // Before Linux 6.1, and on some filesystems, the kernel does not tell.
    let told = (stat.filter(|stat| stat.stx_mask & StatxFlags::DIOALIGN.bits() != 0))
        .map(|stat| Alignment { memory: stat.stx_dio_mem_align, block: stat.stx_dio_offset_align });
    required(told, medium, || smallest_read(file, medium))
}

/// What is required, where the kernel has `told` this and `probe` finds the smallest direct read.
fn required(
    told: Option<Alignment>,
    medium: Medium,
    probe: impl FnOnce() -> Option<u32>,
) -> Option<Alignment> {
    let least = medium.block_size();
    match told {
        Some(told) if !told.memory.is_power_of_two() || !told.block.is_power_of_two() => None,
        Some(told) if told.block <= least || medium.is_device() => Some(told),
        // NFS, and XFS for a file with reflinks, tell what is fastest and not what they require.
        Some(told) => {
            let block = probe().map_or(told.block, |it| it.min(told.block));
            Some(Alignment { block, ..told })
        }
        None => {
            let block = probe().unwrap_or(least);
            Some(Alignment { memory: block, block })
        }
    }
}

/// The smallest block that a direct read takes. A read of a hole succeeds whatever its size, so
/// this reads data, and tries nothing below the block size of the filesystem's own device.
fn smallest_read(file: &File, medium: Medium) -> Option<u32> {
    let data = rustix::fs::seek(file, rustix::fs::SeekFrom::Data(0)).ok();
    let own = file.metadata().ok().filter(|_| !medium.is_device()).and_then(|found| {
        let folder = sysfs_folder(found.dev());
        // A partition has its disk's queue.
        let read = |queue| fs::read_to_string(folder.join(queue).join("logical_block_size")).ok();
        read("queue").or_else(|| read("../queue"))?.trim().parse::<u32>().ok()
    });
    if medium.is_local && data.is_none() && own.is_none() {
        return None;
    }
    let largest = LARGEST_BLOCK as usize;
    let mut room = vec![0; 2 * largest];
    let skip = room.as_ptr().align_offset(largest);
    let least = own.unwrap_or(0).max(medium.block_size());
    let sizes = std::iter::successors(Some(least), |size| size.checked_mul(2));
    sizes.take_while(|&size| size <= LARGEST_BLOCK).find(|&size| {
        let offset = data.map_or(0, |data| data - data % u64::from(size));
        file.read_at(&mut room[skip..][..size as usize], offset).is_ok()
    })
}

pub(super) fn sysfs_folder(device: u64) -> PathBuf {
    format!("/sys/dev/block/{}:{}", rustix::fs::major(device), rustix::fs::minor(device)).into()
}

/// Whether the filesystem of a regular file is one that no other host writes.
pub(super) fn is_on_local_filesystem(file: &File) -> bool {
    filesystem(file).is_some_and(|kind| LOCAL_FILESYSTEMS.contains(&kind))
}

/// Whether a regular file is known to keep its inode number and its time of birth while it is
/// closed. FAT and FUSE, for example, number an inode anew each time that they load it.
pub(super) fn has_lasting_inode(file: &File) -> bool {
    match filesystem(file) {
        Some(NFS) => true,
        Some(FAT | EXFAT | NTFS) | None => false,
        Some(kind) => LOCAL_FILESYSTEMS.contains(&kind),
    }
}

/// Whether the storage is known to zero a range without being sent the zeros.
pub(super) fn unmaps_zeroes(file: &File, medium: Medium) -> bool {
    if !medium.is_device() {
        return medium.is_local && !matches!(filesystem(file), Some(FAT | EXFAT | NTFS));
    }
    let Ok(folder) = file.metadata().map(|found| sysfs_folder(found.rdev())) else { return false };
    ["discard_max_bytes", "write_zeroes_max_bytes"].into_iter().all(|limit| {
        // A partition has its disk's queue.
        let read = |queue| fs::read_to_string(folder.join(queue).join(limit)).ok();
        read("queue").or_else(|| read("../queue")).is_some_and(|bytes| bytes.trim() != "0")
    })
}

fn filesystem(file: &File) -> Option<u32> {
    rustix::fs::fstatfs(file).ok()?.f_type.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reported_alignment_gives_way_to_a_smaller_read_that_works() {
        let medium =
            Medium { kind: Kind::File, is_local: true, has_nowait_writes: false, direct: None };
        let block = |told: Option<u32>, probed| {
            let told = told.map(|block| Alignment { memory: 512, block });
            required(told, medium, || probed).map(|it| it.block)
        };
        assert_eq!(block(Some(4096), Some(512)), Some(512));
        assert_eq!(block(Some(4096), None), Some(4096));
        assert_eq!(block(None, Some(4096)), Some(4096));
        assert_eq!(block(Some(0), Some(512)), None);
    }
}
