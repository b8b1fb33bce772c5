//! What a daemon owes to the one that was killed before it.

use std::fs;
use std::os::unix::fs::symlink;

use super::*;
use crate::vmm::*;

const DISK: &str = "bdev.image = { kind = 'file', path = 'image', size = '1M' }
    blk.vda = { bdev = 'image', socket = 'vda' }";

fn flush(daemon: &Daemon) -> u8 {
    Vmm::boot(&daemon.path("vda"), 0).run(T_FLUSH, 0, &[]).0
}

#[test]
fn a_failed_flush_lasts_as_long_as_its_bdev_and_the_hosts_boot() {
    let mut daemon = start(DISK);
    let note = daemon.path("state/flush-image.failed");
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    for (boot, expected) in [("earlier", S_OK), (boot.trim(), S_IOERR)] {
        daemon.kill().unwrap();
        symlink(format!("{boot}:5"), &note).unwrap();
        daemon.restart().unwrap();
        assert_eq!(flush(&daemon), expected);
    }
    await_status(&daemon, "/bdev/image/warnings", "flush-image.failed");

    for kind_and_name in [["blk", "vda"], ["bdev", "image"]] {
        daemon.try_cli([&["delete", "--force"], &kind_and_name[..]].concat()).unwrap();
    }
    daemon.cli(["apply".as_ref(), daemon.topology_file().as_os_str()]).unwrap();
    assert_eq!((flush(&daemon), note.is_symlink()), (S_OK, false));
}

#[test]
fn a_ram_disk_lasts_through_an_upgrade_and_gives_errors_once_a_crash_has_emptied_it() {
    let mut daemon = start(
        "bdev.ram = { kind = 'ram', size = '1M' }
         blk.vda = { bdev = 'ram', socket = 'vda' }",
    );
    let mut vmm = Vmm::connect(&daemon.path("vda"), BASIC);
    let inflight = vmm.keep_inflight(1);
    vmm.add_ring();
    vmm.write(0, &[7; 512]);
    daemon.cli(["upgrade", "--drain-timeout", "60s"]).unwrap();
    assert_eq!(vmm.read(0, 512), [7; 512]);

    daemon.kill().unwrap();
    daemon.restart().unwrap();
    vmm.recover(&daemon.path("vda"), &inflight);
    assert_eq!(vmm.run(T_IN, 0, &[driver::Buffer::writable(DATA, 512)]).0, S_IOERR);
    await_status(&daemon, "/blk/vda/warnings", "a RAM disk whose data is gone");
}

#[test]
fn a_running_guest_gets_errors_from_a_backup_in_the_place_of_its_file_until_that_is_back() {
    let mut daemon = start(DISK);
    let [image, backup, aside] = ["image", "backup", "aside"].map(|name| daemon.path(name));
    let mut vmm = Vmm::connect(&daemon.path("vda"), BASIC);
    let inflight = vmm.keep_inflight(1);
    vmm.add_ring();
    vmm.write(0, &[6; 512]);
    fs::copy(&image, &backup).unwrap();
    vmm.write(0, &[7; 512]);

    daemon.kill().unwrap();
    fs::rename(&image, &aside).unwrap();
    fs::rename(&backup, &image).unwrap();
    daemon.restart().unwrap();
    vmm.recover(&daemon.path("vda"), &inflight);
    assert_eq!(vmm.run(T_IN, 0, &[driver::Buffer::writable(DATA, 512)]).0, S_IOERR);

    daemon.kill().unwrap();
    fs::rename(&aside, &image).unwrap();
    daemon.restart().unwrap();
    vmm.recover(&daemon.path("vda"), &inflight);
    assert_eq!(vmm.read(0, 512), [7; 512]);
}

#[test]
fn a_disk_whose_lock_outlasts_the_restart_returns_by_itself() {
    let mut daemon = start(DISK);
    daemon.terminate().unwrap();
    let old_writer = bdev::File::options().open(&daemon.path("image")).unwrap();
    daemon.run_without_file().unwrap();
    assert_eq!(status(&daemon)["blk"]["vda"]["state"], "failed");
    drop(old_writer);
    await_status(&daemon, "/blk/vda/state", "running");
    assert_eq!(flush(&daemon), S_OK);
}
