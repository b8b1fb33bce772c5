//! One busy guest sits through many crashes and upgrades of its daemon, which at first is the
//! released binary.

use rig::guest::Qemu;
use rig::net::Namespace;
use rig::{Daemon, Release, require};

use crate::{BINARY, Ring, guest, start_echo};

/// Each round has a `kill -9` and an upgrade. `cargo xtask soak` sets this.
const ROUNDS: (&str, u32) = ("VHOST_TARGET_SOAK_ROUNDS", 20);

/// Three of the disks are volumes on encryption on RAID 5.
fn topology(dir: &std::path::Path) -> String {
    let storage = [("p0", "pmem"), ("p1", "pmem"), ("p2", "pmem"), ("split", "file")];
    let storage = storage.map(|(name, kind)| {
        let path = dir.join(name);
        format!("bdev.{name} = {{ kind = '{kind}', path = '{}', size = '32G' }}\n", path.display())
    });
    let volumes = ["packed", "lun-split", "lun-packed"]
        .map(|name| format!("bdev.{name} = {{ kind = 'lvol', pool = 'main', size = '16G' }}\n"));
    storage.concat()
        + &volumes.concat()
        + "bdev.array = { kind = 'raid', level = 'raid5', members = ['p0', 'p1', 'p2'] }
           bdev.secret = { kind = 'crypt', base = 'array', key_file = 'key' }
           pool.main = { base = 'secret', cluster_size = '64K' }
           blk.vd-split = { bdev = 'split', socket = 'split' }
           blk.vd-packed = { bdev = 'packed', socket = 'packed' }
           scsi.sd-split = { socket = 'sd-split', luns = ['lun-split'] }
           scsi.sd-packed = { socket = 'sd-packed', luns = ['lun-packed'] }
           switch.br0 = {}
           port.busy = { kind = 'vhost-user', switch = 'br0', socket = 'busy' }
           port.silent = { kind = 'vhost-user', switch = 'br0', socket = 'silent', mode = 'client' }
           port.lan = { kind = 'tap', switch = 'br0' }"
}

/// Only the newer QEMU reconnects a SCSI controller.
#[test]
fn a_busy_guest_notices_no_crash_and_no_upgrade_from_the_release_on() {
    let Some(release) = require(Release::binary()) else { return };
    let Some(qemu) = require(Qemu::backports()) else { return };
    let (Some(lan), Some(dir)) = (require(Namespace::new()), require(rig::disk_dir())) else {
        return;
    };
    let Some(mut guest) = guest(&qemu, Ring::Split, &["fio"]) else { return };
    lan.run("ip tuntap add lan mode tap; ip address add 10.0.0.1/24 dev lan").unwrap();
    let _echo = start_echo(&lan);
    let mut daemon = Daemon::new(release).unwrap();
    daemon.configure(lan.entrance());
    std::fs::write(daemon.path("key"), rig::blk::pattern(1, 0..64)).unwrap();
    daemon.run(&topology(dir.path())).unwrap();

    for (name, options) in [
        ("sd-split", "packed=off"),
        ("sd-packed", "packed=on"),
        ("busy", "romfile=,packed=on"),
        ("silent", "romfile=,packed=off"),
    ] {
        let line = daemon.cli(["vmm-args", name, "--no-memory", "--qemu-version", "10.0"]).unwrap();
        guest.arguments(format!("{},{options}", line.trim_end()).split(' '));
    }
    for (name, ring) in [("split", Ring::Split), ("packed", Ring::Packed)] {
        guest.disk(name, &daemon.path(name), &[qemu.reconnect_option()], &[ring.option()]);
    }
    guest.modules(&["sd_mod", "virtio_scsi", "virtio_net"]);
    guest.file("scsi.sh", include_str!("scripts/scsi.sh"));
    let mut guest = guest.start(include_str!("scripts/migration.sh")).unwrap();
    guest.wait_for("busy 0").unwrap();

    daemon.set_binary(BINARY).unwrap();
    let rounds = std::env::var(ROUNDS.0).map_or(ROUNDS.1, |count| count.parse().unwrap());
    for step in 1..=2 * rounds {
        if step % 2 == 1 {
            daemon.cli(["upgrade", "--drain-timeout", "60s", "--binary", BINARY]).unwrap();
        } else {
            daemon.kill().unwrap();
            daemon.restart().unwrap();
        }
        guest.send("again").unwrap();
        guest.wait_for(&format!("busy {step}")).unwrap();
    }
    guest.send("stop").unwrap();
    guest.finish().unwrap();
    assert!(!daemon.log().contains("ERROR"), "{}", daemon.log());
}
