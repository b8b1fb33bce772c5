//! The real cryptsetup, working on files. That needs neither root nor the device mapper.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::{Process, WAIT_TIMEOUT, program};

/// cryptsetup, in a directory where its arguments' files are.
pub struct Cryptsetup {
    binary: PathBuf,
    dir: PathBuf,
}

impl Cryptsetup {
    /// Options for a keyslot that opens at once.
    pub const PBKDF2: &str = "--pbkdf pbkdf2 --pbkdf-force-iterations 1000";

    /// Where the data starts in a volume that [`format`](Self::format) made.
    pub const DATA_OFFSET: usize = 2 << 20;

    /// Fails if it is not installed.
    pub fn new(dir: &Path) -> Result<Self> {
        Ok(Self { binary: program("cryptsetup")?, dir: dir.to_owned() })
    }

    /// Runs a command that must succeed, and returns its output. `line` is split at spaces.
    pub fn run(&self, line: &str) -> Result<String> {
        let mut command = Command::new(&self.binary);
        command.args(["--batch-mode", "--disable-locks"]).args(line.split_whitespace());
        command.current_dir(&self.dir);
        Process::stdout_of(command, WAIT_TIMEOUT)
    }

    /// Makes `image` a new volume with `len` bytes of data. `options` name its key file and KDF.
    pub fn format(&self, image: &str, len: usize, options: &str) -> Result<()> {
        File::create(self.dir.join(image))?.set_len((Self::DATA_OFFSET + len) as u64)?;
        let offset = Self::DATA_OFFSET / 512;
        self.run(&format!("luksFormat {image} --offset {offset} {options}")).map(drop)
    }
}
