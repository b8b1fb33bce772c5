//! Where a figure is from: the command, the machine, and the versions of what ran.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use rig::net::Dpdk;
use rig::{Process, QemuUtils, WAIT_TIMEOUT};
use serde::{Deserialize, Serialize};

/// The field names are the JSON keys.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Origin {
    /// With the options that change what it measures.
    pub(super) suite: String,
    quick: bool,
    machine: String,
    versions: Vec<String>,
}

/// Something that a suite runs, by how its version is found.
#[derive(Clone, Copy)]
pub(crate) enum Peer {
    /// One of Debian's that is installed.
    Package(&'static str),
    Crate(&'static str),
    /// Open vSwitch with DPDK, which are unpacked and not installed.
    Ovs,
    /// qemu-storage-daemon and qemu-img from backports, which are unpacked too.
    QemuUtils,
}

impl Origin {
    /// Peers are installed as they are first needed, so one that is not there yet has not been used.
    pub(crate) fn find(suite: String, quick: bool, daemon: &Path, peers: &[Peer]) -> Result<Self> {
        let mut product = Command::new(daemon);
        product.arg("--version");
        let mut versions = vec![Process::stdout_of(product, WAIT_TIMEOUT)?.trim().to_owned()];
        versions.extend(peers.iter().filter_map(|peer| peer.version().ok()));
        if cfg!(debug_assertions) {
            versions.push("UNOPTIMISED load generators".into());
        }
        Ok(Self { suite, quick, machine: machine()?, versions })
    }

    pub(super) fn command(&self) -> String {
        format!("cargo xtask bench {}{}", self.suite, if self.quick { " --quick" } else { "" })
    }

    pub(super) fn machine(&self) -> &str {
        &self.machine
    }

    pub(super) fn versions(&self) -> String {
        self.versions.join(", ")
    }
}

impl Peer {
    fn version(self) -> Result<String> {
        match self {
            Self::Package(name) => {
                let mut query = Command::new("dpkg-query");
                query.args(["--show", "--showformat=${source:Upstream-Version}", name]);
                let version = Process::stdout_of(query, WAIT_TIMEOUT)?;
                let upstream = version.split('+').next().filter(|it| !it.is_empty());
                Ok(format!("{name} {}", upstream.context("it is not installed")?))
            }
            Self::Crate(name) => {
                let lock = include_str!("../../../../Cargo.lock");
                let entry = lock.rsplit_once(&format!("name = \"{name}\"\nversion = \""));
                let version = entry.and_then(|(_, rest)| rest.split('"').next());
                Ok(format!("{name} {}", version.context("it is not in Cargo.lock")?))
            }
            Self::QemuUtils => Ok(format!("QEMU {}", QemuUtils::find()?.version()?)),
            Self::Ovs => {
                let dir = rig::scratch_dir()?;
                let mut command = Dpdk::find()?.command("ovs-vswitchd-dpdk", dir.path())?;
                command.arg("--version");
                let text = Process::stdout_of(command, WAIT_TIMEOUT)?;
                let mut lines = text.lines();
                let own = lines.next().and_then(|line| line.split(' ').next_back());
                let (own, dpdk) = own.zip(lines.next()).context("OVS gave no version")?;
                Ok(format!("Open vSwitch {own}, {dpdk}"))
            }
        }
    }
}

/// A virtual processor's name says little, so its family and model are given too.
fn machine() -> Result<String> {
    let info = fs::read_to_string("/proc/cpuinfo")?;
    let field = |key: &str| {
        let mut fields = info.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(name, _)| name.trim() == key).map_or("unknown", |(_, value)| value.trim())
    };
    let is_virtual = field("flags").split(' ').any(|flag| flag == "hypervisor");
    Ok(format!(
        "{} {} of {} (family {}, model {}), Linux {}",
        rig::cpu::allowed()?.len(),
        if is_virtual { "vCPUs" } else { "CPUs" },
        field("model name"),
        field("cpu family"),
        field("model"),
        fs::read_to_string("/proc/sys/kernel/osrelease")?.trim(),
    ))
}
