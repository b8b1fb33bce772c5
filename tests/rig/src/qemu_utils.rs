//! qemu-storage-daemon and qemu-img of QEMU 10 or later, from Debian's backports.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::guest::cache;
use crate::guest::debian::{Apt, library_path};
use crate::{Process, WAIT_TIMEOUT};

const CACHE_ENTRY: &str = "qemu-utils-backports";

/// The programs, which are unpacked in the user's cache and not installed.
#[derive(Clone, Debug)]
pub struct QemuUtils {
    root: PathBuf,
}

impl QemuUtils {
    /// Downloads them, unless the cache has them. Only the benchmarks need them.
    pub fn fetch() -> Result<Self> {
        cache::fill_with_libraries(CACHE_ENTRY, |root| {
            let apt = Apt::update()?;
            apt.unpack(&apt.backports_closure(&["qemu-utils"])?, root)?;
            let version = Self { root: root.to_owned() }.version()?;
            let major = version.split('.').next().and_then(|it| it.parse::<u32>().ok());
            ensure!(major >= Some(10), "backports has QEMU {version}, not 10 or later");
            Ok(())
        })?;
        Self::find()
    }

    /// Fails if they have not been fetched.
    pub fn find() -> Result<Self> {
        Ok(Self { root: cache::find(CACHE_ENTRY)? })
    }

    /// A command that runs the program `name`.
    pub fn command(&self, name: &str) -> Command {
        let mut command = Command::new(self.root.join("usr/bin").join(name));
        command.env("LD_LIBRARY_PATH", library_path(&[&self.root]));
        command
    }

    /// QEMU's version, such as `10.0.2`.
    pub fn version(&self) -> Result<String> {
        let mut command = self.command("qemu-storage-daemon");
        command.arg("--version");
        let banner = Process::stdout_of(command, WAIT_TIMEOUT)?;
        let version = banner.split_whitespace().skip_while(|&word| word != "version").nth(1);
        Ok(version.with_context(|| format!("no version in {banner}"))?.to_owned())
    }
}
