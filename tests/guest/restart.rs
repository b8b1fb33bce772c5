//! The daemon dies under load, and the guest does not notice.

use rig::guest::Qemu;
use rig::{Daemon, require};

use crate::{BINARY, Ring, guest};

const KILLS: usize = 5;

matrix!(kill_9_under_fio_verification_goes_unnoticed(qemu, ring));
fn kill_9_under_fio_verification_goes_unnoticed(qemu: &Qemu, ring: Ring) {
    let Some(mut guest) = guest(qemu, ring, &["fio"]) else { return };
    let Some(dir) = require(rig::disk_dir()) else { return };
    let mut daemon = Daemon::new(BINARY).unwrap();
    let mut topology = String::from("version = 1\n");
    for (name, direct) in [("buffered", false), ("direct", true)] {
        topology += &format!(
            "bdev.{name} = {{ kind = 'file', path = '{}', size = '16GiB', direct = {direct} }}
             blk.vd-{name} = {{ bdev = '{name}', socket = '{name}.sock' }}\n",
            dir.path().join(name).display()
        );
        let socket = daemon.path(format!("{name}.sock"));
        guest.disk(name, &socket, &[qemu.reconnect_option()], &[ring.option()]);
    }
    daemon.run(&topology).unwrap();

    let mut guest = guest.start(include_str!("scripts/restart.sh")).unwrap();
    for round in 0..KILLS {
        guest.wait_for(&format!("busy {round}")).unwrap();
        daemon.kill().unwrap();
        daemon.restart().unwrap();
        guest.send("again").unwrap();
    }
    guest.wait_for(&format!("busy {KILLS}")).unwrap();
    guest.send("stop").unwrap();
    guest.finish().unwrap();
}
