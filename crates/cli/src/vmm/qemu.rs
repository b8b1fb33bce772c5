//! QEMU's command line.

use std::path::Path;
use std::process::{Command, Stdio};
use std::str::FromStr;

use resources::device::Role;

use super::Disk;

/// QEMU's major and minor version.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) struct Version(pub(super) u32, pub(super) u32);

const OLDEST: Version = Version(7, 2);
/// `reconnect` is deprecated from this version on, and later versions drop it.
const HAS_RECONNECT_MS: Version = Version(9, 2);

impl FromStr for Version {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut numbers = text.split('.').map(str::parse);
        match (numbers.next(), numbers.next().unwrap_or(Ok(0))) {
            (Some(Ok(major)), Ok(minor)) => Ok(Self(major, minor)),
            _ => Err("give a version such as 7.2 or 10"),
        }
    }
}

impl Version {
    pub(super) fn installed() -> Self {
        let program = format!("qemu-system-{}", std::env::consts::ARCH);
        let output = Command::new(program).arg("--version").stdin(Stdio::null()).output();
        let banner = output.map(|output| output.stdout).unwrap_or_default();
        Self::in_banner(&String::from_utf8_lossy(&banner)).unwrap_or(OLDEST)
    }

    fn in_banner(banner: &str) -> Option<Self> {
        banner.split_once("version ")?.1.split_whitespace().next()?.parse().ok()
    }
}

pub(super) fn arguments(disk: &Disk, version: Version) -> Vec<String> {
    // An id begins with a letter, and has only letters, digits, `-`, `_` and `.`.
    let id = format!("blk-{}", disk.name.abbreviated(32));
    let queues = disk.spec.queues.map(|count| format!(",num-queues={}", count.0));
    let mut words = memory(disk.memory_mib);
    words.extend([
        "-chardev".to_owned(),
        chardev(&id, &disk.spec.socket, disk.spec.mode, version),
        "-device".to_owned(),
        format!("vhost-user-blk-pci,chardev={id}{}", queues.unwrap_or_default()),
    ]);
    words
}

/// Guest memory that the daemon can map.
pub(super) fn memory(mib: Option<u64>) -> Vec<String> {
    let Some(mib) = mib else { return Vec::new() };
    let backend = format!("memory-backend-memfd,id=guest-memory,size={mib}M,share=on");
    ["-m", &format!("{mib}M"), "-object", &backend, "-machine", "memory-backend=guest-memory"]
        .map(str::to_owned)
        .into()
}

/// A socket that outlasts the daemon, which has `role` on it.
pub(super) fn chardev(id: &str, path: &Path, role: Role, version: Version) -> String {
    let option = match role {
        Role::Client => "server=on",
        Role::Server if version >= HAS_RECONNECT_MS => "reconnect-ms=500",
        Role::Server => "reconnect=1",
    };
    format!("{},{option}", plain_chardev(id, path))
}

pub(super) fn plain_chardev(id: &str, path: &Path) -> String {
    format!("socket,id={id},path={}", path.to_string_lossy().replace(',', ",,"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_is_found_in_a_distributions_banner() {
        let banner = "QEMU emulator version 10.0.2 (Debian 1:10.0.2+ds-2~bpo12+1)\nCopyright";
        assert_eq!(Version::in_banner(banner), Some(Version(10, 0)));
        assert_eq!(Version::in_banner(""), None);
    }
}
