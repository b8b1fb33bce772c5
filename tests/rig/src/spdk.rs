//! SPDK's own client, `spdk-rpc`, from PyPI.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail};

use crate::guest::cache;
use crate::{Process, WAIT_TIMEOUT, program};

const CACHE_ENTRY: &str = "spdk-26.9";
const REQUIREMENT: &str =
    "spdk==26.9 --hash=sha256:42037d98845c82e9317bc8b3c7521af3eb785e44cb5baf13c40a103d5df04f49";

/// One `spdk-rpc --server`, which runs a command line at a time without starting Python for each.
pub struct SpdkClient {
    stream: BufReader<UnixStream>,
    _process: Process,
}

impl SpdkClient {
    /// Downloads it, unless the cache has it.
    pub fn fetch() -> Result<()> {
        cache::fill(CACHE_ENTRY, |root| {
            let list = root.join("requirements.txt");
            fs::write(&list, REQUIREMENT)?;
            let mut pip = Command::new(program("pip")?);
            pip.args(["install", "--no-deps", "--require-hashes", "--requirement"]).arg(list);
            pip.arg("--target").arg(root);
            Process::stdout_of(pip, 5 * WAIT_TIMEOUT).map(drop)
        })
    }

    /// Starts it in `dir`, where the paths in its commands then start.
    pub fn start(dir: &Path) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(2 * WAIT_TIMEOUT))?;
        let mut command = Command::new(program("python3")?);
        command.args(["-m", "spdk.spdk_rpc", "--server"]).current_dir(dir);
        command.env("PYTHONPATH", cache::find(CACHE_ENTRY)?);
        command.stdin(OwnedFd::from(theirs.try_clone()?)).stdout(OwnedFd::from(theirs));
        Ok(Self { stream: BufReader::new(ours), _process: Process::spawn(command)? })
    }

    /// Runs a command line on `socket`. Returns what it printed, as an error if it failed.
    pub fn run(&mut self, socket: &Path, line: &str) -> Result<Result<String, String>> {
        writeln!(self.stream.get_mut(), "-s '{}' {line}", socket.display())?;
        let mut printed = String::new();
        for next in (&mut self.stream).lines() {
            match next.context("waiting for SPDK's client")?.as_str() {
                "**STATUS=0" => return Ok(Ok(printed)),
                "**STATUS=1" => return Ok(Err(printed)),
                other => printed.extend([other, "\n"]),
            }
        }
        bail!("SPDK's client ended, after:\n{printed}")
    }
}
