//! A file's lock, between daemons.

use std::fs;
use std::path::Path;

use driver::Buffer;

use super::*;
use crate::scsi::{self, End, at, ten};
use crate::vmm::*;

const SECTOR: [Buffer; 1] = [Buffer { addr: DATA, len: 512, flags: 0 }];
const BLK: &str = "blk.vda = { bdev = 'image', socket = 'disk' }";

fn topology(dir: &Path, migratable: bool, device: &str) -> String {
    let keys = format!("path = '{}', size = '1M'", dir.join("image").display());
    format!("bdev.image = {{ kind = 'file', {keys}, migratable = {migratable} }}\n{device}")
}

fn await_lock(daemon: &Daemon, state: &str) {
    await_status(daemon, "/bdev/image/lock", state);
}

fn first_byte(dir: &Path) -> u8 {
    fs::read(dir.join("image")).unwrap()[0]
}

#[test]
fn the_lock_follows_a_guest_that_migrates_and_stays_with_one_that_pauses_or_resets() {
    let dir = rig::scratch_dir().unwrap();
    let [mut old, new] = [(); 2].map(|()| start(&topology(dir.path(), true, BLK)));
    let mut guest = Vmm::boot(&old.path("disk"), 0);
    assert_eq!(guest.write(0, &[1; 512]).0, S_OK);
    let bases = guest.stop_rings();
    vhost::vhost_user::VhostUserFrontend::reset_device(&mut guest.frontend).unwrap();

    let mut rival = Vmm::boot(&new.path("disk"), 0);
    rival.put(DATA, &[2; 512]);
    rival.submit(0, 0, header(T_OUT, 0), &SECTOR);
    await_status(&new, "/bdev/image/warnings", "another daemon has the file's lock");
    // Its request is still in its ring, so nothing keeps the ring from stopping.
    assert_eq!(rival.stop_rings(), [0]);
    rival.start_rings(&[0]);
    guest.start_rings(&bases);
    assert_eq!((guest.read(0, 512)[0], rival.status(0)), (1, UNTOUCHED));

    guest.start_logging();
    let bases = guest.stop_rings();
    rival.reap(0);
    assert_eq!((rival.status(0), first_byte(dir.path())), (S_OK, 2));
    await_lock(&old, "released");

    // The migration has failed after all, and its destination is ended.
    guest.start_rings(&bases);
    guest.put(DATA, &[3; 512]);
    guest.submit(0, 0, header(T_OUT, 0), &SECTOR);
    await_lock(&old, "awaited");
    assert_eq!(first_byte(dir.path()), 2);
    drop(rival);
    await_status(&old, "/blk/vda/warnings", "was written since");
    assert_eq!((guest.status(0), first_byte(dir.path())), (UNTOUCHED, 2));
    old.cli(["set", "blk", "vda", "--verify-disk", "false"]).unwrap();
    guest.reap(0);
    assert_eq!((guest.status(0), first_byte(dir.path())), (S_OK, 3));

    let mut destination = Vmm::boot(&new.path("disk"), 0);
    old.kill().unwrap();
    assert_eq!(destination.read(0, 512), [3; 512]);
}

#[test]
fn the_lock_stays_through_upgrades_and_goes_if_its_guest_is_left_behind() {
    let dir = rig::scratch_dir().unwrap();
    let [old, new] = [(); 2].map(|()| start(&topology(dir.path(), true, BLK)));
    let upgrade = || old.cli(["upgrade", "--drain-timeout", "60s"]).unwrap();
    let mut guest = Vmm::boot(&old.path("disk"), 0);
    assert_eq!(guest.write(0, &[1; 512]).0, S_OK);
    let mut rival = Vmm::boot(&new.path("disk"), 0);
    rival.put(DATA, &[2; 512]);
    rival.submit(0, 0, header(T_OUT, 0), &SECTOR);
    await_lock(&new, "awaited");
    upgrade();
    assert_eq!((guest.read(0, 512)[0], rival.status(0)), (1, UNTOUCHED));

    // Stopped, so that only the next daemon finds the memory gone.
    guest.stop_rings();
    guest.file.set_len(0).unwrap();
    upgrade();
    rival.reap(0);
    assert_eq!((rival.status(0), first_byte(dir.path())), (S_OK, 2));
}

/// The controller is closed in the pause for its volume, and so gives up the file's lock.
#[test]
fn a_lun_beside_a_volume_has_its_lock_after_an_upgrade() {
    let dir = rig::scratch_dir().unwrap();
    let luns = "bdev.ram = { kind = 'ram', size = '32M' }
                pool.main = { base = 'ram', cluster_size = '64K' }
                bdev.volume = { kind = 'lvol', pool = 'main', size = '1M' }
                scsi.vm = { socket = 'disk', luns = ['image', 'volume'] }";
    let [old, new] = [luns, BLK].map(|device| start(&topology(dir.path(), true, device)));
    let _guest = scsi::Guest::boot(&old.path("disk"), 0);
    await_lock(&old, "held");
    old.cli(["upgrade", "--drain-timeout", "60s"]).unwrap();
    await_lock(&old, "held");
    let _rival = Vmm::boot(&new.path("disk"), 0);
    await_status(&new, "/bdev/image/warnings", "another daemon has the file's lock");
}

#[test]
fn a_lun_that_waits_for_its_lock_holds_up_no_other() {
    let dir = rig::scratch_dir().unwrap();
    let luns = "bdev.ram = { kind = 'ram', size = '1M' }
                scsi.vm = { socket = 'disk', luns = ['image', 'ram'] }";
    let [old, new] = [(); 2].map(|()| start(&topology(dir.path(), true, luns)));
    let source = scsi::Guest::boot(&old.path("disk"), 0);
    await_lock(&old, "held");
    let mut guest = scsi::Guest::boot(&new.path("disk"), 0);
    guest.put(DATA, &[4; 512]);
    let [waiting, other] =
        [0, 1].map(|lun| guest.send(scsi::A, lun.into(), at(0, lun), &ten(0x2a, 0, 0, 1), &SECTOR));
    assert_eq!((guest.reap(scsi::A).id, first_byte(dir.path())), (other, 0));
    source.start_logging();
    source.stop_rings();
    assert_eq!((guest.reap(scsi::A).id, guest.end(0)), (waiting, End::Good));
    assert_eq!(first_byte(dir.path()), 4);
}

#[test]
fn a_file_is_shared_only_if_both_daemons_say_so_which_they_can_while_it_is_in_use() {
    let dir = rig::scratch_dir().unwrap();
    let (first, second) = (start(&topology(dir.path(), false, BLK)), start(""));
    let apply = |migratable, device: &str| {
        fs::write(second.path("next.toml"), topology(dir.path(), migratable, device)).unwrap();
        "apply next.toml"
    };
    let mut guest = Vmm::boot(&first.path("disk"), 0);
    assert!(refusal(&second, apply(true, BLK)).contains("make it migratable there too"));

    first.cli(["set", "file", "image", "--migratable", "true"]).unwrap();
    guest.assert_works();
    assert!(refusal(&second, apply(false, BLK)).contains("is in use"));
    let complaint = refusal(&second, apply(true, "pool.main = { base = 'image' }"));
    assert!(complaint.contains("pool.main.base: bdev.image is migratable"), "{complaint}");
    second.cli(apply(true, BLK).split(' ')).unwrap();

    let turn_off = "set file image --migratable false";
    assert!(refusal(&first, turn_off).contains("another daemon has it open"));
    guest.assert_works();
    drop(second);
    first.cli(turn_off.split(' ')).unwrap();
    guest.assert_works();
}
