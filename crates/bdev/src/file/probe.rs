//! What kind of storage a file is, and what direct I/O needs there.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileTypeExt;

use rustix::fs::{Advice, AtFlags, StatxFlags};

const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;

/// tmpfs, ext4, XFS and Btrfs, which only one kernel can have mounted.
const LOCAL_MAGICS: [u32; 4] = [0x0102_1994, 0xef53, 0x5846_5342, 0x9123_683e];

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
    Ok(Medium { kind, direct: None })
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

/// Drops the cached pages of a file that another host may have written.
pub(super) fn forget_stale_pages(file: &File) {
    let kind = rustix::fs::fstatfs(file).ok().and_then(|stat| u32::try_from(stat.f_type).ok());
    if !kind.is_some_and(|kind| LOCAL_MAGICS.contains(&kind)) {
        // On a regular file, this advice cannot fail.
        let _ = rustix::fs::fadvise(file, 0, None, Advice::DontNeed);
    }
}
