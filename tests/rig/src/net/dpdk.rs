//! Debian's DPDK and Open vSwitch. They are unpacked and not installed, as that would start services.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::guest::debian::{Apt, library_folders, library_path};
use crate::guest::{Guest, cache};
use crate::{Process, WAIT_TIMEOUT};

const CACHE_ENTRY: &str = "dpdk";
const PACKAGES: [&str; 5] = [
    "dpdk-dev",
    "ibverbs-providers",
    "openvswitch-common",
    "openvswitch-switch",
    "openvswitch-switch-dpdk",
];

const PROGRAMS: [&str; 3] = ["usr/bin", "usr/sbin", "usr/lib/openvswitch-switch-dpdk"];

/// DPDK finds its drivers only where they are installed. No driver of real hardware is among these.
const DRIVERS: [&str; 3] = ["mempool_ring", "net_virtio", "net_vhost"];

/// The unpacked packages.
#[derive(Clone, Debug)]
pub struct Dpdk {
    root: PathBuf,
}

impl Dpdk {
    /// Downloads them, unless the cache has them.
    pub fn fetch() -> Result<Self> {
        cache::fill_with_libraries(CACHE_ENTRY, |root| {
            let apt = Apt::update()?;
            apt.unpack(&apt.with_libraries(&PACKAGES)?, root)
        })?;
        Self::find()
    }

    /// Finds them in the cache.
    pub fn find() -> Result<Self> {
        cache::find(CACHE_ENTRY).map(|root| Self { root })
    }

    /// The installed libraries come first, or DPDK would load two copies of a driver.
    fn roots(&self) -> [&Path; 2] {
        [Path::new("/"), &self.root]
    }

    /// An `LD_PRELOAD` with these drivers.
    fn preload(&self, drivers: &[&str]) -> Result<String> {
        let folders = self.roots().into_iter().flat_map(library_folders);
        let files = folders.flat_map(|folder| folder.read_dir().into_iter().flatten().flatten());
        let names: Vec<_> = files.filter_map(|file| file.file_name().into_string().ok()).collect();
        let soname = |driver: &&str| {
            let start = format!("librte_{driver}.so.");
            let found = names.iter().filter(|name| name.starts_with(&start)).min().cloned();
            found.with_context(|| format!("DPDK's {driver} is missing; run `cargo xtask setup`"))
        };
        Ok(drivers.iter().map(soname).collect::<Result<Vec<_>>>()?.join(":"))
    }

    /// One of their programs, which keeps whatever state it has in `dir`.
    pub fn command(&self, program: &str, dir: &Path) -> Result<Command> {
        let path = PROGRAMS
            .iter()
            .map(|place| self.root.join(place).join(program))
            .find(|path| path.exists());
        // Line by line, so that what it has said can be read from a file.
        let mut command = Command::new(crate::program("stdbuf")?);
        command.arg("-oL").arg(path.with_context(|| format!("{program} was not unpacked"))?);
        command.env("LD_LIBRARY_PATH", library_path(&self.roots()));
        command.env("OVS_PKGDATADIR", self.root.join("usr/share/openvswitch"));
        for name in ["RUNTIME_DIRECTORY", "OVS_RUNDIR", "OVS_DBDIR", "OVS_LOGDIR", "OVS_SYSCONFDIR"]
        {
            command.env(name, dir);
        }
        if program.contains("dpdk") {
            command.env("LD_PRELOAD", self.preload(&DRIVERS)?);
        }
        Ok(command)
    }

    /// Gives `guest` a `testpmd` that has these `drivers`, such as `net_e1000`, and no others.
    pub fn carry_testpmd(&self, guest: &mut Guest, drivers: &[&str]) -> Result<()> {
        let (program, preload) = (self.root.join("usr/bin/dpdk-testpmd"), self.preload(drivers)?);
        // This has the dynamic linker list what it would load, as ldd does.
        let mut trace = Command::new(&program);
        trace.env("LD_TRACE_LOADED_OBJECTS", "1").env("LD_PRELOAD", &preload);
        trace.env("LD_LIBRARY_PATH", library_path(&self.roots()));
        for line in Process::stdout_of(trace, WAIT_TIMEOUT)?.lines() {
            if let [name, "=>", path, _] = line.split_whitespace().collect::<Vec<_>>()[..] {
                guest.file(&format!("dpdk/{name}"), std::fs::read(path)?);
            }
        }
        let script = "#!/bin/sh\nLD_LIBRARY_PATH=/dpdk LD_PRELOAD=@ exec /dpdk/testpmd \"$@\"\n";
        guest.file("usr/local/bin/testpmd", script.replacen('@', &preload, 1));
        guest.file("dpdk/testpmd", std::fs::read(program)?);
        Ok(())
    }

    /// The options that keep DPDK from devices and from other processes, with `mib` MiB of memory.
    pub fn eal_options(mib: usize, huge_pages: bool) -> Vec<String> {
        let memory =
            if huge_pages { "--in-memory --single-file-segments" } else { "--no-huge --no-shconf" };
        format!("--no-pci --no-telemetry {memory} -m {mib}").split(' ').map(Into::into).collect()
    }
}
