//! What Linux says about devices, holes and NUMA nodes.

use std::fs::{self, File, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{major, minor};

const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;

/// The folder in sysfs of a device, or of the one under a file.
fn folder(metadata: &Metadata) -> PathBuf {
    let kind = if metadata.file_type().is_char_device() { "char" } else { "block" };
    let device = if metadata.is_file() { metadata.dev() } else { metadata.rdev() };
    format!("/sys/dev/{kind}/{}:{}", major(device), minor(device)).into()
}

fn number<T: std::str::FromStr>(folder: &Path, places: &[&str]) -> Option<T> {
    places.iter().find_map(|name| fs::read_to_string(folder.join(name)).ok()?.trim().parse().ok())
}

/// The size and the page size of a device-DAX node.
pub(super) fn dax(metadata: &Metadata) -> Option<(u64, usize)> {
    let folder = folder(metadata);
    fs::read_link(folder.join("subsystem")).ok().filter(|link| link.ends_with("dax"))?;
    let align = number(&folder, &["align", "../align", "device/align"]);
    Some((number(&folder, &["size"])?, align.filter(|&align| align > 0)?))
}

/// The NUMA node of the device that holds `file`, which may be on a partition.
pub(crate) fn node_of(file: &File) -> Option<u32> {
    let places = ["numa_node", "device/numa_node", "../device/numa_node"];
    number(&folder(&file.metadata().ok()?), &places)
}

/// The NUMA node of the CPU that the caller runs on.
#[expect(unsafe_code, reason = "rustix gives only the CPU")]
pub(crate) fn current_node() -> Option<u32> {
    let (mut cpu, mut node) = (0_u32, 0_u32);
    // SAFETY: the kernel writes one integer through each pointer, and ignores the last argument.
    let result = unsafe { libc::syscall(libc::SYS_getcpu, &raw mut cpu, &raw mut node, 0_usize) };
    (result == 0).then_some(node)
}

pub(super) fn is_on_tmpfs(file: &File) -> bool {
    file.metadata().is_ok_and(|metadata| metadata.is_file())
        && rustix::fs::fstatfs(file).is_ok_and(|stat| stat.f_type == TMPFS_MAGIC)
}
