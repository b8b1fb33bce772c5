//! Who can reach a socket, and whose files the daemon will touch.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Stdio;

use rustix::process::Signal;
use rustix::process::{getegid, geteuid, getgroups};

use crate::{Operator, RAM, assert_says, start, stopped};

/// A group that we may give files to: if there is one, not the one they get anyway.
fn another_group() -> u32 {
    let other = getgroups().unwrap().into_iter().find(|&group| group != getegid());
    if geteuid().is_root() { 54321 } else { other.unwrap_or(getegid()).as_raw() }
}

#[test]
fn sockets_are_owner_only_until_opened_up_under_the_attached_vm() {
    let daemon = start(RAM);
    assert_eq!([daemon.mode_of("control.sock"), daemon.mode_of("vda.sock")], [0o600; 2]);
    let access = || (daemon.path("vda.sock").metadata().unwrap().gid(), daemon.mode_of("vda.sock"));
    let at_first = access();
    let mut vm = daemon.attach("vda.sock");
    vm.fill(1).unwrap();

    daemon.ok(&format!("set blk vda --socket-group {} --socket-mode 0660", another_group()));
    assert_eq!(access(), (another_group(), 0o660));
    daemon.ok("set blk vda --unset socket-group --unset socket_mode");
    assert_eq!(access(), at_first);
    vm.check(1).unwrap();
}

#[test]
fn the_control_socket_takes_a_group_and_a_mode() {
    let mut daemon = stopped();
    daemon.configure(|command| {
        command.args(["--control-mode", "0664", "--control-group", &another_group().to_string()]);
    });
    daemon.run("").unwrap();
    assert_eq!(daemon.control_socket().metadata().unwrap().gid(), another_group());
    assert_eq!(daemon.mode_of("control.sock"), 0o664);
}

#[test]
fn stale_sockets_are_replaced() {
    let mut daemon = start(RAM);
    daemon.kill().unwrap();
    assert!(daemon.path("vda.sock").exists());
    assert_says(&daemon.refused("status"), &["no daemon is listening"]);
    daemon.restart().unwrap();
    daemon.attach("vda.sock").verify(1, 10).unwrap();
}

#[test]
fn a_restart_need_not_wait_for_the_killed_daemon_to_be_gone() {
    let mut first = start(RAM);
    let _vm = first.attach("vda.sock");
    let mut again = first.command(["run", "--state-dir", "state"]);
    again.stdout(Stdio::null()).stderr(Stdio::null());
    first.process().signal(Signal::KILL).unwrap();
    let _second = rig::Process::spawn(again).unwrap();
    first.await_answer();
    first.attach("vda.sock").verify(1, 10).unwrap();
}

#[test]
fn a_live_socket_is_refused_and_its_owner_never_hears_of_it() {
    let dir = stopped();
    dir.write("t.toml", RAM);
    for name in ["vda.sock", "control.sock"] {
        let owner = UnixListener::bind(dir.path(name)).unwrap();
        owner.set_nonblocking(true).unwrap();
        assert_says(&dir.refused("run t.toml --state-dir state"), &[name, "in use"]);
        assert!(owner.accept().is_err());
        UnixStream::connect(dir.path(name)).unwrap();
    }
}

#[test]
fn a_file_or_a_link_in_a_sockets_place_is_refused_and_kept() {
    for name in ["vda.sock", "control.sock"] {
        let dir = stopped();
        dir.write("t.toml", RAM);
        dir.write(name, "precious");
        assert_says(&dir.refused("run t.toml --state-dir state"), &[name, "not a socket"]);
        assert_eq!(fs::read(dir.path(name)).unwrap(), b"precious");

        fs::remove_file(dir.path(name)).unwrap();
        drop(UnixListener::bind(dir.path("stale.sock")).unwrap());
        symlink("stale.sock", dir.path(name)).unwrap();
        assert_says(&dir.refused("run t.toml --state-dir state"), &[name, "not a socket"]);
        assert!(dir.path(name).is_symlink());
    }
}

#[test]
fn exit_leaves_a_socket_that_is_no_longer_ours() {
    let mut daemon = start(RAM);
    fs::remove_file(daemon.path("vda.sock")).unwrap();
    let _successor = UnixListener::bind(daemon.path("vda.sock")).unwrap();
    assert!(daemon.terminate().unwrap().success());
    assert!(daemon.path("vda.sock").exists() && !daemon.control_socket().exists());
}

#[test]
fn in_client_mode_the_daemon_calls_the_vmm_and_leaves_its_socket() {
    let mut daemon = start(&format!("{RAM}mode = 'Client'"));
    let vmm = UnixListener::bind(daemon.path("vda.sock")).unwrap();
    vmm.set_nonblocking(true).unwrap();
    rig::wait_until("the daemon to call", rig::WAIT_TIMEOUT, || Ok(vmm.accept().ok())).unwrap();
    assert!(daemon.terminate().unwrap().success());
    assert!(daemon.path("vda.sock").exists());
}
