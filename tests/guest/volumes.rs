//! A guest lives on a thin volume.

use rig::blk::read_whole;
use rig::guest::Qemu;
use rig::{Daemon, WAIT_TIMEOUT, require, wait_until};
use serde_json::Value;

use crate::{BINARY, MIB, Ring, guest};

const TOPOLOGY: &str = "
    bdev.image = { kind = 'file', path = 'pool.raw', size = '128M' }
    pool.main.base = 'image'
    bdev.root = { kind = 'lvol', pool = 'main', size = '64M' }
    blk.vda = { bdev = 'root', socket = 'vda.sock' }";

fn used(daemon: &Daemon) -> u64 {
    let status: Value = serde_json::from_str(&daemon.cli(["status", "--json"]).unwrap()).unwrap();
    status["pool"]["main"]["used"].as_u64().unwrap()
}

#[test]
fn ext4_on_a_volume_returns_space_and_sees_a_snapshot_a_kill_and_a_resize() {
    let Some(qemu) = require(Qemu::system()) else { return };
    let programs = ["fio", "mkfs.ext4", "e2fsck", "fstrim"];
    let Some(mut guest) = guest(&qemu, Ring::Split, &programs) else { return };
    let mut daemon = Daemon::start(BINARY, TOPOLOGY).unwrap();
    guest.disk("root", &daemon.path("vda.sock"), &[qemu.reconnect_option()], &[]);
    let mut guest = guest.start(include_str!("scripts/volumes.sh")).unwrap();

    guest.wait_for("written").unwrap();
    let full = used(&daemon);
    guest.send("").unwrap();
    guest.wait_for("trimmed").unwrap();
    let has_shrunk = || Ok((used(&daemon) + 20 * MIB as u64 <= full).then_some(()));
    wait_until("fstrim to return space", WAIT_TIMEOUT, has_shrunk).unwrap();
    daemon.cli(["lvol", "snapshot", "root", "monday"]).unwrap();
    guest.send("").unwrap();

    guest.wait_for("ready to be killed").unwrap();
    daemon.kill().unwrap();
    daemon.restart().unwrap();
    guest.send("").unwrap();
    guest.wait_for("ready to grow").unwrap();
    daemon.cli(["lvol", "resize", "root", "128M"]).unwrap();
    guest.finish().unwrap();

    // The snapshot is of a mounted filesystem, and has only what was there by then.
    daemon.cli(["lvol", "clone", "monday", "copy"]).unwrap();
    daemon.cli("create blk vdb --bdev copy --socket vdb.sock".split(' ')).unwrap();
    let holds = |socket, text: &[u8]| {
        read_whole(&daemon.path(socket)).unwrap().chunks(4096).any(|block| block.starts_with(text))
    };
    assert!(holds("vdb.sock", b"before the snapshot") && !holds("vdb.sock", b"after the snapshot"));
    assert!(holds("vda.sock", b"after the snapshot"));
    assert!(daemon.terminate().unwrap().success());
    assert!(daemon.cli(["fsck", "pool.raw"]).unwrap().contains("clean, 3 volumes"));
}
