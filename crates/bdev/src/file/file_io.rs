//! File I/O through the core's io_uring, for back ends outside this crate.

use std::io::{self, Seek, SeekFrom};
use std::sync::Arc;

use rustix::fs::OFlags;

use super::channel::FileChannel;
use super::length::{Length, LengthCheck};
use super::probe::{self, Medium};
use super::syncs::Syncs;
use crate::{BlockSize, Channel, Info, Opening, checked};

/// The longest file that Linux can address, in whole blocks.
const MAX_LENGTH: u64 = i64::MAX as u64 & !4095;

/// Asynchronous I/O on a file that a back end has opened itself.
///
/// The back end keeps one `FileIo` for each file, and each of its channels opens a
/// [`channel`](Self::channel) on it. That takes [`Request`](crate::Request)s whose offsets are
/// those of the file, and submits them to the io_uring of the core, or to helper threads where
/// io_uring is forbidden. A request owns its buffers until it comes back, so no unsafe code is needed.
///
/// - Short transfers are continued, and buffers that `O_DIRECT` cannot take are copied.
/// - A write past the end lengthens the file, and a read there gives zeros.
/// - A flush covers the writes of every channel. Once one has failed, all later flushes fail.
/// - If the file is cut short, every request fails with [`Truncated`](crate::IoError::Truncated).
///
/// Unlike [`File`](super::File), it takes no lock: the back end must be the file's only writer.
/// The example `image_file` is a whole back end that is built on it.
#[derive(Debug)]
pub struct FileIo {
    file: Arc<std::fs::File>,
    info: Info,
    medium: Medium,
    length: Arc<Length>,
    syncs: Syncs,
}

impl FileIo {
    /// Takes a regular file or a block device, which may be open read-only or with `O_DIRECT`.
    /// This may block, so it is not for a polling core.
    pub fn new(file: std::fs::File) -> io::Result<Self> {
        let refuse = |problem: &str| io::Error::new(io::ErrorKind::InvalidInput, problem);
        let (flags, mut medium) = (rustix::fs::fcntl_getfl(&file)?, probe::medium(&file)?);
        if !medium.is_device() && !file.metadata()?.is_file() {
            return Err(refuse("the file is neither a regular file nor a block device"));
        }
        if flags.contains(OFlags::APPEND) {
            return Err(refuse("O_APPEND would move every write to the end; open it without"));
        }
        let mut block = medium.block_size();
        if flags.contains(OFlags::DIRECT) {
            let alignment = probe::direct_alignment(&file, medium)
                .ok_or_else(|| refuse("the filesystem has no direct I/O; open it without"))?;
            (medium, block) = (medium.with_direct(Some(alignment)), block.max(alignment.block));
        }
        let block_size = match block {
            ..=512 => BlockSize::B512,
            513..=4096 => BlockSize::B4096,
            _ => return Err(refuse("the file needs blocks of more than 4096 bytes")),
        };
        let length = (&file).seek(SeekFrom::End(0))?;
        let size = if medium.is_device() { length } else { MAX_LENGTH };
        let info = Info::new(size, block_size).map_err(io::Error::other)?;
        let info = info.with_read_only(flags & OFlags::ACCMODE == OFlags::RDONLY);
        executor::IoQueue::reserve_thread();
        let file = Arc::new(file);
        let length = Length::new(file.clone(), medium, length, false);
        Ok(Self { file, info, medium, length, syncs: Syncs::default() })
    }

    /// The unit of the requests' offsets and lengths: 512 bytes, unless the storage needs more.
    pub fn block_size(&self) -> BlockSize {
        self.info.block_size()
    }

    /// Opens a queue of requests on the calling thread's executor. It follows the rules of every
    /// [`Channel`], and wakes the waker of `opening` when requests have finished.
    pub fn channel(&self, opening: &Opening<'_>) -> Box<dyn Channel> {
        let inner = FileChannel::on(&self.file, self.medium, &self.length, &self.syncs, opening);
        checked(self.info, opening, LengthCheck::new(inner, &self.length, opening))
    }
}
