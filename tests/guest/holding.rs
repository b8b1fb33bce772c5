//! A guest whose pool is full is paused, saved, and restored on other volumes and then on its own.

use rig::guest::{Monitor, Qemu, Running};
use rig::{Daemon, WAIT_TIMEOUT, wait_until};
use serde_json::json;

use crate::{BINARY, Ring, guest};

const DISKS: [&str; 4] = ["split", "packed", "lun-split", "lun-packed"];

fn host() -> Daemon {
    let volume = |name| format!("bdev.{name} = {{ kind = 'lvol', pool = 'main', size = '4M' }}\n");
    let topology = format!(
        "bdev.base = {{ kind = 'file', path = 'base', size = '16M' }}
         pool.main = {{ base = 'base', cluster_size = '256K' }}
         {volumes}
         blk.vd-split = {{ bdev = 'split', socket = 'split' }}
         blk.vd-packed = {{ bdev = 'packed', socket = 'packed' }}
         scsi.sd-split = {{ socket = 'sd-split', luns = ['lun-split'] }}
         scsi.sd-packed = {{ socket = 'sd-packed', luns = ['lun-packed'] }}",
        volumes = DISKS.map(volume).concat()
    );
    Daemon::start(BINARY, &topology).unwrap()
}

fn start(qemu: &Qemu, daemon: &Daemon, more: &[&str]) -> Option<(Running, Monitor)> {
    let mut guest = guest(qemu, Ring::Split, &[])?;
    let version = format!("{}.{}", qemu.version().0, qemu.version().1);
    for (name, ring) in [("split", Ring::Split), ("packed", Ring::Packed)] {
        let controller = format!("sd-{name}");
        let line = daemon.cli(["vmm-args", &controller, "--no-memory", "--qemu-version", &version]);
        guest.arguments(format!("{},{}", line.unwrap().trim_end(), ring.option()).split(' '));
        guest.disk(name, &daemon.path(name), &[], &[ring.option()]);
    }
    guest.modules(&["sd_mod", "virtio_scsi"]).file("scsi.sh", include_str!("scripts/scsi.sh"));
    let qmp = daemon.path(format!("qmp-{}", more.len()));
    guest.arguments(Monitor::arguments(&qmp)).arguments(more.iter().copied());
    let vm = guest.start(include_str!("scripts/holding.sh")).unwrap();
    Some((vm, Monitor::connect(&qmp).unwrap()))
}

fn await_status(daemon: &Daemon, text: &str, times: usize) {
    let is_there = || Ok((daemon.cli(["status"])?.matches(text).count() >= times).then_some(()));
    wait_until(text, WAIT_TIMEOUT, is_there).unwrap();
}

matrix!(held_writes_outlast_a_pause_and_a_restore_and_land_only_on_their_own_volumes(qemu));
fn held_writes_outlast_a_pause_and_a_restore_and_land_only_on_their_own_volumes(qemu: &Qemu) {
    let (own, other) = (host(), host());
    let Some((mut vm, mut monitor)) = start(qemu, &own, &[]) else { return };
    vm.wait_for("ready to write").unwrap();
    await_status(&own, "are held", 1);
    for command in ["stop", "cont", "stop"] {
        monitor.call(command, json!({})).unwrap();
        own.cli(["upgrade", "--drain-timeout", "60s"]).unwrap();
    }
    let saved = own.path("saved");
    monitor.call("migrate-set-parameters", json!({ "max-bandwidth": 8_u64 << 30 })).unwrap();
    monitor.call("migrate", json!({ "uri": format!("exec:cat >{}", saved.display()) })).unwrap();
    monitor.await_status("query-migrate", "completed").unwrap();
    drop(vm);

    let restore = |daemon| {
        let uri = format!("exec:cat {}", saved.display());
        let (vm, mut monitor) = start(qemu, daemon, &["-incoming", &uri]).unwrap();
        monitor.await_status("query-status", "paused").unwrap();
        monitor.call("cont", json!({})).unwrap();
        vm
    };
    let misplaced = restore(&other);
    await_status(&other, "another disk than it left", DISKS.len());
    drop(misplaced);
    let stats = other.cli(["stats", "--json"]).unwrap();
    assert_eq!(stats.matches("\"bytes_written\": 0").count(), DISKS.len(), "{stats}");

    let vm = restore(&own);
    own.cli(["set", "file", "base", "--size", "64M"]).unwrap();
    vm.finish().unwrap();
}
