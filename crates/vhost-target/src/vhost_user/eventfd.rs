//! The descriptors that carry notifications.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use nix::sys::statfs::{FsType, fstatfs};

use super::error::Error;

/// `ANON_INODE_FS_MAGIC` of `<linux/magic.h>`.
const ANONYMOUS_INODE: FsType = FsType(0x0904_1934);

/// A front end's eventfd. Its flags are shared with the front end, so they are left alone.
#[derive(Clone, Debug)]
pub(crate) struct EventFd(Arc<OwnedFd>);

impl EventFd {
    /// Refuses a file, a pipe or a socket, where writing could block a core or fill a disk.
    pub(super) fn new(fd: OwnedFd) -> Result<Self, Error> {
        match fstatfs(&fd) {
            Ok(stat) if stat.filesystem_type() == ANONYMOUS_INODE => Ok(Self(Arc::new(fd))),
            _ => Err(Error::NotEventFd),
        }
    }

    #[inline]
    pub(crate) fn signal(&self) {
        // This fails only on a counter that is full, and so signalled already.
        let _ = nix::unistd::write(&self.0, &1_u64.to_ne_bytes());
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
