//! Data outlives a connection, and a file's outlives the daemon.

use rig::blk::Options;
use rig::{Daemon, require};

use crate::{BINARY, SOCKET, connect, file, one_disk, ram};

fn flushed_data_survives(direct: bool, restart: impl Fn(&mut Daemon)) {
    let Some(dir) = require(rig::disk_dir()) else { return };
    let topology = one_disk(&file(&dir.path().join("disk.raw"), direct));
    let mut daemon = Daemon::start(BINARY, &topology).unwrap();
    for seed in 1..=2 {
        let mut still_attached = connect(&daemon, SOCKET, Options::default());
        still_attached.fill(seed).unwrap();
        restart(&mut daemon);
        connect(&daemon, SOCKET, Options::default()).check(seed).unwrap();
    }
}

#[test]
fn a_file_survives_an_orderly_restart() {
    flushed_data_survives(false, |daemon| {
        assert!(daemon.terminate().unwrap().success());
        daemon.restart().unwrap();
    });
}

#[test]
fn a_file_survives_kill_9() {
    for direct in [false, true] {
        flushed_data_survives(direct, |daemon| {
            daemon.kill().unwrap();
            daemon.restart().unwrap();
        });
    }
}

#[test]
fn saved_state_alone_brings_a_file_back() {
    flushed_data_survives(false, |daemon| {
        daemon.kill().unwrap();
        daemon.run_without_file().unwrap();
    });
}

#[test]
fn a_ram_disk_keeps_its_data_from_one_client_to_the_next() {
    let daemon = Daemon::start(BINARY, &one_disk(&ram())).unwrap();
    connect(&daemon, SOCKET, Options::default()).fill(3).unwrap();
    for queues in [4, 1, 2] {
        let options = Options { queues, depth: 8, ..Options::default() };
        connect(&daemon, SOCKET, options).check(3).unwrap();
    }
}
