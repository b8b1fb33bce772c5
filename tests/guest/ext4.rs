//! A guest lives on our disks: ext4, fio's verification and e2fsck.

use std::path::Path;
use std::process::Command;

use rig::blk::pattern;
use rig::guest::Qemu;
use rig::{Daemon, Process, WAIT_TIMEOUT, require};

use crate::{BINARY, MIB, Ring, allocated, guest};

const DISK_LEN: usize = 48 * MIB;

matrix!(passes_fio_and_e2fsck_on_every_kind_of_disk(system: Split, backports: Packed));
fn passes_fio_and_e2fsck_on_every_kind_of_disk(qemu: &Qemu, ring: Ring) {
    let programs = ["fio", "mkfs.ext4", "e2fsck", "fstrim"];
    let Some(mut guest) = guest(qemu, ring, &programs) else { return };
    let Some(dir) = require(rig::disk_dir()) else { return };
    let images = ["buffered.raw", "direct.raw"].map(|name| dir.path().join(name));
    for image in &images {
        std::fs::write(image, pattern(1, 0..DISK_LEN)).unwrap();
    }

    let ram = format!("kind = 'ram', size = {DISK_LEN}");
    let file = |image: &Path| format!("kind = 'file', path = '{}'", image.display());
    let split =
        |offset| format!("kind = 'split', base = 'whole', offset = {offset}, size = {DISK_LEN}");
    let disks = [
        ("ram", ram.clone(), &[][..]),
        ("buffered", file(&images[0]), &[]),
        ("direct", file(&images[1]) + ", direct = true", &[]),
        ("big-blocks", format!("{ram}, block_size = 4096"), &[]),
        ("no-indirect", split(0), &["indirect_desc=off"]),
        ("no-event-idx", split(DISK_LEN), &["event_idx=off"]),
        ("plain-ring", ram, &["indirect_desc=off", "event_idx=off"]),
    ];

    let mut daemon = Daemon::new(BINARY).unwrap();
    let cores: Vec<_> = rig::cpu::allowed().unwrap().into_iter().take(2).collect();
    let mut topology = format!(
        "version = 1
         cores = {cores:?}
         bdev.whole = {{ kind = 'ram', size = {} }}\n",
        2 * DISK_LEN
    );
    for (name, bdev, options) in disks {
        topology += &format!(
            "bdev.{name} = {{ {bdev} }}
             blk.vd-{name} = {{ bdev = '{name}', socket = '{name}.sock' }}\n"
        );
        let options = [options, &[ring.option()]].concat();
        guest.disk(name, &daemon.path(format!("{name}.sock")), &[], &options);
    }
    daemon.run(&topology).unwrap();

    guest.run(include_str!("scripts/ext4.sh")).unwrap();

    // Whatever the guest flushed must be in the images without the daemon's help.
    daemon.kill().unwrap();
    for image in &images {
        on_host("e2fsck", &["-fn"], image);
        assert_eq!(on_host("debugfs", &["-R", "cat greeting"], image), "written by the guest\n");
        assert!(allocated(image) < DISK_LEN / 2, "fstrim left {} bytes", allocated(image));
    }
}

fn on_host(program: &str, args: &[&str], image: &Path) -> String {
    let mut command = Command::new(rig::program(program).unwrap());
    command.args(args).arg(image);
    Process::stdout_of(command, WAIT_TIMEOUT).unwrap()
}
