//! A filesystem that a test can fill, with no privilege.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use crate::{Process, WAIT_TIMEOUT, program, scratch_dir, wait_until};

/// A small tmpfs in a mount namespace of its own, which others reach through `/proc`.
#[derive(Debug)]
pub struct SmallFilesystem {
    holder: Process,
    mount_point: TempDir,
}

impl SmallFilesystem {
    /// One with room for `bytes`.
    pub fn new(bytes: u64) -> Result<Self> {
        let mount_point = scratch_dir()?;
        let script =
            r#"mount -t tmpfs -o "size=$1" tmpfs "$2" && : >"$2/.mounted" && exec sleep 1d"#;
        let mut command = Command::new(program("unshare")?);
        command.args(["--user", "--map-root-user", "--mount", "sh", "-c", script, "sh"]);
        command.arg(bytes.to_string()).arg(mount_point.path());
        let mut filesystem = Self { holder: Process::spawn(command)?, mount_point };
        wait_until("a tmpfs in a user namespace", WAIT_TIMEOUT, || {
            ensure!(filesystem.holder.exit_status()?.is_none(), "it cannot be mounted");
            Ok(filesystem.path(".mounted").exists().then_some(()))
        })?;
        Ok(filesystem)
    }

    /// The path of a file in it.
    pub fn path(&self, name: &str) -> PathBuf {
        let mount_point = self.mount_point.path().display();
        format!("/proc/{}/root{mount_point}/{name}", self.holder.pid()).into()
    }

    /// Takes all of the free space.
    pub fn fill(&self) -> Result<()> {
        let mut filler = File::options().create(true).append(true).open(self.path(".filler"))?;
        while filler.write_all(&[1; 1 << 20]).is_ok() {}
        Ok(())
    }

    /// Gives back what [`fill`](Self::fill) took.
    pub fn free(&self) -> Result<()> {
        Ok(fs::remove_file(self.path(".filler"))?)
    }
}
