//! Unpacks Debian's packages without installing them, and without root.
//!
//! What is unpacked never depends on what is installed, which may change while the cache lasts.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::{Process, program};

const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(30 * 60);

const LIBRARIES: [&str; 2] = ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"];

/// The folders of the libraries that were unpacked in `root`, or for `/` are installed.
pub(crate) fn library_folders(root: &Path) -> [PathBuf; 2] {
    LIBRARIES.map(|folder| root.join(folder))
}

/// An `LD_LIBRARY_PATH` that looks in these roots, in order.
pub(crate) fn library_path(roots: &[&Path]) -> OsString {
    let folders = roots.iter().flat_map(|root| library_folders(root));
    Vec::from_iter(folders.map(OsString::from)).join(OsStr::new(":"))
}

/// An installed program, set to print output that can be parsed.
pub(super) fn tool(
    name: &str,
    args: impl IntoIterator<Item = impl AsRef<OsStr>>,
) -> Result<Command> {
    let mut command = Command::new(program(name)?);
    command.args(args).env("LC_ALL", "C");
    Ok(command)
}

pub(super) fn run(command: Command) -> Result<String> {
    Process::stdout_of(command, DOWNLOAD_TIMEOUT)
}

/// apt with package lists of its own: fresh ones, which include backports. The
/// system's lists and sources are left alone.
pub(crate) struct Apt {
    state: TempDir,
    backports: String,
}

impl Apt {
    pub(crate) fn update() -> Result<Self> {
        let release = fs::read_to_string("/etc/os-release")?;
        let codename = release.lines().find_map(|line| line.strip_prefix("VERSION_CODENAME="));
        let codename = codename.context("/etc/os-release names no Debian release")?;
        let format = ["indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)"];
        let sources = run(tool("apt-get", format)?)?;
        let mirror_of = |suite: &str| {
            sources.lines().find_map(|line| line.strip_prefix(suite)?.strip_prefix(' '))
        };
        let mirror = mirror_of(codename).context("apt's sources name no Debian mirror")?;

        let apt = Self { state: TempDir::new()?, backports: format!("{codename}-backports") };
        let list = [codename, &apt.backports].map(|suite| format!("deb {mirror} {suite} main\n"));
        fs::write(apt.state.path().join("sources.list"), list.concat())?;
        fs::create_dir_all(apt.state.path().join("lists/partial"))?;
        run(apt.command("apt-get", ["update"])?)?;
        Ok(apt)
    }

    fn command<'a>(&self, name: &str, args: impl IntoIterator<Item = &'a str>) -> Result<Command> {
        let state = self.state.path().display();
        let options = [
            format!("-oDir::Etc::sourcelist={state}/sources.list"),
            "-oDir::Etc::sourceparts=-".into(),
            format!("-oDir::State::lists={state}/lists"),
            format!("-oDir::Cache={state}"),
            "-oDir::State::status=/dev/null".into(),
            "-oAcquire::Retries=3".into(),
        ];
        let mut command = tool(name, options)?;
        command.args(args);
        Ok(command)
    }

    /// The package that the metapackage `name` stands for today.
    pub(super) fn resolve(&self, name: &str) -> Result<String> {
        let relations = run(self.command("apt-cache", ["depends", name])?)?;
        let first = relations.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
        Ok(first.with_context(|| format!("{name} depends on nothing"))?.to_owned())
    }

    /// `names` from backports, and whatever they need.
    pub(crate) fn backports_closure(&self, names: &[&str]) -> Result<Vec<String>> {
        self.closure(names, &["--target-release", &self.backports])
    }

    /// `names` and whatever they need, each with its version. What apt itself needs is left out:
    /// that is always installed, and the C library has to be the dynamic linker's own.
    pub(crate) fn closure(&self, names: &[&str], options: &[&str]) -> Result<Vec<String>> {
        let (mut packages, base) = (self.needs(names, options)?, self.needs(&["apt"], &[])?);
        packages.retain(|package| !base.contains(package));
        Ok(packages)
    }

    /// Unpacks packages, with only the libraries among what they need.
    pub(crate) fn with_libraries(&self, names: &[&str]) -> Result<Vec<String>> {
        let mut packages = self.closure(names, &[])?;
        packages.retain(|pinned| {
            let name = pinned.split('=').next().unwrap_or_default();
            let is_library = name.starts_with("lib") && !name.ends_with("-dev");
            is_library || names.contains(&name)
        });
        Ok(packages)
    }

    fn needs(&self, names: &[&str], options: &[&str]) -> Result<Vec<String>> {
        let simulate = ["install", "--simulate", "--no-install-recommends"];
        let mut command = self.command("apt-get", simulate)?;
        command.args(options).args(names);
        // A line reads `Inst NAME (VERSION ORIGIN [ARCH])`.
        let pin = |line: &str| {
            let name = line.strip_prefix("Inst ")?.split(' ').next()?;
            let version = line.split_once('(')?.1.split(' ').next()?;
            Some(format!("{name}={version}"))
        };
        Ok(run(command)?.lines().filter_map(pin).collect())
    }

    pub(crate) fn unpack(&self, packages: &[String], root: &Path) -> Result<()> {
        let downloads = TempDir::new()?;
        let mut download = self.command("apt-get", ["download"])?;
        download.args(packages).current_dir(&downloads);
        run(download)?;
        for package in fs::read_dir(&downloads)? {
            run(tool("dpkg-deb", [Path::new("--extract"), &package?.path(), root])?)?;
        }
        Ok(())
    }
}
