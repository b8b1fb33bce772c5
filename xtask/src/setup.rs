//! Gets what the tests and benchmarks need, on Debian.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use rig::guest::Qemu;
use rustix::process::geteuid;

/// Debian's packages for the tests.
const TEST_PACKAGES: &[&str] = &[
    "binutils",       // assembles the boot sector
    "busybox-static", // a guest's commands
    "cryptsetup-bin", // makes LUKS2 volumes, and drives a guest's dm-crypt
    "dash",           // a guest's shell
    "e2fsprogs",
    "ethtool",
    "fio",
    "gnutls-bin", // certtool, which makes certificates as QEMU's manual does
    "iproute2",
    "kmod",            // orders a guest's kernel modules
    "libiscsi-bin",    // the SCSI conformance suite
    "libnbd-bin",      // nbdinfo and nbdcopy
    "libvirt-clients", // virt-xml-validate
    "libxml2-utils",
    "librbd1",
    "mount", // losetup
    "nbdkit",
    "ndctl",   // makes a guest's NVDIMM namespaces
    "openssl", // makes certificates
    "python3-jsonschema",
    "qemu-system-x86",
    "qemu-utils", // qemu-io, whose image locks must agree with ours
    "sg3-utils",
    "tcpdump",
    "util-linux", // blkdiscard and fstrim
    "xz-utils",   // with zstd, unpacks the kernel and its modules
    "zstd",
];

/// Installs the missing packages, fetches the guest kernel and the newer QEMU, and builds the release.
pub fn everything() -> Result<()> {
    ensure!(
        is_debian() && cfg!(target_arch = "x86_64"),
        "the guest tests need Debian on x86-64, for its kernel and QEMU packages.\n\
         Run this in a Debian 12 container, or run the other tests with `cargo test --workspace`."
    );
    // The build takes the time in which the downloads only wait.
    std::thread::scope(|scope| {
        let release = std::thread::Builder::new().spawn_scoped(scope, crate::release::provide)?;
        install_and_fetch()?;
        release.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn install_and_fetch() -> Result<()> {
    install(TEST_PACKAGES)?;
    rig::guest::fetch()?;
    rig::net::Dpdk::fetch()?;
    rig::remote::Ceph::fetch()?;
    rig::Promtool::fetch()?;
    program("pip", "python3-pip")?;
    rig::SpdkClient::fetch()?;
    let [(a, b), (c, d)] = [Qemu::system()?.version(), Qemu::backports()?.version()];
    eprintln!("guests run under QEMU {a}.{b} (system) and {c}.{d} (backports)");
    Ok(())
}

/// Makes sure of the program `name`, which Debian has in `package`.
pub fn program(name: &str, package: &str) -> Result<()> {
    if rig::program(name).is_ok() {
        return Ok(());
    }
    ensure!(is_debian(), "{name} is not installed (Debian has it in {package})");
    install(&[package])
}

/// Makes sure of Debian's `names`. Elsewhere, the user must have installed their like.
pub fn packages(names: &[&str]) -> Result<()> {
    if is_debian() { install(names) } else { Ok(()) }
}

fn is_debian() -> bool {
    let release = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
    release.lines().any(|line| line == "ID=debian")
}

fn install(packages: &[&str]) -> Result<()> {
    let missing: Vec<_> = packages.iter().copied().filter(|name| !is_installed(name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(" ");
    ensure!(
        geteuid().is_root() || rig::program("sudo").is_ok(),
        "packages are missing, and there is no sudo. As root, run: apt-get install {names}"
    );
    eprintln!("installing {names}");
    // One dead third-party source fails the update, though Debian's lists arrived.
    if let Err(error) = run(apt_get(&["update"])) {
        eprintln!("warning: {error}");
    }
    run(apt_get(&[&["install", "--yes", "--no-install-recommends"], &missing[..]].concat()))
}

fn is_installed(package: &str) -> bool {
    let query = ["--show", "--showformat=${db:Status-Status}", package];
    Command::new("dpkg-query").args(query).output().is_ok_and(|found| found.stdout == b"installed")
}

fn apt_get(args: &[&str]) -> Command {
    let mut command = Command::new(if geteuid().is_root() { "env" } else { "sudo" });
    command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "--quiet"]).args(args);
    // Standard output is kept for results.
    command.stdout(std::io::stderr());
    command
}

/// Runs a command that must succeed, on our own terminal.
pub fn run(mut command: Command) -> Result<()> {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let shown = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
    let status = command.status().with_context(|| format!("starting `{shown}`"))?;
    ensure!(status.success(), "`{shown}` failed ({status})");
    Ok(())
}
