//! Stacks that must be closed move each by itself, and all come back if the upgrade fails.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};
use std::thread;

use rig::blk::{Checker, Notify, Options};
use rig::remote::NbdServer;
use rig::{Daemon, SmallFilesystem, WAIT_TIMEOUT, require, wait_until};

use super::{HELLO, impostor, pid, status};
use crate::{BINARY, connect};

const DISKS: [&str; 5] = ["ram", "quick", "mirror", "remote", "slow"];

const TOPOLOGY: &str = "
    bdev.ram = { kind = 'ram', size = '1M' }
    bdev.near = { kind = 'file', path = 'near.raw', size = '8M' }
    pool.near = { base = 'near', cluster_size = '64K' }
    bdev.quick = { kind = 'lvol', pool = 'near', size = '1M' }
    bdev.m0 = { kind = 'file', path = 'm0.raw', size = '16M' }
    bdev.m1 = { kind = 'file', path = 'm1.raw', size = '16M' }
    bdev.array = { kind = 'raid', level = 'raid1', members = ['m0', 'm1'] }
    bdev.mirror = { kind = 'crypt', base = 'array', key_file = 'key' }
    bdev.remote = { kind = 'nbd', uri = 'nbd+unix:///?socket=n0', timeout = '1h' }
    bdev.far = { kind = 'nbd', uri = 'nbd+unix:///?socket=n1', timeout = '1h' }
    pool.far = { base = 'far', cluster_size = '64K' }
    bdev.slow = { kind = 'lvol', pool = 'far', size = '1M' }
";

/// The server of `pool.far`. While the file `hold` exists, it holds up a read of the pool's first
/// block, which only opening the pool makes, and says so with the file `holding`.
const HOLDING_SERVER: [&str; 6] = [
    "eval",
    "get_size=echo 8M",
    "pread=while [ $4 = 0 ] && [ -e hold ]; do : >holding; sleep 0.02; done
           dd if=far.raw skip=$4 count=$3 iflag=count_bytes,skip_bytes status=none",
    "pwrite=dd of=far.raw bs=64K seek=$4 oflag=seek_bytes conv=notrunc status=none",
    "flush=:",
    "can_multi_conn=exit 3",
];

/// A daemon with a guest on each of [`DISKS`]. The guests cannot reconnect.
struct Host {
    guests: [Checker; 5],
    daemon: Daemon,
    servers: [NbdServer; 2],
}

impl Host {
    fn new() -> Option<Self> {
        Self::with_state_in(None)
    }

    fn with_state_in(folder: Option<&Path>) -> Option<Self> {
        require(rig::program("nbdkit"))?;
        let mut daemon = Daemon::new(BINARY).unwrap();
        if let Some(folder) = folder {
            fs::create_dir(folder).unwrap();
            std::os::unix::fs::symlink(folder, daemon.state_dir()).unwrap();
        }
        fs::write(daemon.path("key"), rig::blk::pattern(1, 0..64)).unwrap();
        fs::File::create(daemon.path("far.raw")).unwrap().set_len(8 << 20).unwrap();
        let servers = [("n0", &["memory", "1M"][..]), ("n1", &HOLDING_SERVER)]
            .map(|(name, args)| NbdServer::nbdkit(&daemon.path(name), args).unwrap());
        let devices =
            DISKS.map(|it| format!("blk.{it} = {{ bdev = '{it}', socket = '{it}.sock' }}\n"));
        daemon.run(&(TOPOLOGY.to_owned() + &devices.concat())).unwrap();
        let options = Options { span: 64 << 10, notify: Notify::Eventfd, ..Options::default() };
        let mut guests = DISKS.map(|name| connect(&daemon, &format!("{name}.sock"), options));
        (0..).zip(&mut guests).for_each(|(seed, guest)| guest.fill(seed).unwrap());
        Some(Self { guests, daemon, servers })
    }

    /// Runs an upgrade, and calls `meanwhile` while the new daemon is stuck in opening `pool.far`.
    /// That call gets the guests of all other stacks, and the new daemon's process id.
    fn upgrade_held(&mut self, meanwhile: impl FnOnce(&mut [Checker], &str)) -> Output {
        let Self { daemon, guests, .. } = self;
        let daemon = &*daemon;
        fs::write(daemon.path("hold"), "").unwrap();
        thread::scope(|scope| {
            let upgrade = scope.spawn(|| daemon.try_cli(["upgrade", "--drain-timeout", "60s"]));
            let is_held = || Ok(daemon.path("holding").exists().then_some(()));
            wait_until("the pool to be opened", WAIT_TIMEOUT, is_held).unwrap();
            meanwhile(&mut guests[..4], &child_of(daemon.pid()));
            fs::remove_file(daemon.path("hold")).unwrap();
            upgrade.join().unwrap().unwrap()
        })
    }

    /// Checks that every resource runs, and that each guest has its data and can write.
    #[track_caller]
    fn assert_all_served(&mut self) {
        let status = status(&self.daemon);
        for section in ["bdev", "pool", "blk"] {
            let mut resources = status[section].as_object().unwrap().values();
            assert!(resources.all(|it| it["state"] == "running"), "{:#}", status[section]);
        }
        assert_served(&mut self.guests);
    }

    #[track_caller]
    fn assert_refused(&mut self, output: &Output, cause: &str) {
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && said.contains(cause), "{said}");
        assert_eq!(pid(&self.daemon), u64::from(self.daemon.pid()));
    }

    /// Has the old daemon close every stack for a successor that then dies, and afterwards tries a
    /// real upgrade. Every guest goes on through both, whether or not the second succeeds.
    fn assert_survives_upgrades(&mut self) {
        let impostor = impostor(&self.daemon, &[HELLO, r#""prepared""#]);
        let args = ["upgrade", "--drain-timeout", "60s", "--binary", impostor.to_str().unwrap()];
        self.assert_refused(&self.daemon.try_cli(args).unwrap(), "ended early");
        self.assert_all_served();
        self.daemon.try_cli(&args[..3]).unwrap();
        self.assert_all_served();
    }
}

#[track_caller]
fn assert_served(guests: &mut [Checker]) {
    for ((seed, name), guest) in (0..).zip(DISKS).zip(guests) {
        let served = guest.check(seed).and_then(|()| guest.fill(seed));
        served.unwrap_or_else(|error| panic!("{name}: {error:#}"));
    }
}

fn child_of(parent: u32) -> String {
    let is_child = |pid: &String| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        status.contains(&format!("\nPPid:\t{parent}\n"))
    };
    let processes = fs::read_dir("/proc").unwrap().flatten();
    processes.filter_map(|it| it.file_name().into_string().ok()).find(is_child).unwrap()
}

fn signal(name: &str, pid: &str) {
    assert!(
        Command::new("sh").args(["-c", &format!("kill -{name} {pid}")]).status().unwrap().success()
    );
}

#[test]
fn no_guest_waits_for_the_pool_of_another() {
    let Some(mut host) = Host::new() else { return };
    let output = host.upgrade_held(|others, _| assert_served(others));
    assert!(output.status.success(), "{output:?}");
    assert_ne!(pid(&host.daemon), u64::from(host.daemon.pid()));
    host.assert_all_served();
    assert!(!host.daemon.log().contains("ERROR"), "{}", host.daemon.log());
}

#[test]
fn every_stack_comes_back_from_a_new_daemon_that_dies_or_hangs_while_it_opens_a_pool() {
    for (name, cause) in [("KILL", "ended early"), ("STOP", "has not answered in time")] {
        let Some(mut host) = Host::new() else { return };
        let output = host.upgrade_held(|others, successor| {
            signal(name, successor);
            assert_served(others);
        });
        host.assert_refused(&output, cause);
        host.assert_all_served();
    }
}

#[test]
fn every_stack_comes_back_from_a_new_daemon_that_cannot_open_a_pool() {
    let Some(mut host) = Host::new() else { return };
    let path = host.daemon.state_dir().join("pins.json");
    let mut pins: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    pins["pins"]["pool.near"]["pool"] = "0".repeat(32).into();
    fs::write(path, pins.to_string()).unwrap();
    let output = host.daemon.try_cli(["upgrade", "--drain-timeout", "60s"]).unwrap();
    host.assert_refused(&output, "pool.near");
    host.assert_all_served();
}

#[test]
fn a_silent_server_is_left_behind_under_a_plain_disk_and_is_named_under_a_pool() {
    let Some(mut host) = Host::new() else { return };
    host.servers[1].set_frozen(true).unwrap();
    let output = host.daemon.try_cli(["upgrade", "--drain-timeout", "60s"]).unwrap();
    host.assert_refused(&output, "bdev.far");
    assert_served(&mut host.guests[..4]);
    host.servers[1].set_frozen(false).unwrap();
    host.assert_all_served();

    host.servers[0].set_frozen(true).unwrap();
    host.daemon.cli(["upgrade", "--drain-timeout", "60s"]).unwrap();
    assert_served(&mut host.guests[..3]);
    host.servers[0].set_frozen(false).unwrap();
    host.assert_all_served();
}

#[test]
fn guests_go_on_through_upgrades_with_the_state_directory_deleted() {
    let Some(mut host) = Host::new() else { return };
    fs::remove_dir_all(host.daemon.state_dir()).unwrap();
    host.assert_survives_upgrades();
}

/// Permissions do not bind root, so a file in the directory's place makes every access fail.
#[test]
fn guests_go_on_through_upgrades_with_the_state_directory_unusable() {
    let Some(mut host) = Host::new() else { return };
    fs::rename(host.daemon.state_dir(), host.daemon.path("away")).unwrap();
    fs::write(host.daemon.state_dir(), "").unwrap();
    host.assert_survives_upgrades();
}

#[test]
fn guests_go_on_through_upgrades_with_every_state_file_damaged() {
    let Some(mut host) = Host::new() else { return };
    for file in fs::read_dir(host.daemon.state_dir()).unwrap() {
        let path = file.unwrap().path();
        if path.is_file() {
            fs::remove_file(&path).and_then(|()| fs::write(&path, [0xa5; 4096])).unwrap();
        }
    }
    host.assert_survives_upgrades();
}

#[test]
fn guests_go_on_through_upgrades_with_the_state_directory_full() {
    let Some(filesystem) = require(SmallFilesystem::new(8 << 20)) else { return };
    let Some(mut host) = Host::with_state_in(Some(&filesystem.path("state"))) else { return };
    filesystem.fill().unwrap();
    host.assert_survives_upgrades();
}
