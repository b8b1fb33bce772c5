//! Replacement in two steps, which works on a full filesystem.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FallocateFlags, RenameFlags, fallocate, renameat_with};

use crate::replace::{Folder, next_version, private_file};
use crate::{Error, failed};

/// By how much a file can grow while its filesystem is full.
const SPARE_BYTES: u64 = 16 << 10;

/// The next version of a file, as `NAME.new`, which is forgotten unless it is committed.
///
/// The next version is written over an earlier one, which is kept as `NAME.spare` for its space.
/// So a full filesystem cannot prevent the change that would make room. Since the spare holds old
/// contents, use [`replace`](crate::replace) for secrets.
#[derive(Debug)]
pub struct Staged {
    path: PathBuf,
    new: PathBuf,
    len: u64,
}

impl Staged {
    /// Does all of the work that can run out of space, and leaves `path` as it is.
    pub fn write(path: &Path, contents: &[u8]) -> Result<Self, Error> {
        let staged =
            Self { path: path.to_owned(), new: next_version(path), len: contents.len() as u64 };
        if is_plain_file(&staged.spare()) {
            // Without the spare, a new file is made.
            let _ = renameat_with(CWD, staged.spare(), CWD, &staged.new, RenameFlags::NOREPLACE);
        }
        let write = |mut file: File| {
            file.write_all(contents)?;
            file.set_len(staged.len)?;
            file.sync_all()
        };
        private_file().open(&staged.new).and_then(write).map_err(failed("write", &staged.new))?;
        Ok(staged)
    }

    fn spare(&self) -> PathBuf {
        self.path.with_added_extension("spare")
    }

    /// Replaces the file in one step. After an error it is as before, as far as the disk allows.
    pub fn commit(self) -> Result<(), Error> {
        let folder = Folder::of(&self.path)?;
        let exchange = || renameat_with(CWD, &self.new, CWD, &self.path, RenameFlags::EXCHANGE);
        let is_exchanged = is_plain_file(&self.path) && exchange().is_ok();
        if !is_exchanged {
            fs::rename(&self.new, &self.path).map_err(failed("replace", &self.path))?;
        }
        folder.sync().inspect_err(|_| {
            if !is_exchanged || exchange().is_err() {
                tracing::error!("a refused change may remain in {:?}", self.path);
            }
        })
    }
}

impl Drop for Staged {
    /// Prepares the spare. If that fails, the next version is merely written as any file is.
    fn drop(&mut self) {
        let _ = match is_plain_file(&self.new) {
            true => fs::rename(&self.new, self.spare()),
            false => fs::remove_file(&self.new),
        };
        if let Ok(spare) = private_file().open(self.spare()) {
            let _ = fallocate(spare, FallocateFlags::KEEP_SIZE, 0, self.len + SPARE_BYTES);
        }
    }
}

/// Whether `path` is a regular file with no other name, which could be an operator's backup.
fn is_plain_file(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|file| file.is_file() && file.nlink() == 1)
}
