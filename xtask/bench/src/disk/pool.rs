//! The product with a pool in a file, set up as the page "Your first VM" says.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rig::{Daemon, cpu};
use tempfile::TempDir;

use super::load::Disk;
use crate::Bench;
use crate::blk::backend::Backend;

pub(super) struct Pool<'a> {
    bench: &'a Bench,
    backend: Backend,
    dir: TempDir,
    volumes: usize,
}

impl<'a> Pool<'a> {
    /// An empty pool, whose daemon has the back end's CPU.
    pub(super) fn new(bench: &'a Bench) -> Result<Self> {
        Self::on_cpus(bench, &[bench.backend_cpu])
    }

    /// An empty pool, whose daemon and commands may use all of `cpus`.
    pub(super) fn on_cpus(bench: &'a Bench, cpus: &[usize]) -> Result<Self> {
        let (dir, mut daemon, cpus) =
            (rig::disk_dir()?, Daemon::new(&bench.daemon)?, cpus.to_vec());
        daemon.configure(move |command| cpu::confine_to(command, &cpus));
        daemon.run(&format!(
            "cores = [{}]
             bdev.store = {{ kind = 'file', path = '{}', size = '100GiB' }}
             pool.main = {{ base = 'store' }}",
            bench.backend_cpu,
            dir.path().join("pool.raw").display()
        ))?;
        Ok(Self { bench, backend: Backend::of(daemon), dir, volumes: 0 })
    }

    /// A pool with the raw `image` as its snapshot `base`.
    pub(super) fn with_base(bench: &'a Bench, image: &Path) -> Result<Self> {
        let pool = Self::new(bench)?;
        pool.import_base(image).map(|()| pool)
    }

    /// Imports the raw `image` as the snapshot `base`.
    pub(super) fn import_base(&self, image: &Path) -> Result<()> {
        self.run(&format!("image import {} base --format raw --snapshot", image.display()))
            .map(drop)
    }

    pub(super) fn backend(&self) -> &Backend {
        &self.backend
    }

    /// The daemon, for a benchmark that restarts it. The pool's file lasts as long as the directory.
    pub(super) fn into_daemon(self) -> Result<(Daemon, TempDir)> {
        Ok((self.backend.into_daemon()?, self.dir))
    }

    pub(super) fn file(&self) -> PathBuf {
        self.dir.path().join("pool.raw")
    }

    /// Runs a command of the product, whose `line` is split at spaces.
    pub(super) fn run(&self, line: &str) -> Result<String> {
        self.backend.awake(|| self.backend.daemon()?.cli(line.split(' ')))
    }

    /// Serves a new thin volume, and returns its name.
    pub(super) fn add_volume(&mut self, size: usize) -> Result<String> {
        let name = self.next_name();
        self.run(&format!("create lvol {name} --pool main --size {size}"))?;
        self.serve(name)
    }

    /// Serves a new clone of the snapshot `base`, and returns its name.
    pub(super) fn add_clone(&mut self) -> Result<String> {
        let name = self.next_name();
        self.run(&format!("lvol clone base {name}"))?;
        self.serve(name)
    }

    fn next_name(&mut self) -> String {
        self.volumes += 1;
        format!("v{}", self.volumes)
    }

    fn serve(&mut self, name: String) -> Result<String> {
        self.run(&format!("create blk {name} --bdev {name} --socket {name}.sock"))?;
        self.backend.socket = self.backend.daemon()?.path(format!("{name}.sock"));
        Ok(name)
    }

    /// The volume that was added last.
    pub(super) fn disk(&self) -> Disk<'_> {
        Disk { bench: self.bench, backend: &self.backend, dir: self.dir.path() }
    }

    /// The pool's `used`, as `status` has it.
    pub(super) fn used(&self) -> Result<usize> {
        let status: serde_json::Value = self.run("status --json")?.parse()?;
        let used = status["pool"]["main"]["used"].as_u64();
        Ok(used.context("`status` does not say how much of the pool is used")?.try_into()?)
    }

    /// The bytes that the pool's file takes of the host's filesystem.
    pub(super) fn allocated(&self) -> Result<usize> {
        allocated(&self.file())
    }
}

/// The bytes that `file` takes of its filesystem.
pub(super) fn allocated(file: &Path) -> Result<usize> {
    const STAT_BLOCK: u64 = 512;
    Ok((fs::metadata(file)?.blocks() * STAT_BLOCK).try_into()?)
}
