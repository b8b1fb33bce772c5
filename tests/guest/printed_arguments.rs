//! The QEMU arguments that the daemon prints work when pasted into a shell.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;

use rig::Daemon;
use rig::guest::{Guest, Qemu};
use rustix::process::geteuid;

use crate::{BINARY, Ring, guest};

const NOBODY: u32 = 65534;

fn new_users_guest(qemu: &Qemu) -> Option<Guest> {
    guest(qemu, Ring::Split, &["mkfs.ext4", "e2fsck"])
}

fn use_first_disk(mut guest: Guest, arguments: &str) {
    guest.paste_arguments(arguments);
    guest.run(include_str!("scripts/first_disk.sh")).unwrap();
}

matrix!(the_demo_serves_a_disk_and_joins_two_guests_with_no_file_and_no_root(qemu));
fn the_demo_serves_a_disk_and_joins_two_guests_with_no_file_and_no_root(qemu: &Qemu) {
    const STAY: &str = "exec sleep 600";
    const PING: &str = "ifconfig eth0 10.0.0.1\nuntil ping -c 1 -W 1 10.0.0.2; do :; done\n";
    let Some(mut guest) = new_users_guest(qemu) else { return };
    let Some(mut other) = rig::require(Guest::new(qemu, &[])) else { return };
    // The build directory may be closed to other users.
    let bin = rig::scratch_dir().unwrap();
    fs::set_permissions(&bin, Permissions::from_mode(0o755)).unwrap();
    let binary = bin.path().join("vhost-target");
    // By another process: a copy that we held open could leak into a
    // concurrent test's fork, and make executing it fail with ETXTBSY.
    let mut install = std::process::Command::new("install");
    install.args(["-m", "755", BINARY]).arg(&binary);
    rig::Process::stdout_of(install, rig::WAIT_TIMEOUT).unwrap();

    let mut daemon = Daemon::new(binary).unwrap();
    let (home, runtime) = (daemon.path("home"), daemon.path("run"));
    let user = geteuid().is_root().then_some(NOBODY);
    for dir in [daemon.dir(), &home, &runtime] {
        fs::create_dir_all(dir).unwrap();
        fs::set_permissions(dir, Permissions::from_mode(0o700)).unwrap();
        chown(dir, user, user).unwrap();
    }
    daemon.use_default_paths();
    daemon.configure(move |command| {
        command.env_clear().env("HOME", &home).env("XDG_RUNTIME_DIR", &runtime);
        if let Some(user) = user {
            command.uid(user).gid(user);
        }
    });
    daemon.run_without_file().unwrap();
    assert_ne!(fs::metadata(format!("/proc/{}", daemon.pid())).unwrap().uid(), 0);

    let stdout = daemon.stdout();
    let before_ready = stdout.lines().take_while(|line| !line.starts_with("ready"));
    let lines: Vec<_> = before_ready.filter(|line| line.starts_with('-')).collect();
    assert_eq!(lines.len(), 2, "the arguments are not two lines of:\n{stdout}");

    other.modules(&["virtio_net"]).paste_arguments(lines[1]);
    let _other = other.start(&format!("#!/bin/sh\nifconfig eth0 10.0.0.2\n{STAY}")).unwrap();
    guest.modules(&["virtio_net"]).paste_arguments(lines[0]);
    guest.run(&[include_str!("scripts/first_disk.sh"), PING].concat()).unwrap();
}

matrix!(vmm_args_attach_a_disk_whose_socket_needs_quoting(qemu));
fn vmm_args_attach_a_disk_whose_socket_needs_quoting(qemu: &Qemu) {
    let Some(guest) = new_users_guest(qemu) else { return };
    // The space and the apostrophe trouble the shell, and the comma troubles QEMU.
    let topology = r#"version = 1
                      bdev.scratch = { kind = "ram", size = "64MiB" }
                      blk.vm1-vda = { bdev = "scratch", socket = "vm 1's,a.sock", queues = 4 }"#;
    let daemon = Daemon::start(BINARY, topology).unwrap();
    let printed = daemon.cli(["vmm-args", "vm1-vda", "--format", "qemu"]).unwrap();
    assert_eq!(printed.lines().count(), 1, "{printed}");
    use_first_disk(guest, printed.trim_end());
}
