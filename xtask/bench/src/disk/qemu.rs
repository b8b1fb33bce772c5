//! The peers from QEMU 10, in their best configurations, and the images that both sides start from.

use std::cell::Cell;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use rig::{Process, QemuUtils, WAIT_TIMEOUT};
use tempfile::TempDir;

use super::load::Disk;
use crate::Bench;
use crate::blk::backend::Backend;

/// The peer's name in the report.
pub(super) const QCOW2: &str = "qemu-storage-daemon, qcow2";

/// The ways to reach a file through the page cache. Neither is the faster for every load.
pub(super) const BUFFERED: [&str; 2] = ["aio=io_uring", "aio=threads"];
pub(super) const DIRECT: &str = "aio=native,cache.direct=on";

/// A subcluster is then 4 KiB, so that a first write copies nothing.
const SUBCLUSTERS: &str = "extended_l2=on,cluster_size=128k";

/// This covers an image of 256 GiB.
const L2_CACHE: usize = 32 << 20;

const STORAGE_DAEMON: &str = "qemu-storage-daemon";

/// QEMU's programs, and a directory on a disk for their files.
pub(super) struct Qemu<'a> {
    bench: &'a Bench,
    utils: QemuUtils,
    dir: TempDir,
    files: Cell<usize>,
}

/// qemu-storage-daemon, serving one file.
pub(super) struct Served<'a> {
    bench: &'a Bench,
    backend: Backend,
    pub(super) file: PathBuf,
}

impl Served<'_> {
    pub(super) fn disk(&self) -> Disk<'_> {
        Disk { bench: self.bench, backend: &self.backend, dir: &self.file }
    }
}

impl<'a> Qemu<'a> {
    pub(super) fn new(bench: &'a Bench) -> Result<Self> {
        Ok(Self { bench, utils: QemuUtils::fetch()?, dir: rig::disk_dir()?, files: Cell::new(0) })
    }

    /// A path in the directory that nothing has used yet.
    pub(super) fn new_path(&self) -> PathBuf {
        self.dir.path().join(self.files.replace(self.files.get() + 1).to_string())
    }

    /// qemu-img with the arguments in `line`, which is split at spaces.
    pub(super) fn img(&self, line: &str) -> Command {
        let mut command = self.utils.command("qemu-img");
        command.args(line.split_whitespace());
        command
    }

    /// Makes a raw image of `len` bytes, with holes between the ranges of `data`. The data is copies
    /// of a real program, so it compresses as an operating system's files do.
    pub(super) fn raw_image(
        &self,
        len: usize,
        data: impl IntoIterator<Item = Range<usize>>,
    ) -> Result<PathBuf> {
        let program = fs::read(self.utils.command(STORAGE_DAEMON).get_program())?;
        let path = self.new_path();
        let file = File::create(&path)?;
        file.set_len(len as u64)?;
        for Range { mut start, end } in data {
            while start < end {
                let rest = &program[start % program.len()..];
                let piece = &rest[..rest.len().min(end - start)];
                file.write_all_at(piece, start as u64)?;
                start += piece.len();
            }
        }
        Ok(path)
    }

    /// Converts the raw `image` to qcow2, with more `options` for qemu-img.
    pub(super) fn to_qcow2(&self, image: &Path, options: &str) -> Result<PathBuf> {
        let path = self.new_path();
        let mut convert = self.img(&format!("convert -f raw -O qcow2 {options}"));
        convert.args([image, &path]);
        Process::stdout_of(convert, 10 * WAIT_TIMEOUT).map(|_| path)
    }

    /// Serves a new sparse file of `len` bytes, which it reaches as `access` says.
    pub(super) fn serve_raw(&self, len: usize, access: &str) -> Result<Served<'a>> {
        let file = self.new_path();
        File::create(&file)?.set_len(len as u64)?;
        self.serve(&file_node("", &file, access), file)
    }

    /// Serves a new qcow2 image of `len` bytes, which is an overlay if it has a raw `base`.
    pub(super) fn serve_qcow2(
        &self,
        len: usize,
        base: Option<&Path>,
        access: &str,
    ) -> Result<Served<'a>> {
        let file = self.new_path();
        let mut create = self.img(&format!("create -f qcow2 -o {SUBCLUSTERS}"));
        let mut node =
            format!("driver=qcow2,l2-cache-size={L2_CACHE},{}", file_node("file.", &file, access));
        if let Some(base) = base {
            create.args(["-F", "raw", "-b"]).arg(base);
            node += &format!(",backing.driver=raw,{}", file_node("backing.file.", base, access));
        }
        create.arg(&file).arg(len.to_string());
        Process::stdout_of(create, WAIT_TIMEOUT)?;
        self.serve(&node, file)
    }

    fn serve(&self, node: &str, file: PathBuf) -> Result<Served<'a>> {
        let (command, node) = (self.utils.command(STORAGE_DAEMON), format!("{node},discard=unmap"));
        let backend = Backend::storage_daemon_from(self.bench, command, &node)?;
        Ok(Served { bench: self.bench, backend, file })
    }
}

/// The `--blockdev` options for `file`, each with `prefix` before it.
fn file_node(prefix: &str, file: &Path, access: &str) -> String {
    let filename = format!("filename={}", file.display());
    let options = ["driver=file", &filename].into_iter().chain(access.split(','));
    Vec::from_iter(options.map(|option| format!("{prefix}{option}"))).join(",")
}
