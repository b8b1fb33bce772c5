//! What kind of storage a file is, and what direct I/O needs there.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileTypeExt;

use rustix::fs::{AtFlags, StatxFlags};

const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;

/// The filesystems that only one kernel can have mounted for writing, by their magic numbers.
const LOCAL_FILESYSTEMS: &[u32] = &[
    0x0102_1994, // tmpfs
    0x8584_58f6, // ramfs
    0x0000_ef53, // ext2, ext3 and ext4
    0x5846_5342, // XFS
    0x9123_683e, // Btrfs
    0x2fc1_2fc1, // ZFS
    0xca45_1a4e, // bcachefs
    0xf2f5_2010, // F2FS
    0x3153_464a, // JFS
    0x794c_7630, // OverlayFS, whose upper layer is local
    0x0000_4d44, // FAT
    0x2011_bab0, // exFAT
    0x7366_746e, // NTFS
];

/// What direct I/O requires, in bytes. Both are powers of two.
#[derive(Clone, Copy, Debug)]
pub(super) struct Alignment {
    /// Of a buffer's address.
    pub(super) memory: u32,
    /// Of a buffer's length, and of offsets in the file.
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
    /// Whether no other host can write it.
    pub(super) is_local: bool,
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

    pub(super) fn block_size(self) -> u32 {
        match self.kind {
            Kind::Device { block_size } => block_size,
            Kind::File | Kind::Tmpfs => 512,
        }
    }

    pub(super) fn with_direct(self, alignment: Alignment) -> Self {
        Self { direct: Some(alignment), ..self }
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
    Ok(Medium { kind, is_local, direct: None })
}

/// `None` if the filesystem says that it has no direct I/O.
pub(super) fn direct_alignment(file: &File, medium: Medium) -> Option<Alignment> {
    let stat = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok();
    let alignment = match stat.filter(|stat| stat.stx_mask & StatxFlags::DIOALIGN.bits() != 0) {
        Some(stat) => {
            Alignment { memory: stat.stx_dio_mem_align, block: stat.stx_dio_offset_align }
        }
        // Before Linux 6.1, and on some filesystems, the kernel does not tell.
        None => Alignment { memory: medium.block_size(), block: medium.block_size() },
    };
    (alignment.memory.is_power_of_two() && alignment.block.is_power_of_two()).then_some(alignment)
}

/// Whether the filesystem of a regular file is one that no other host writes.
pub(super) fn is_on_local_filesystem(file: &File) -> bool {
    let kind = rustix::fs::fstatfs(file).ok().and_then(|stat| u32::try_from(stat.f_type).ok());
    kind.is_some_and(|kind| LOCAL_FILESYSTEMS.contains(&kind))
}
