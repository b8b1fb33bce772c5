//! A file whose filesystem a test can make hang, with no privilege.

use std::fs::File;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::remote::NbdServer;
use crate::{Process, WAIT_TIMEOUT, program, scratch_dir, wait_until};

/// A blank file on FUSE, in a mount namespace of its own, which others reach through `/proc`.
#[derive(Debug)]
pub struct FuseFile {
    filesystem: Process,
    _server: NbdServer,
    dir: TempDir,
}

impl FuseFile {
    /// Makes a file of `bytes`. Fails where `/dev/fuse` cannot be used, as in many containers.
    pub fn new(bytes: u64) -> Result<Self> {
        File::options().read(true).write(true).open("/dev/fuse").context("opening /dev/fuse")?;
        let dir = scratch_dir()?;
        let (socket, mount_point) = (dir.path().join("nbd"), dir.path().join("mount"));
        let server = NbdServer::nbdkit(&socket, ["memory", &bytes.to_string()])?;
        std::fs::create_dir(&mount_point)?;
        let mut command = Command::new(program("unshare")?);
        command.args(["--user", "--map-root-user", "--mount"]).arg(program("nbdfuse")?);
        command.arg(mount_point.join("disk")).arg("--unix").arg(socket);
        let mut file = Self { filesystem: Process::spawn(command)?, _server: server, dir };
        wait_until("a FUSE mount in a user namespace", WAIT_TIMEOUT, || {
            ensure!(file.filesystem.exit_status()?.is_none(), "FUSE cannot be mounted");
            Ok(file.path().exists().then_some(()))
        })?;
        Ok(file)
    }

    /// The file's path.
    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/root{}/mount/disk", self.filesystem.pid(), self.dir.path().display())
            .into()
    }

    /// Makes the filesystem hang, or go on.
    pub fn set_frozen(&mut self, is_frozen: bool) -> Result<()> {
        self.filesystem.set_frozen(is_frozen)
    }
}
