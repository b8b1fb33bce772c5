//! A guest's root file system, made of the host's own programs.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cpio::newc::{self, ModeFileType};

use super::debian::{run, tool};
use crate::program;

enum Entry {
    Directory,
    Symlink(&'static str),
    Bytes(Vec<u8>),
    HostFile(PathBuf),
}

/// Keyed by path, whose order puts a directory before what it holds, as the kernel needs.
pub(super) struct Initramfs(BTreeMap<PathBuf, Entry>);

impl Initramfs {
    /// Mount points, busybox, a shell and `cmp`.
    pub(super) fn new() -> Result<Self> {
        let mut fs = Self(BTreeMap::new());
        for name in ["dev", "proc", "sys", "tmp", "run", "mnt", "etc"] {
            fs.add(name, Entry::Directory);
        }
        for applet in run(tool("busybox", ["--list"])?)?.lines() {
            fs.add(format!("bin/{applet}"), Entry::Symlink("busybox"));
        }
        fs.add_program("busybox", "bin/busybox")?;
        // busybox's shell would prefer its own applets, such as mke2fs, to the real programs.
        fs.add_program("dash", "bin/sh")?;
        // busybox's makes two calls for each byte, which takes an emulator a second for each MiB.
        fs.add_program("cmp", "bin/cmp")?;
        Ok(fs)
    }

    fn add(&mut self, path: impl AsRef<Path>, entry: Entry) {
        let path = path.as_ref().strip_prefix("/").unwrap_or(path.as_ref());
        for parent in path.ancestors().skip(1).filter(|parent| parent.file_name().is_some()) {
            self.0.entry(parent.to_owned()).or_insert(Entry::Directory);
        }
        self.0.insert(path.to_owned(), entry);
    }

    pub(super) fn add_file(&mut self, path: impl AsRef<Path>, bytes: impl Into<Vec<u8>>) {
        self.add(path, Entry::Bytes(bytes.into()));
    }

    /// Adds the installed program `name` as `path`, with its shared libraries.
    pub(super) fn add_program(&mut self, name: &str, path: impl AsRef<Path>) -> Result<()> {
        self.add_program_at(program(name)?, path)
    }

    pub(super) fn add_program_at(&mut self, source: PathBuf, path: impl AsRef<Path>) -> Result<()> {
        // ldd fails on a static program, and lists nothing, which is the right answer.
        let listing = tool("ldd", [&source])?.env_remove("LD_LIBRARY_PATH").output()?.stdout;
        let listing = String::from_utf8(listing)?;
        ensure!(!listing.contains("not found"), "{source:?} lacks a library:\n{listing}");
        for library in listing.split_whitespace().filter(|word| word.starts_with('/')) {
            self.add(library, Entry::HostFile(library.into()));
        }
        self.add(path, Entry::HostFile(source));
        Ok(())
    }

    /// Writes an uncompressed cpio archive: an emulated CPU copies faster than it inflates.
    pub(super) fn save(self, path: &Path) -> Result<()> {
        let mut archive = BufWriter::new(File::create(path)?);
        for (inode, (name, entry)) in (1..).zip(self.0) {
            let (kind, bytes) = match entry {
                Entry::Directory => (ModeFileType::Directory, Vec::new()),
                Entry::Symlink(target) => (ModeFileType::Symlink, target.into()),
                Entry::Bytes(bytes) => (ModeFileType::Regular, bytes),
                Entry::HostFile(source) => (ModeFileType::Regular, fs::read(source)?),
            };
            let name = name.to_str().context("a path is not UTF-8")?;
            let header = newc::Builder::new(name).ino(inode).mode(0o755).set_mode_file_type(kind);
            let mut writer = header.write(&mut archive, bytes.len().try_into()?);
            writer.write_all(&bytes)?;
            writer.finish()?;
        }
        Ok(newc::trailer(archive)?.flush()?)
    }
}
