//! Linux, sg3-utils and libiscsi's conformance suite on our SCSI disks.

use std::collections::BTreeMap;

use rig::blk::pattern;
use rig::guest::{Guest, Qemu};
use rig::{Daemon, require};

use crate::{BINARY, MIB, Ring, allocated};

const DISK_LEN: usize = 48 * MIB;

/// A guest with a controller for each of `controllers`, attached as `vmm-args` says.
fn guest(
    qemu: &Qemu,
    daemon: &Daemon,
    controllers: &[(&str, Ring)],
    programs: &[&str],
) -> Option<Guest> {
    let mut guest = crate::guest(qemu, Ring::Split, programs)?;
    guest
        .modules(&["sd_mod", "sg", "virtio_scsi"])
        .file("scsi.sh", include_str!("scripts/scsi.sh"));
    let version = format!("{}.{}", qemu.version().0, qemu.version().1);
    for (name, ring) in controllers {
        let line =
            daemon.cli(["vmm-args", name, "--no-memory", "--qemu-version", &version]).unwrap();
        guest.arguments(format!("{},{}", line.trim_end(), ring.option()).split(' '));
    }
    Some(guest)
}

matrix!(linux_lives_on_luns_that_come_grow_and_go(qemu));
fn linux_lives_on_luns_that_come_grow_and_go(qemu: &Qemu) {
    let Some(dir) = require(rig::disk_dir()) else { return };
    let image = dir.path().join("image.raw");
    std::fs::write(&image, pattern(1, 0..DISK_LEN)).unwrap();
    let cores: Vec<_> = rig::cpu::allowed().unwrap().into_iter().take(2).collect();
    let topology = format!(
        "cores = {cores:?}
         bdev.image = {{ kind = 'file', path = '{}', direct = true }}
         bdev.big-blocks = {{ kind = 'file', path = 'big.raw', size = {DISK_LEN}, block_size = 4096 }}
         bdev.guarded = {{ kind = 'file', path = 'guarded.raw', size = '1M' }}
         bdev.leaving = {{ kind = 'ram', size = '1M' }}
         bdev.arriving = {{ kind = 'file', path = 'arriving.raw', size = '2M' }}
         scsi.split = {{ socket = 'split.sock', luns = ['leaving', 'image'] }}
         [scsi.packed]
         socket = 'packed.sock'
         luns = [
             {{ bdev = 'big-blocks', target = 3, lun = 300 }},
             {{ bdev = 'guarded', read_only = true, write_cache = false }},
         ]",
        image.display()
    );
    let mut daemon = Daemon::start(BINARY, &topology).unwrap();
    let controllers = [("split", Ring::Split), ("packed", Ring::Packed)];
    let programs = ["fio", "mkfs.ext4", "e2fsck", "fstrim", "sg_vpd", "sg_modes", "sg_reset"];
    let Some(mut guest) = guest(qemu, &daemon, &controllers, &programs) else { return };
    guest.env("WWN", &format!("{:016x}", vhost_target::Lun::wwn("image")));
    let mut guest = guest.start(include_str!("scripts/scsi_life.sh")).unwrap();

    guest.wait_for("busy").unwrap();
    daemon.cli(["set", "scsi", "split", "--luns", "image,arriving"]).unwrap();
    daemon.cli(["delete", "bdev", "leaving"]).unwrap();
    guest.wait_for("plugged").unwrap();
    daemon.cli(["set", "file", "arriving", "--size", "3M"]).unwrap();
    guest.wait_for("grown").unwrap();
    let reconnects = qemu.version() >= (8, 2);
    if reconnects {
        // While the daemon is away, so that the guest can only find out by looking.
        daemon.kill().unwrap();
        let file = std::fs::File::options().write(true).open(daemon.path("arriving.raw")).unwrap();
        file.set_len(4 << 20).unwrap();
        let state = daemon.state_dir().join("topology.json");
        let saved = std::fs::read_to_string(&state).unwrap();
        std::fs::write(&state, saved.replace("3MiB", "4MiB")).unwrap();
        daemon.run_without_file().unwrap();
    }
    guest.send(if reconnects { "8192" } else { "6144" }).unwrap();
    guest.finish().unwrap();
    assert!(allocated(&image) < DISK_LEN / 2, "fstrim left {} bytes", allocated(&image));
}

#[test]
fn libiscsi_finds_the_disks_conformant() {
    let Some(qemu) = require(Qemu::system()) else { return };
    let topology = "bdev.a = { kind = 'ram', size = '64M' }
                    bdev.b = { kind = 'ram', size = '64M' }
                    bdev.ro = { kind = 'ram', size = '64M' }
                    scsi.all = { socket = 's', luns = ['a', 'b', { bdev = 'ro', read_only = true }] }";
    let daemon = Daemon::start(BINARY, topology).unwrap();
    let Some(guest) = guest(&qemu, &daemon, &[("all", Ring::Split)], &["iscsi-test-cu"]) else {
        return;
    };
    let output = guest.run(include_str!("scripts/scsi_conformance.sh")).unwrap();

    // The suite itself counts a test that it skipped as passed.
    let mut verdicts = BTreeMap::<_, Vec<_>>::new();
    for suite in output.split("\nSuite: ").skip(1) {
        let suite = suite.split("\nRun Summary").next().unwrap();
        for test in suite.split("  Test: ").skip(1) {
            let verdict = match test {
                _ if test.contains("FAILED\n") || test.contains("[FAILED]") => "failed",
                _ if test.contains("[SKIPPED]") => "skipped",
                _ if test.contains("passed") => "passed",
                _ => "failed",
            };
            let name = [suite, test].map(|text| text.split_whitespace().next().unwrap()).join(".");
            verdicts.entry(verdict).or_default().push(name);
        }
    }
    let counts: Vec<_> = verdicts.iter().map(|(verdict, names)| (verdict, names.len())).collect();
    eprintln!("iscsi-test-cu: {counts:?}");
    assert_eq!(verdicts.get("failed"), None);
    assert!(verdicts["passed"].len() >= 146, "{counts:?}");
}
