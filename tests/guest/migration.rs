//! A busy guest moves between two QEMUs and two daemons, which share its files.

use std::path::Path;

use rig::guest::{Monitor, Qemu, Running};
use rig::net::Namespace;
use rig::{Daemon, WAIT_TIMEOUT, require, wait_until};
use serde_json::{Value, json};

use crate::{BINARY, Ring, guest, start_echo};

const FILES: [&str; 4] = ["split", "packed", "lun-split", "file-packed"];
const SILENT_MAC: &str = "02:00:00:00:00:02";

/// A daemon and the QEMU that it serves.
struct Host {
    vm: Running,
    monitor: Monitor,
    daemon: Daemon,
}

/// The topology, which is the same on both hosts but for the TAP device that joins its switch to the other.
fn topology(shared: &Path, tap: &str) -> String {
    let file = |name: &str| {
        let (path, direct) = (shared.join(name), name.ends_with("packed"));
        let keys = format!("size = '16GiB', direct = {direct}, migratable = true");
        format!("bdev.{name} = {{ kind = 'file', path = '{}', {keys} }}\n", path.display())
    };
    format!(
        "{files}
         bdev.lun-packed = {{ kind = 'crypt', base = 'file-packed', key_file = 'key' }}
         blk.vd-split = {{ bdev = 'split', socket = 'split' }}
         blk.vd-packed = {{ bdev = 'packed', socket = 'packed' }}
         scsi.sd-split = {{ socket = 'sd-split', luns = ['lun-split'] }}
         scsi.sd-packed = {{ socket = 'sd-packed', luns = ['lun-packed'] }}
         switch.br0 = {{}}
         port.busy = {{ kind = 'vhost-user', switch = 'br0', socket = 'busy' }}
         port.silent = {{ kind = 'vhost-user', switch = 'br0', socket = 'silent' }}
         port.{tap} = {{ kind = 'tap', switch = 'br0' }}",
        files = FILES.map(file).concat()
    )
}

impl Host {
    fn start(
        qemu: &Qemu,
        lan: &Namespace,
        shared: &Path,
        tap: &str,
        more: &[&str],
    ) -> Option<Self> {
        let mut guest = guest(qemu, Ring::Split, &["fio"])?;
        let mut daemon = Daemon::new(BINARY).unwrap();
        daemon.configure(lan.entrance());
        std::fs::write(daemon.path("key"), rig::blk::pattern(1, 0..64)).unwrap();
        daemon.run(&topology(shared, tap)).unwrap();
        lan.run(&format!("ip link set dev {tap} master lan up")).unwrap();

        let version = format!("{}.{}", qemu.version().0, qemu.version().1);
        // Each QEMU has the stream on another layout.
        let [busy, silent] = if qemu.version().0 < 10 { ["off", "on"] } else { ["on", "off"] };
        for (name, options) in [
            ("sd-split", "packed=off".into()),
            ("sd-packed", "packed=on".into()),
            ("busy", format!("romfile=,packed={busy},mac=02:00:00:00:00:01")),
            ("silent", format!("romfile=,packed={silent},mac={SILENT_MAC},guest_announce=off")),
        ] {
            let line = daemon.cli(["vmm-args", name, "--no-memory", "--qemu-version", &version]);
            guest.arguments(format!("{},{options}", line.unwrap().trim_end()).split(' '));
        }
        for (name, ring) in [("split", Ring::Split), ("packed", Ring::Packed)] {
            guest.disk(name, &daemon.path(name), &[qemu.reconnect_option()], &[ring.option()]);
        }
        guest.modules(&["sd_mod", "virtio_scsi", "virtio_net"]);
        guest.file("scsi.sh", include_str!("scripts/scsi.sh"));
        guest.arguments(Monitor::arguments(&daemon.path("qmp")));
        guest.arguments(["-m", "slots=1,maxmem=2G"]).arguments(more.iter().copied());
        let vm = guest.start(include_str!("scripts/migration.sh")).unwrap();
        Some(Self { vm, monitor: Monitor::connect(&daemon.path("qmp")).unwrap(), daemon })
    }

    fn call(&mut self, command: &str, arguments: Value) -> Value {
        self.monitor.call(command, arguments).unwrap()
    }

    fn status(&self) -> Value {
        serde_json::from_str(&self.daemon.cli(["status", "--json"]).unwrap()).unwrap()
    }

    fn await_locks(&self, wanted: &str) {
        wait_until(&format!("the locks to be {wanted}"), WAIT_TIMEOUT, || {
            let status = self.status();
            Ok(FILES.iter().all(|file| status["bdev"][file]["lock"] == wanted).then_some(()))
        })
        .unwrap();
    }

    /// Has the guest show that its disks and its stream go on.
    fn order(&mut self, order: &str, round: &mut u32) {
        *round += 1;
        self.vm.send(order).unwrap();
        self.vm.wait_for(&format!("busy {round}")).unwrap();
    }

    fn migrate(&mut self, uri: &str, holds_at_the_end: bool) {
        let hold = json!({ "capability": "pause-before-switchover", "state": holds_at_the_end });
        self.call("migrate-set-capabilities", json!({ "capabilities": [hold] }));
        let limits = json!({ "max-bandwidth": 8_u64 << 30, "downtime-limit": 2000 });
        self.call("migrate-set-parameters", limits);
        self.call("migrate", json!({ "uri": uri }));
        let end = if holds_at_the_end { "pre-switchover" } else { "completed" };
        self.monitor.await_status("query-migrate", end).unwrap();
    }
}

matrix!(a_busy_guest_migrates_and_outlives_its_new_daemon(qemu));
fn a_busy_guest_migrates_and_outlives_its_new_daemon(qemu: &Qemu) {
    let (Some(lan), Some(shared)) = (require(Namespace::new()), require(rig::disk_dir())) else {
        return;
    };
    lan.run(
        "ip link add name lan address 02:00:00:00:00:ff up type bridge
         ip address add 10.0.0.1/24 dev lan",
    )
    .unwrap();
    let _echo = start_echo(&lan);
    let start = |tap, more| Host::start(qemu, &lan, shared.path(), tap, more);
    let Some(mut old) = start("tap-old", &[]) else { return };
    let mut new = start("tap-new", &["-incoming", "defer"]).unwrap();
    let mut round = 0;
    old.vm.wait_for("busy 0").unwrap();

    // A migration that is cancelled at the last moment, when the files have been given up.
    old.migrate("exec:cat >/dev/null", true);
    old.await_locks("released");
    old.call("migrate_cancel", json!({}));
    old.monitor.await_status("query-migrate", "cancelled").unwrap();
    old.order("again", &mut round);
    old.await_locks("held");
    new.await_locks("released");

    let uri = format!("unix:{}", new.daemon.path("incoming").display());
    new.call("migrate-incoming", json!({ "uri": uri }));
    old.migrate(&uri, false);
    new.monitor.await_status("query-status", "running").unwrap();
    new.await_locks("held");
    old.await_locks("released");
    let has_heard = || Ok(new.daemon.cli(["switch", "fdb"])?.contains(SILENT_MAC).then_some(()));
    wait_until("the announcement", WAIT_TIMEOUT, has_heard).unwrap();

    if qemu.version() < (8, 2) {
        // Its SCSI controllers do not reconnect.
        new.order("drop scsi", &mut round);
    }
    new.daemon.kill().unwrap();
    new.daemon.restart().unwrap();
    lan.run("ip link set dev tap-new master lan up").unwrap();
    new.order("again", &mut round);

    let ram = json!({ "qom-type": "memory-backend-memfd", "id": "more", "size": 128 << 20, "share": true });
    new.call("object-add", ram);
    new.call("device_add", json!({ "driver": "pc-dimm", "id": "dimm", "memdev": "more" }));
    new.order("again", &mut round);
    wait_until("the guest to give the memory back", 3 * WAIT_TIMEOUT, || {
        // It refuses while it cannot move a page, and the request fails once it has agreed.
        let _ = new.monitor.call("device_del", json!({ "id": "dimm" }));
        new.order("again", &mut round);
        Ok((new.call("query-memory-devices", json!({})) == json!([])).then_some(()))
    })
    .unwrap();

    for status in [old.status(), new.status()] {
        let devices =
            ["blk", "scsi", "port"].map(|kind| status[kind].as_object().unwrap().values());
        assert!(devices.into_iter().flatten().all(|it| it["last_error"].is_null()), "{status:#}");
    }
    new.vm.send("stop").unwrap();
    new.vm.finish().unwrap();
}
