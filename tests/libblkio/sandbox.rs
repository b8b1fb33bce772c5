//! The daemon where io_uring is forbidden, as it is in many containers.

use std::io;
use std::os::unix::process::CommandExt;

use libc::{EPERM, SYS_io_uring_setup};
use rig::blk::{Notify, Options};
use rig::{Daemon, require};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::{BINARY, REQUESTS, SOCKET, assert_image_holds, connect, file, one_disk, ram};

fn start_without_io_uring(bdev: &str) -> Daemon {
    let filter = SeccompFilter::new(
        [(SYS_io_uring_setup, Vec::new())].into(),
        SeccompAction::Allow,
        SeccompAction::Errno(EPERM.cast_unsigned()),
        std::env::consts::ARCH.try_into().unwrap(),
    );
    let filter = BpfProgram::try_from(filter.unwrap()).unwrap();

    let mut daemon = Daemon::new(BINARY).unwrap();
    daemon.configure(move |command| {
        let filter = filter.clone();
        let apply =
            move || seccompiler::apply_filter(&filter).map_err(|_| io::Error::last_os_error());
        // SAFETY: the closure makes two system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(apply) };
    });
    daemon.run(&one_disk(bdev)).unwrap();
    daemon
}

fn sleeping_client() -> Options {
    Options { queues: 2, depth: 16, notify: Notify::Eventfd, ..Options::default() }
}

#[test]
fn without_io_uring_the_daemon_says_so_and_serves_a_ram_disk() {
    let daemon = start_without_io_uring(&ram());
    connect(&daemon, SOCKET, sleeping_client()).verify(4, REQUESTS).unwrap();
    assert!(daemon.log().contains("io_uring"), "the log does not mention io_uring");
}

#[test]
fn without_io_uring_buffered_and_direct_files_match_the_model() {
    let Some(dir) = require(rig::disk_dir()) else { return };
    for direct in [false, true] {
        let image = dir.path().join(format!("direct-{direct}.raw"));
        let daemon = start_without_io_uring(&file(&image, direct));
        let mut disk = connect(&daemon, SOCKET, sleeping_client());
        disk.unalign_segments();
        assert_image_holds(&image, &disk.verify(5, REQUESTS).unwrap());
        assert!(daemon.log().contains("io_uring"), "the log does not mention io_uring");
    }
}
