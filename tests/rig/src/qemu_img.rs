//! The real qemu-img, for LUKS volumes.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::{Process, WAIT_TIMEOUT, program, wait_until};

/// qemu-img, in a directory where its arguments' files are.
pub struct QemuImg {
    binary: PathBuf,
    dir: PathBuf,
}

impl QemuImg {
    /// Fails if it is not installed.
    pub fn new(dir: &Path) -> Result<Self> {
        Ok(Self { binary: program("qemu-img")?, dir: dir.to_owned() })
    }

    /// Runs a command that must succeed, and returns its output. `line` is split at spaces.
    pub fn run(&self, line: &str) -> Result<String> {
        wait_until("qemu-img to time its key derivation", WAIT_TIMEOUT, || {
            let mut command = Command::new(&self.binary);
            command.args(line.split_whitespace()).current_dir(&self.dir);
            match Process::stdout_of(command, WAIT_TIMEOUT) {
                // qemu-img gives up if its first measurement ends within one tick of the kernel's
                // clock.
                Err(error) if format!("{error:#}").contains("accurate CPU usage") => Ok(None),
                result => result.map(Some),
            }
        })
    }
}
