//! Temporary directories, chosen by what will be put in them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{FsWord, statfs};
use tempfile::TempDir;

const TMPFS_MAGIC: FsWord = 0x0102_1994;

/// A socket's whole path must fit in 107 bytes.
const LONGEST_PARENT: usize = 24;

/// A temporary directory whose path leaves room for a socket's name.
pub fn scratch_dir() -> Result<TempDir> {
    let preferred = std::env::temp_dir();
    let short = preferred.as_os_str().len() <= LONGEST_PARENT;
    make_in(if short { &preferred } else { Path::new("/tmp") })
}

/// A temporary directory on real storage, where direct I/O means something.
pub fn disk_dir() -> Result<TempDir> {
    make_in(&first_where(false).context("no temporary directory is on a disk; set TMPDIR to one")?)
}

/// A temporary directory on tmpfs.
pub fn tmpfs_dir() -> Result<TempDir> {
    make_in(&first_where(true).context("no temporary directory is on tmpfs; set TMPDIR to one")?)
}

fn first_where(tmpfs: bool) -> Option<PathBuf> {
    [std::env::temp_dir(), "/var/tmp".into(), "/dev/shm".into()]
        .into_iter()
        .find(|dir| statfs(dir).is_ok_and(|fs| (fs.f_type == TMPFS_MAGIC) == tmpfs))
}

fn make_in(parent: &Path) -> Result<TempDir> {
    TempDir::with_prefix_in("vt-", parent)
        .with_context(|| format!("making a directory in {}", parent.display()))
}
