//! A daemon that runs out of threads, descriptors or memory refuses the request and ends nothing.

use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rig::{Daemon, Process, WAIT_TIMEOUT, wait_until};
use rustix::process::{Resource, geteuid, getrlimit};

use super::{export, file, get, put};
use crate::{BINARY, FILE, Operator, assert_says, start, stopped};

/// Root is exempt from the limit on tasks, so as root the daemon runs as this user.
const UNUSED_ID: u32 = 54322;

fn drop_root(command: &mut Command) {
    if geteuid().is_root() {
        command.uid(UNUSED_ID).gid(UNUSED_ID);
    }
}

fn start_unprivileged(topology: &str) -> Daemon {
    let mut daemon = stopped();
    if geteuid().is_root() {
        // By another process: one of our threads could fork while we had the copy open for writing.
        let binary = daemon.path("binary");
        assert!(Command::new("cp").arg(BINARY).arg(&binary).status().unwrap().success());
        daemon.set_binary(binary).unwrap();
        chown(daemon.dir(), Some(UNUSED_ID), None).unwrap();
    }
    daemon.configure(drop_root);
    daemon.run(topology).unwrap();
    daemon
}

/// Sets a soft limit of the running daemon. `None` stands for no limit.
fn limit(daemon: &Daemon, resource: &str, soft: Option<u64>) {
    let soft = soft.map_or("unlimited".to_owned(), |soft| soft.to_string());
    let mut command = Command::new(rig::program("prlimit").unwrap());
    command.arg(format!("--pid={}", daemon.pid())).arg(format!("--{resource}={soft}:"));
    drop_root(&mut command);
    Process::stdout_of(command, WAIT_TIMEOUT).unwrap();
}

#[test]
fn with_no_thread_to_be_had_guests_and_reports_go_on_and_the_stop_is_clean() {
    let mut daemon = start_unprivileged(&format!("{}{}{FILE}", file("a"), export("a")));
    limit(&daemon, "nproc", Some(1));
    assert_eq!(daemon.status()["bdev"]["a"]["state"], "running");
    daemon.ok("stats");
    assert_says(&daemon.refused("create null b --size 1M"), &["thread"]);
    put(&daemon, "a", 1);
    assert_eq!(get(&daemon, "a"), Some(vec![1]));
    daemon.attach("vdb.sock").verify(1, 200).unwrap();

    limit(&daemon, "nproc", getrlimit(Resource::Nproc).maximum);
    daemon.ok("create null b --size 1M");
    limit(&daemon, "nproc", Some(1));
    assert!(daemon.terminate().unwrap().success(), "{}", daemon.log());
    assert!(!daemon.log().contains("panick"), "{}", daemon.log());
}

#[test]
fn an_upgrade_that_would_run_short_of_threads_is_refused_before_anything_is_closed() {
    let daemon = start_unprivileged(&format!("{}{}", file("a"), export("a")));
    let threads = fs::read_dir(format!("/proc/{}/task", daemon.pid())).unwrap().count();
    // Other processes of the same user count too, so the call itself may get no thread.
    limit(&daemon, "nproc", Some(threads as u64 + 20));
    assert_says(&daemon.refused("upgrade"), &["thread", "limit on tasks"]);
    limit(&daemon, "nproc", getrlimit(Resource::Nproc).maximum);
    put(&daemon, "a", 1);
}

#[test]
fn with_no_descriptor_to_be_had_reports_go_on_and_a_peer_that_waited_is_served_later() {
    let mut daemon = start_unprivileged(&format!("{}{}{FILE}", file("a"), export("a")));
    daemon.ok("status");
    let open = || {
        let names = fs::read_dir(format!("/proc/{}/fd", daemon.pid())).unwrap();
        names.map(|it| it.unwrap().file_name().to_str().unwrap().parse::<u64>().unwrap())
    };
    // The reserve is of eventfds. What the daemon has inherited may have any higher number.
    let is_eventfd = |number: &u64| {
        let link = fs::read_link(format!("/proc/{}/fd/{number}", daemon.pid()));
        link.is_ok_and(|target| target.ends_with("anon_inode:[eventfd]"))
    };
    let most = open().filter(is_eventfd).max().unwrap() + 1;
    let mut guest = daemon.attach("vdb.sock");
    guest.verify(1, 200).unwrap();
    limit(&daemon, "nofile", Some(most));
    // Idle peers take the numbers that are free, and then the reserve.
    let connect = |_| UnixStream::connect(daemon.control_socket()).unwrap();
    let used = open().filter(|&number| number < most).count() as u64;
    let idle = Vec::from_iter((used..most + 8).map(connect));
    let status = daemon.status();
    assert_eq!(status["bdev"]["a"]["state"], "running");
    assert!(status["bdev"]["a"]["warnings"].as_array().is_none_or(Vec::is_empty), "{status}");
    daemon.ok("stats");
    assert_says(&daemon.refused("create file b --path b.raw --size 1M"), &["open files"]);
    guest.verify(2, 200).unwrap();

    std::thread::scope(|scope| {
        scope.spawn(|| put(&daemon, "a", 1));
        daemon.ok("status");
        limit(&daemon, "nofile", getrlimit(Resource::Nofile).maximum);
    });
    drop(idle);
    daemon.ok("create file b --path b.raw --size 1M");
    limit(&daemon, "nofile", Some(3));
    assert!(daemon.terminate().unwrap().success(), "{}", daemon.log());
}

#[test]
fn ram_disks_that_cannot_all_be_filled_are_refused_and_saved_ones_start_all_the_same() {
    let most = bdev::HostMemory::default().limit().unwrap().unwrap().bytes;
    let size = format!("{}MiB", (most >> 20) * 6 / 10);
    let ram = |name| format!("bdev.{name} = {{ kind = 'ram', size = '{size}' }}\n");
    let mut daemon = start(&ram("a"));
    for flags in ["", " --dry-run"] {
        let refusal = daemon.refused(&format!("create ram b --size {size}{flags}"));
        assert_says(&refusal, &["bdev.b.size", "RAM disks would take", "lower the size"]);
    }
    daemon.write("other.toml", ram("b"));
    daemon.ok("apply other.toml --prune");

    // As after a move to a smaller cgroup.
    daemon.terminate().unwrap();
    let path = daemon.state_dir().join("topology.json");
    let mut saved: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    saved["bdev"]["a"] = saved["bdev"]["b"].clone();
    fs::write(path, saved.to_string()).unwrap();
    daemon.run(&(ram("a") + &ram("b"))).unwrap();
    let status = daemon.status();
    assert_eq!(["a", "b"].map(|name| &status["bdev"][name]["state"]), ["running"; 2]);
    daemon.ok("apply other.toml");
    assert_says(&daemon.refused("create ram c --size 1M"), &["RAM disks would take"]);
}

#[test]
fn a_key_file_a_mount_and_a_sockets_folder_that_come_late_are_waited_for() {
    let mut daemon = stopped();
    ["keys", "mount", "run"].iter().for_each(|name| fs::create_dir(daemon.path(name)).unwrap());
    daemon.write("keys/key", Vec::from_iter(0..64_u8));
    let topology = "bdev.f = { kind = 'file', path = 'mount/f.raw', size = '1M' }
        bdev.c = { kind = 'crypt', base = 'f', key_file = 'keys/key' }
        blk.d = { bdev = 'c', socket = 'run/d.sock' }";
    daemon.run(topology).unwrap();
    daemon.terminate().unwrap();
    let late = [("mount", "bdev", "f"), ("keys", "bdev", "c"), ("run", "blk", "d")];
    let paths = |name: &str| (daemon.path(name), daemon.path(format!("{name}.away")));
    let moves = late.map(|(folder, ..)| paths(folder));
    moves.iter().for_each(|(path, away)| fs::rename(path, away).unwrap());
    daemon.run_without_file().unwrap();
    for ((folder, section, name), (path, away)) in late.into_iter().zip(moves) {
        let await_status = |is_done: &dyn Fn(&serde_json::Value) -> bool| {
            let seen = || Ok(is_done(&daemon.status()[section][name]).then_some(()));
            wait_until(name, WAIT_TIMEOUT, seen).unwrap();
        };
        await_status(&|it| {
            it["error"].as_str().is_some_and(|it| it.contains(&format!("/{folder}")))
        });
        fs::rename(away, path).unwrap();
        await_status(&|it| it["state"] == "running");
    }
}
