//! Checks of this process's limits and permissions.

use std::path::{Path, PathBuf};

use control_api::Status;
use engine::topology::access::check_socket_length;
use engine::topology::size::Size;
use rustix::fs::{Access, access};
use rustix::io::Errno;

use super::Level::{Fail, Note, Warn};
use super::host::Capability;
use super::{Host, Verdict};
use crate::Failure;
use crate::remote::{Remote, RemoteError};
use crate::tables::warnings;

/// A queue takes up to three descriptors, so this limit allows a few hundred disks of eight queues.
const ENOUGH_FILES: u64 = 8192;

/// The locked memory that an AF_XDP port needs for its buffers.
const ENOUGH_LOCKED: u64 = 64 << 20;

pub(super) fn open_files(host: &Host) -> Verdict {
    match host.limit("Max open files") {
        Some([_, hard]) if hard >= ENOUGH_FILES => Verdict::ok(format!("up to {hard}")),
        found => Warn.verdict(
            format!("at most {}, and each queue takes three", found.map_or(0, |[_, hard]| hard)),
            "raise the hard limit: LimitNOFILE= in a unit, or nofile in /etc/security/limits.conf",
        ),
    }
}

pub(super) fn locked_memory(host: &Host) -> Verdict {
    let soft = host.limit("Max locked memory").map_or(0, |[soft, _]| soft);
    if soft == u64::MAX || host.has(Capability::IpcLock) {
        return Verdict::ok("no limit");
    }
    let found = format!("up to {}", Size(soft).rounded());
    if soft >= ENOUGH_LOCKED {
        return Verdict::ok(found);
    }
    Note.verdict(
        format!("{found}; only AF_XDP uplinks and a VMM with a VF need more"),
        "set LimitMEMLOCK=infinity in a unit, or memlock in /etc/security/limits.conf",
    )
}

pub(super) fn kvm(host: &Host) -> Verdict {
    match host.may_open("/dev/kvm") {
        Ok(()) => Verdict::ok("/dev/kvm may be opened"),
        Err(Errno::NOENT) => Note.verdict(
            "there is no /dev/kvm, so guests are emulated; the daemon does not need it",
            "turn on VT-x or AMD-V in the firmware, and load kvm_intel or kvm_amd",
        ),
        Err(_) => Note.verdict(
            "this user's guests cannot open /dev/kvm; the daemon does not need it",
            "run `usermod -aG kvm USER`, and log in again",
        ),
    }
}

pub(super) fn tap(host: &Host) -> Verdict {
    match host.may_open("/dev/net/tun") {
        Ok(()) if host.has(Capability::NetAdmin) => Verdict::ok("tap ports can be made"),
        Ok(()) => Note.verdict(
            "a tap port works only on a device that was made for this user",
            "run `ip tuntap add NAME mode tap multi_queue user USER`, or grant CAP_NET_ADMIN",
        ),
        Err(errno) => Note.verdict(
            format!("tap ports cannot open /dev/net/tun: {errno}"),
            "run `modprobe tun`, and give the device mode 0666; a container needs it passed in",
        ),
    }
}

pub(super) fn uplinks(host: &Host) -> Verdict {
    let may_load = host.has(Capability::Bpf) || host.has(Capability::SysAdmin);
    match (host.has(Capability::NetRaw), may_load && host.has(Capability::NetAdmin)) {
        (true, true) => Verdict::ok("netdev ports may use AF_XDP"),
        (true, false) => Note.verdict(
            "netdev ports use AF_PACKET, which is slower than AF_XDP",
            "grant CAP_NET_ADMIN and CAP_BPF, as with AmbientCapabilities= in a unit",
        ),
        (false, _) => Note.verdict(
            "netdev ports cannot be opened",
            "grant CAP_NET_RAW, and for AF_XDP also CAP_NET_ADMIN and CAP_BPF",
        ),
    }
}

pub(super) fn vfio(host: &Host) -> Verdict {
    if host.names("/sys/bus/pci/drivers/vfio-pci").is_empty() {
        let found = "vfio-pci is not loaded; only passing a VF to a guest needs it";
        return Note.verdict(found, "run `modprobe vfio-pci`");
    }
    if host.may_open("/sys/bus/pci/drivers_probe").is_ok() && host.has(Capability::NetAdmin) {
        return Verdict::ok("VFs can be made and bound to vfio-pci");
    }
    Note.verdict(
        "this user can neither make VFs nor bind them",
        "for an [sriov] table, run the daemon as root with /sys writable",
    )
}

/// Whether files can be made in `folder`, once it has been made if need be.
fn check_writable(folder: &Path) -> Result<(), String> {
    let folder = std::path::absolute(folder).map_err(|error| error.to_string())?;
    let nearest = folder.ancestors().find(|path| path.exists()).unwrap_or(&folder);
    if !nearest.is_dir() {
        return Err(format!("{nearest:?} is not a folder"));
    }
    access(nearest, Access::WRITE_OK | Access::EXEC_OK)
        .map_err(|errno| format!("cannot write in {nearest:?}: {errno}"))
}

/// Checks the state folder, unless a daemon runs: that daemon has one already, and perhaps another.
pub(super) fn state(dir: Result<PathBuf, Failure>, is_running: bool) -> Verdict {
    let dir = dir.map_err(|error| error.to_string());
    match dir.and_then(|dir| check_writable(&dir).map(|()| dir)) {
        Ok(dir) => Verdict::ok(format!("{dir:?} can be written")),
        Err(found) => if is_running { Note } else { Fail }
            .verdict(found, "make it this user's, or give `run` another --state-dir"),
    }
}

/// Checks the control socket, and also returns whether a daemon answers on it.
pub(super) fn control(remote: Result<Remote, Failure>) -> (Verdict, bool) {
    let unusable = |found: String| {
        (Fail.verdict(found, "give --control a short path in a folder of this user's"), false)
    };
    let remote = match remote {
        Ok(remote) => remote,
        Err(error) => return unusable(error.to_string()),
    };
    let socket = &remote.socket;
    if let Err(problem) = check_socket_length(socket) {
        return unusable(problem.message);
    }
    match remote.report(control_api::methods::STATUS) {
        Ok(status) => (of_daemon(&status), true),
        Err(RemoteError::NotRunning(_)) => match socket.parent().map_or(Ok(()), check_writable) {
            Ok(()) => (Verdict::ok(format!("no daemon is on {socket:?}, and one can be")), false),
            Err(found) => unusable(found),
        },
        Err(RemoteError::Connect(_, error)) => {
            let remedy = "run this as the daemon's user, or start that with --control-group";
            (Fail.verdict(format!("cannot connect to {socket:?}: {error}"), remedy), false)
        }
        Err(error) => (Fail.verdict(error.to_string(), "restart the daemon"), false),
    }
}

fn of_daemon(status: &Status) -> Verdict {
    let found = format!("vhost-target {} answers, as pid {}", status.version, status.pid);
    if let Some(why) = status.cores.iter().find_map(|core| core.io_uring_error.as_ref()) {
        let remedy = "run `doctor` as its user, and in its container or unit";
        return Warn.verdict(format!("{found}, and has no io_uring: {why}"), remedy);
    }
    match warnings(status).first() {
        Some(first) => Warn.verdict(format!("{found}; {first}"), "see `vhost-target status`"),
        None => Verdict::ok(found),
    }
}

#[cfg(test)]
mod tests {
    use super::super::Level;
    use super::*;

    #[test]
    fn the_hard_limit_on_files_counts_since_the_daemon_raises_the_soft_one() {
        let level = |line| Host::with(&[("/proc/self/limits", line)], open_files).level;
        assert_eq!(level("Max open files   1024   524288   files"), Level::Ok);
        assert_eq!(level("Max open files   1024   1024   files"), Warn);
    }

    #[test]
    fn each_missing_capability_is_named() {
        let remedy = |mask: &str| {
            Host::with(&[("/proc/self/status", &format!("CapEff:\t{mask}"))], uplinks).remedy
        };
        assert!(remedy("0").unwrap().starts_with("grant CAP_NET_RAW"));
        assert!(remedy("2000").unwrap().starts_with("grant CAP_NET_ADMIN and CAP_BPF"));
        assert_eq!(remedy("8000003000"), None);
    }
}
