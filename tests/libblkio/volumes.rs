//! Volumes keep what is written to them, through snapshots and `kill -9`.

use rig::blk::{Options, Sweep, pattern, read_whole};
use rig::{Daemon, require};

use crate::{BINARY, DISK_LEN, REQUESTS, SOCKET, connect, one_disk};

fn volume_on(base: &str) -> String {
    let cores: Vec<_> = rig::cpu::allowed().unwrap().into_iter().take(2).collect();
    let disk = one_disk(&format!("kind = 'lvol', pool = 'main', size = {DISK_LEN}"));
    format!("{disk}\ncores = {cores:?}\npool.main.base = 'base'\nbdev.base = {{ {base} }}")
}

#[test]
fn a_volume_on_two_cores_matches_the_model_while_snapshots_come_and_go() {
    let daemon = Daemon::start(BINARY, &volume_on("kind = 'ram', size = '128M'")).unwrap();
    let mut disk = Options { queues: 4, depth: 8, ..Options::default() };
    std::thread::scope(|scope| {
        let verifier =
            scope.spawn(|| connect(&daemon, SOCKET, disk).verify(1, REQUESTS / 2).unwrap());
        while !verifier.is_finished() {
            daemon.cli(["lvol", "snapshot", "disk", "passing"]).unwrap();
            daemon.cli(["lvol", "delete", "passing"]).unwrap();
        }
    });
    disk.queues = 1;
    connect(&daemon, SOCKET, disk).fill(2).unwrap();
    daemon.cli(["lvol", "snapshot", "disk", "kept"]).unwrap();
    connect(&daemon, SOCKET, disk).fill(3).unwrap();
    daemon.cli(["lvol", "clone", "kept", "copy"]).unwrap();
    daemon.cli("create blk vdb --bdev copy --socket vdb.sock".split(' ')).unwrap();
    connect(&daemon, "vdb.sock", disk).check(2).unwrap();
}

#[test]
fn completed_writes_survive_kill_9_even_without_a_flush() {
    let Some(dir) = require(rig::disk_dir()) else { return };
    let image = dir.path().join("pool.raw");
    let base = format!("kind = 'file', path = '{}', size = '96M', direct = true", image.display());
    let mut daemon = Daemon::start(BINARY, &volume_on(&base)).unwrap();
    connect(&daemon, SOCKET, Options::default()).fill(1).unwrap();
    let mut expected = pattern(1, 0..DISK_LEN);

    // Each leaves new clusters written in whole and in part.
    for (byte, range) in [(1, 4096..5 << 19), (2, 3 << 20..(7 << 20) + 8192), (3, 8192..12288)] {
        daemon.cli(["lvol", "snapshot", "disk", &format!("before-{byte}")]).unwrap();
        expected[range.clone()].fill(byte);
        let sweep = Sweep { range, request_len: 4096, byte, flushes: false };
        sweep.run(&daemon.path(SOCKET), Options::default()).unwrap();
        daemon.kill().unwrap();
        assert!(daemon.cli(["fsck".as_ref(), image.as_os_str()]).unwrap().contains("clean"));
        daemon.restart().unwrap();
        assert!(read_whole(&daemon.path(SOCKET)).unwrap() == expected, "after the write of {byte}");
    }

    daemon.cli("lvol revert disk before-1".split(' ')).unwrap();
    daemon.kill().unwrap();
    daemon.run_without_file().unwrap();
    connect(&daemon, SOCKET, Options::default()).check(1).unwrap();
}
