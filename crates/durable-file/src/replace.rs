//! Making, replacing and removing a file in one durable step.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

use crate::{Error, failed};

/// What [`publish`] does with a file that already has the final name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Existing {
    /// The existing file is replaced.
    Replace,
    /// The existing file stays, and the error is [`io::ErrorKind::AlreadyExists`].
    Keep,
}

/// Gives `path` these contents, whether it exists or not.
pub fn replace(path: &Path, contents: &[u8]) -> Result<(), Error> {
    write(path, contents, Existing::Replace)
}

/// Makes `path` with these contents, or fails with [`io::ErrorKind::AlreadyExists`].
pub fn create(path: &Path, contents: &[u8]) -> Result<(), Error> {
    write(path, contents, Existing::Keep)
}

fn write(path: &Path, contents: &[u8], existing: Existing) -> Result<(), Error> {
    let new = next_version(path);
    // What a crash left may have other permissions, or be a second name of `path`.
    let _ = fs::remove_file(&new);
    let mut file = private_file().create_new(true).open(&new).map_err(failed("write", &new))?;
    let written = file.write_all(contents).map_err(failed("write", &new));
    // A partial file would only take the space that ran out.
    written
        .and_then(|()| publish(&file, &new, path, existing))
        .inspect_err(|_| drop(fs::remove_file(&new)))
}

/// Syncs `file`, which is named `from`, renames it to `to`, and syncs the folder of `to`.
pub fn publish(file: &File, from: &Path, to: &Path, existing: Existing) -> Result<(), Error> {
    file.sync_all().map_err(failed("write", from))?;
    // The folder is opened first, so that a lack of descriptors leaves the old file in place.
    let folder = Folder::of(to)?;
    match existing {
        Existing::Replace => fs::rename(from, to).map_err(failed("replace", to))?,
        Existing::Keep => rename_if_absent(from, to).map_err(failed("create", to))?,
    }
    folder.sync()
}

fn rename_if_absent(from: &Path, to: &Path) -> io::Result<()> {
    match renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
        // NFS and some FUSE filesystems take no flags.
        Err(Errno::INVAL | Errno::NOSYS) => {
            fs::hard_link(from, to).map(|()| drop(fs::remove_file(from)))
        }
        renamed => Ok(renamed?),
    }
}

/// Removes `path`, if it exists, so that no power cut brings it back.
pub fn remove(path: &Path) -> Result<(), Error> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(failed("remove", path)(error)),
        _ => sync_parent(path),
    }
}

/// Makes a folder and its missing ancestors, so that no power cut loses the files in it.
pub fn create_folder(path: &Path) -> Result<(), Error> {
    let is_missing = |folder: &&Path| !folder.as_os_str().is_empty() && !folder.exists();
    let missing: Vec<_> = path.ancestors().take_while(is_missing).collect();
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(failed("create", path))?;
    missing.into_iter().try_for_each(sync_parent)
}

/// Syncs the folder that holds `path`, which makes the name durable.
pub fn sync_parent(path: &Path) -> Result<(), Error> {
    Folder::of(path)?.sync()
}

/// The open folder that holds a file.
pub(crate) struct Folder<'a>(File, &'a Path);

impl<'a> Folder<'a> {
    pub(crate) fn of(path: &'a Path) -> Result<Self, Error> {
        let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
        let parent = parent.unwrap_or(Path::new("."));
        Ok(Self(File::open(parent).map_err(failed("sync", parent))?, parent))
    }

    pub(crate) fn sync(&self) -> Result<(), Error> {
        self.0.sync_all().map_err(failed("sync", self.1))
    }
}

pub(crate) fn next_version(path: &Path) -> PathBuf {
    path.with_added_extension("new")
}

pub(crate) fn private_file() -> OpenOptions {
    let mut options = File::options();
    options.write(true).create(true).mode(0o600);
    options
}
