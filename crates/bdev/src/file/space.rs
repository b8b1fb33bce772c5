//! The space that a sparse file can still take, and taking it in advance.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use rustix::fs::FallocateFlags;
use rustix::io::{Errno, retry_on_intr};

/// The units of `st_blocks`, and of a quota's limits.
const STAT_BLOCK: u64 = 512;
const QUOTA_BLOCK: u64 = 1024;

/// `None` if the filesystem has no size, as a tmpfs with no limit. `statvfs` allows for a
/// project's quota, but not for those of the file's owner and group.
pub(super) fn free(file: &File) -> Option<u64> {
    let stat = rustix::fs::fstatvfs(file).ok().filter(|stat| stat.f_blocks > 0)?;
    let owner = file.metadata().ok()?;
    let quotas = [(libc::USRQUOTA, owner.uid()), (libc::GRPQUOTA, owner.gid())];
    let quotas = quotas.into_iter().filter_map(|(kind, id)| left_of_quota(file, kind, id));
    Some(quotas.fold(stat.f_bavail.saturating_mul(stat.f_frsize), u64::min))
}

#[allow(unsafe_code)]
fn left_of_quota(file: &File, kind: i32, id: u32) -> Option<u64> {
    let command = libc::QCMD(libc::Q_GETQUOTA, kind);
    // SAFETY: `dqblk` is plain numbers, and it is what `Q_GETQUOTA` fills in.
    let (result, quota) = unsafe {
        let mut quota: libc::dqblk = std::mem::zeroed();
        let fd = file.as_raw_fd();
        (libc::syscall(libc::SYS_quotactl_fd, fd, command, id, &raw mut quota), quota)
    };
    let limit = quota.dqb_bhardlimit.saturating_mul(QUOTA_BLOCK);
    (result == 0 && limit > 0).then(|| limit.saturating_sub(quota.dqb_curspace))
}

/// By how many bytes all that the file has allocated falls short of `len`.
pub(super) fn lacking(file: &File, len: u64) -> io::Result<u64> {
    Ok(len.saturating_sub(file.metadata()?.blocks() * STAT_BLOCK))
}

/// Allocates `range`, and copies what it shares with a reflink if the filesystem can.
pub(super) fn reserve(file: &File, range: Range<u64>) -> io::Result<()> {
    let len = range.end - range.start;
    // An allocation that fails halfway keeps what it has taken, and leaves the filesystem full.
    let least_needed = lacking(file, len)?;
    if free(file).is_some_and(|free| free < least_needed) {
        return Err(Errno::NOSPC.into());
    }
    for mode in [FallocateFlags::UNSHARE_RANGE, FallocateFlags::empty()] {
        let mode = mode | FallocateFlags::KEEP_SIZE;
        match retry_on_intr(|| rustix::fs::fallocate(file, mode, range.start, len)) {
            Err(Errno::OPNOTSUPP | Errno::NOSYS | Errno::INVAL) => {}
            result => return Ok(result?),
        }
    }
    Ok(())
}
