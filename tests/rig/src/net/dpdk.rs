//! Debian's DPDK and Open vSwitch. They are unpacked and not installed, as that would start services.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::guest::debian::Apt;
use crate::guest::{Guest, cache};
use crate::{PATIENCE, Process};

const CACHE_ENTRY: &str = "dpdk";
const PACKAGES: [&str; 4] =
    ["dpdk-dev", "openvswitch-common", "openvswitch-switch", "openvswitch-switch-dpdk"];

const LIBRARIES: &str = "usr/lib/x86_64-linux-gnu";
const PROGRAMS: [&str; 3] = ["usr/bin", "usr/sbin", "usr/lib/openvswitch-switch-dpdk"];

/// DPDK finds its drivers only where they are installed. No driver of real hardware is among these.
const DRIVERS: [&str; 3] =
    ["librte_mempool_ring.so.", "librte_net_virtio.so.", "librte_net_vhost.so."];

/// The unpacked packages.
#[derive(Clone, Debug)]
pub struct Dpdk {
    root: PathBuf,
}

impl Dpdk {
    /// Downloads them, unless the cache has them.
    pub fn fetch() -> Result<Self> {
        cache::fill(CACHE_ENTRY, |root| {
            let apt = Apt::update()?;
            let mut packages = apt.closure(&PACKAGES, &[])?;
            packages.retain(|pinned| {
                let name = pinned.split('=').next().unwrap_or_default();
                let is_library = name.starts_with("lib") && !name.ends_with("-dev");
                is_library || name == "ibverbs-providers" || PACKAGES.contains(&name)
            });
            apt.unpack(&packages, root)
        })?;
        Self::find()
    }

    /// Finds them in the cache.
    pub fn find() -> Result<Self> {
        cache::find(CACHE_ENTRY).map(|root| Self { root })
    }

    /// One of their programs, which keeps whatever state it has in `dir`.
    pub fn command(&self, program: &str, dir: &std::path::Path) -> Result<Command> {
        let path = PROGRAMS
            .iter()
            .map(|place| self.root.join(place).join(program))
            .find(|path| path.exists());
        // Line by line, so that what it has said can be read from a file.
        let mut command = Command::new(crate::program("stdbuf")?);
        command.arg("-oL").arg(path.with_context(|| format!("{program} was not unpacked"))?);
        // What is installed comes first, or DPDK would load two copies of a driver.
        let folders = [PathBuf::from("/"), self.root.clone()].map(|root| root.join(LIBRARIES));
        command.env("LD_LIBRARY_PATH", std::env::join_paths(&folders)?);
        command.env("OVS_PKGDATADIR", self.root.join("usr/share/openvswitch"));
        for name in ["RUNTIME_DIRECTORY", "OVS_RUNDIR", "OVS_DBDIR", "OVS_LOGDIR", "OVS_SYSCONFDIR"]
        {
            command.env(name, dir);
        }
        if program.contains("dpdk") {
            let files =
                folders.iter().flat_map(|folder| folder.read_dir().into_iter().flatten().flatten());
            let mut names: Vec<_> =
                files.filter_map(|file| file.file_name().into_string().ok()).collect();
            names.sort();
            let soname = |driver| names.iter().find(|name| name.starts_with(driver)).cloned();
            let drivers: Option<Vec<_>> = DRIVERS.into_iter().map(soname).collect();
            command
                .env("LD_PRELOAD", drivers.context("DPDK's drivers were not unpacked")?.join(":"));
        }
        Ok(command)
    }

    /// Gives `guest` a `testpmd` that has these `drivers`, such as `net_e1000`, and no others.
    pub fn carry_testpmd(&self, guest: &mut Guest, drivers: &[&str]) -> Result<()> {
        let (program, libraries) =
            (self.root.join("usr/bin/dpdk-testpmd"), self.root.join(LIBRARIES));
        let files: Vec<_> = libraries.read_dir()?.flatten().map(|file| file.file_name()).collect();
        let soname = |driver: &&str| {
            let names = files.iter().filter_map(|name| name.to_str());
            names.filter(|name| name.starts_with(&format!("librte_{driver}.so."))).min()
        };
        let preload = drivers.iter().map(soname).collect::<Option<Vec<_>>>();
        let preload = preload.context("DPDK's drivers were not unpacked")?.join(":");
        // This has the dynamic linker list what it would load, as ldd does.
        let mut trace = Command::new(&program);
        trace.env("LD_TRACE_LOADED_OBJECTS", "1").env("LD_LIBRARY_PATH", &libraries);
        trace.env("LD_PRELOAD", &preload);
        for line in Process::stdout_of(trace, PATIENCE)?.lines() {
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
