//! What an open regular file holds, read by its descriptor since it may have no name any more.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use bdev::Extent;
use rustix::fs::{Advice, AtFlags, StatxFlags};

/// A file with more allocated zeros than this is taken to hold data, so that a start stays quick.
const MAX_ZEROS: u64 = 128 << 20;
const CHUNK: usize = 64 << 10;

pub(super) fn link_to(file: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}

/// Whether closing `file` would delete it. This asks no server, and so does not block.
pub(super) fn is_unlinked(file: impl AsFd) -> bool {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    // NFS and FUSE keep a removed file under a hidden name for as long as it is open.
    let is_hidden = |path: PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with(".nfs") || name.starts_with(".fuse_hidden")
    };
    rustix::fs::statx(&file, "", flags, StatxFlags::NLINK).is_ok_and(|it| it.stx_nlink == 0)
        || fs::read_link(link_to(&file)).is_ok_and(is_hidden)
}

/// Whether `file` is a regular file that is known to hold only zeros.
pub(super) fn is_blank(file: impl AsFd) -> bool {
    let link = link_to(&file);
    link.is_file() && File::open(link).and_then(|file| has_only_zeros(&file)).unwrap_or(false)
}

fn has_only_zeros(file: &File) -> io::Result<bool> {
    // Preallocated space counts as data once it is cached, so reading ahead would find ever more.
    let _ = rustix::fs::fadvise(file, 0, None, Advice::Random);
    let (length, zeros, mut chunk) = (file.metadata()?.len(), vec![0; CHUNK], vec![0; CHUNK]);
    let (mut offset, mut total) = (0, 0);
    while offset < length {
        let extent = Extent::in_file(file, offset, length);
        if !extent.is_allocated() {
            offset += extent.size();
            continue;
        }
        let count = file.read_at(&mut chunk, offset)?;
        if count == 0 || chunk[..count] != zeros[..count] || total > MAX_ZEROS {
            // One cached page slows every direct write.
            let _ = rustix::fs::fadvise(
                file,
                0,
                (offset + CHUNK as u64).try_into().ok(),
                Advice::DontNeed,
            );
            return Ok(false);
        }
        offset += count as u64;
        total += count as u64;
    }
    Ok(true)
}

/// Copies `file` to a new `PATH.rescued-N`, which gets that name only once it is whole.
pub(super) fn rescue(file: impl AsFd, path: &Path) -> io::Result<PathBuf> {
    let beside = |number: u32, suffix: &str| {
        let mut name = path.as_os_str().to_owned();
        name.push(format!(".rescued-{number}{suffix}"));
        PathBuf::from(name)
    };
    let (whole, partial) = (1..u32::MAX)
        .map(|number| (beside(number, ""), beside(number, ".partial")))
        .find(|(whole, partial)| [whole, partial].iter().all(|it| it.symlink_metadata().is_err()))
        .ok_or(io::ErrorKind::AlreadyExists)?;
    let source = File::open(link_to(&file))?;
    let copy = File::options().write(true).create_new(true).mode(0o600).open(&partial)?;
    if rustix::fs::ioctl_ficlone(&copy, &source).is_err() {
        copy_sparsely(&source, &copy)?;
    }
    durable_file::publish(&copy, &partial, &whole, durable_file::Existing::Keep)?;
    Ok(whole)
}

fn copy_sparsely(mut source: &File, mut copy: &File) -> io::Result<()> {
    let (mut offset, length) = (0, source.metadata()?.len());
    while offset < length {
        let extent = Extent::in_file(source, offset, length);
        if extent.is_allocated() {
            source.seek(SeekFrom::Start(offset))?;
            copy.seek(SeekFrom::Start(offset))?;
            if io::copy(&mut source.take(extent.size()), &mut copy)? < extent.size() {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        offset += extent.size();
    }
    copy.set_len(length)
}
