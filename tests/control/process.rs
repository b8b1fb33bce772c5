//! The daemon as a Unix process: signals, pipes, limits and default paths.

use std::fs;
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rig::{Daemon, Process, WAIT_TIMEOUT};
use rustix::process::Signal;
use rustix::process::geteuid;

use crate::{BINARY, FILE, Operator, RAM, assert_says, start, stopped};

#[test]
fn either_signal_stops_it_cleanly_with_a_vm_attached() {
    for signal in [Signal::TERM, Signal::INT] {
        let mut daemon = start(FILE);
        let mut vm = daemon.attach("vdb.sock");
        let expected = vm.verify(1, 20).unwrap();
        daemon.process().signal(signal).unwrap();
        assert!(daemon.process().wait(WAIT_TIMEOUT).unwrap().success());
        assert!(!daemon.path("vdb.sock").exists() && !daemon.control_socket().exists());
        assert!(fs::read(daemon.path("disk.raw")).unwrap() == expected);
    }
}

#[test]
fn closed_pipes_change_no_exit_status() {
    let daemon = stopped();
    let spawn = |line: &str| {
        let (_, closed) = io::pipe().unwrap();
        let mut command = daemon.command(line.split(' '));
        command.stdout(closed.try_clone().unwrap()).stderr(closed);
        Process::spawn(command).unwrap()
    };
    let mut running = spawn("run --state-dir state");
    daemon.await_answer();
    for (line, code) in [("config", 0), ("create null a --size 1M", 0), ("delete blk absent", 1)] {
        assert_eq!(spawn(line).wait(WAIT_TIMEOUT).unwrap().code(), Some(code), "{line}");
    }
    running.signal(Signal::TERM).unwrap();
    assert!(running.wait(WAIT_TIMEOUT).unwrap().success());
}

#[test]
fn a_low_limit_on_open_files_is_raised_and_one_on_file_size_kills_nothing() {
    let daemon = stopped();
    let mut shell = Command::new("sh");
    let script = r#"ulimit -Sn 40; ulimit -f 1024; exec "$0" run --control "$1" --state-dir state"#;
    shell.args(["-c", script, BINARY]).arg(daemon.control_socket()).current_dir(daemon.dir());
    shell.stdout(Stdio::null()).stderr(Stdio::null());
    let _running = Process::spawn(shell).unwrap();
    daemon.await_answer();

    assert_says(&daemon.refused("create file big --path big.raw --size 1G"), &["too large"]);
    assert!(!daemon.path("big.raw").exists());
    let disk = |n| RAM.replace("vda", &format!("d{n}")).replace("v.ram", &format!("v.r{n}"));
    let disks = (0..50).map(|n| disk(n).replace("bdev = \"ram", &format!("bdev = \"r{n}")));
    daemon.write("many.toml", disks.collect::<String>());
    daemon.ok("apply many.toml");
    daemon.attach("d49.sock").verify(1, 10).unwrap();
}

#[test]
fn an_ordinary_user_gets_xdg_paths_and_needs_no_flags() {
    const UNUSED_ID: u32 = 54321;
    let home = rig::scratch_dir().unwrap();
    let binary = home.path().join("binary");
    // By another process: one of our threads could fork while we had the copy open for writing.
    assert!(Command::new("cp").arg(BINARY).arg(&binary).status().unwrap().success());
    let mut daemon = Daemon::new(&binary).unwrap();
    let is_root = geteuid().is_root();
    if is_root {
        chown(home.path(), Some(UNUSED_ID), None).unwrap();
        fs::set_permissions(daemon.dir(), fs::Permissions::from_mode(0o755)).unwrap();
    }
    let folder = home.path().to_owned();
    daemon.use_default_paths();
    daemon.configure(move |command| {
        command.env_clear().env("HOME", &folder).env("XDG_RUNTIME_DIR", &folder);
        if is_root {
            command.uid(UNUSED_ID).gid(UNUSED_ID);
        }
    });

    daemon.run_without_file().unwrap();
    daemon.ok("create null a --size 1M");
    daemon.write("locked.raw", [0; 512]);
    fs::set_permissions(daemon.path("locked.raw"), fs::Permissions::from_mode(0o444)).unwrap();
    daemon.write("t.toml", "[bdev.f]\nkind = 'file'\npath = 'locked.raw'");
    for line in ["check t.toml", "apply t.toml --dry-run"] {
        assert_says(&daemon.warned(line), &["bdev.f.path", "cannot be written", "is read-only"]);
    }
    for path in ["vhost-target/control.sock", ".local/state/vhost-target/topology.json"] {
        assert!(home.path().join(path).exists(), "{path}");
    }
}

#[test]
fn a_hangup_stops_it_cleanly_unless_it_was_told_to_ignore_them() {
    for is_ignored in [false, true] {
        let daemon = stopped();
        let mut env = Command::new("env");
        env.arg(if is_ignored { "--ignore-signal=HUP" } else { "--default-signal=HUP" });
        env.args([BINARY, "run", "--state-dir", "state", "--control"]).arg(daemon.control_socket());
        env.current_dir(daemon.dir()).stdout(Stdio::null()).stderr(Stdio::null());
        let mut running = Process::spawn(env).unwrap();
        daemon.await_answer();
        running.signal(Signal::HUP).unwrap();
        if is_ignored {
            daemon.ok("create null a --size 1M");
            running.signal(Signal::TERM).unwrap();
        }
        assert!(running.wait(WAIT_TIMEOUT).unwrap().success());
        assert!(!daemon.control_socket().exists());
    }
}

#[test]
fn output_that_no_one_reads_holds_up_neither_changes_nor_the_exit() {
    let daemon = stopped();
    let disks = (0..1000).map(|n| format!("bdev.{n:0100} = {{ kind = 'null', size = '1M' }}\n"));
    daemon.write("many.toml", disks.collect::<String>());
    let (_unread, pipe) = io::pipe().unwrap();
    let mut command = daemon.command(["run", "many.toml", "--state-dir", "state"]);
    command.stdout(pipe.try_clone().unwrap()).stderr(pipe);
    let mut running = Process::spawn(command).unwrap();
    daemon.await_answer();
    assert_eq!(daemon.ok("create null a --size 1M"), "create bdev.a\n");
    running.signal(Signal::TERM).unwrap();
    assert!(running.wait(WAIT_TIMEOUT).unwrap().success());
}
