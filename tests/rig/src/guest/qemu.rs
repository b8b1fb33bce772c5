//! The two QEMUs: on Debian 12, version 7.2 from the system and 10 from backports.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::cache;
use super::debian::{Apt, library_folders, library_path, run};
use crate::program;

const PROGRAM: &str = "qemu-system-x86_64";
const CACHE_ENTRY: &str = "qemu-backports";
const PACKAGES: [&str; 4] =
    ["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios"];

/// A QEMU for x86-64 machines.
#[derive(Clone, Debug)]
pub struct Qemu {
    program: PathBuf,
    /// Where its packages were unpacked, if it is not installed.
    root: Option<PathBuf>,
    version: (u32, u32),
}

impl Qemu {
    /// The installed QEMU.
    pub fn system() -> Result<Self> {
        Self::probe(program(PROGRAM)?, None)
    }

    /// The newer QEMU from Debian's backports.
    pub fn backports() -> Result<Self> {
        Self::unpacked_in(&cache::find(CACHE_ENTRY)?)
    }

    pub(super) fn fetch_backports() -> Result<()> {
        cache::fill_with_libraries(CACHE_ENTRY, |root| {
            let apt = Apt::update()?;
            apt.unpack(&apt.backports_closure(&PACKAGES)?, root)?;
            let (major, minor) = Self::unpacked_in(root)?.version;
            ensure!(major >= 10, "backports has QEMU {major}.{minor}, not 10 or later");
            Ok(())
        })
    }

    fn unpacked_in(root: &Path) -> Result<Self> {
        Self::probe(root.join("usr/bin").join(PROGRAM), Some(root.to_owned()))
    }

    fn probe(program: PathBuf, root: Option<PathBuf>) -> Result<Self> {
        let mut qemu = Self { program, root, version: (0, 0) };
        let mut command = qemu.command();
        command.arg("--version");
        let banner = run(command)?;
        qemu.version = parse_version(&banner).with_context(|| format!("no version in {banner}"))?;
        Ok(qemu)
    }

    /// The major and minor version.
    pub fn version(&self) -> (u32, u32) {
        self.version
    }

    /// The `-chardev socket` option that reconnects soon after a back end dies.
    pub fn reconnect_option(&self) -> &'static str {
        if self.version >= (9, 2) { "reconnect-ms=200" } else { "reconnect=1" }
    }

    /// An emulated machine with no devices and no display, which exits instead of rebooting.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        if let Some(root) = &self.root {
            let [libraries, _] = library_folders(root);
            command.env("QEMU_MODULE_DIR", libraries.join("qemu"));
            command.env("LD_LIBRARY_PATH", library_path(&[root]));
            for firmware in ["usr/share/qemu", "usr/share/seabios"] {
                command.arg("-L").arg(root.join(firmware));
            }
        }
        command.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"]);
        // With a thread for each vCPU, QEMU 10 can abort in `iotlb_to_section` when one of them
        // changes the memory map under another.
        command.args(["-accel", "tcg,thread=single"]);
        command
    }

    /// The arguments for `mib` MiB of RAM that a vhost-user back end can map.
    pub fn shared_memory(mib: u32) -> [String; 6] {
        let backend = format!("memory-backend-memfd,id=ram,size={mib}M,share=on");
        ["-m", &mib.to_string(), "-object", &backend, "-machine", "memory-backend=ram"]
            .map(String::from)
    }
}

fn parse_version(banner: &str) -> Option<(u32, u32)> {
    let mut numbers = banner.split_once("version ")?.1.split('.');
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}
