//! SeaBIOS boots from our disk. Its driver is unlike Linux's: it polls, takes
//! few features, and keeps its ring in low memory.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use rig::blk::pattern;
use rig::guest::Qemu;
use rig::remote::{NbdClient, NbdRequest};
use rig::{Daemon, Process, WAIT_TIMEOUT, program, require};

use crate::{BINARY, MIB};

const SECTOR: usize = 512;
const SOURCE: usize = 1001;
const DESTINATION: usize = 5003;
const SECTORS: usize = 40;
/// No BIOS error has this code.
const SUCCESS: usize = 0x2a;

fn assemble_boot_sector(dir: &Path) -> Result<Vec<u8>> {
    fs::write(dir.join("boot.s"), include_str!("boot_sector.s"))?;
    let mut assemble = Command::new(program("as")?);
    assemble.current_dir(dir).args(["--32", "-o", "boot.o", "boot.s"]);
    let symbols = [
        ("SOURCE", SOURCE),
        ("DESTINATION", DESTINATION),
        ("SECTORS", SECTORS),
        ("SUCCESS", SUCCESS),
    ];
    assemble.args(symbols.map(|(name, value)| format!("--defsym={name}={value}")));
    Process::stdout_of(assemble, WAIT_TIMEOUT)?;

    let mut link = Command::new(program("ld")?);
    link.current_dir(dir).args(["-melf_i386", "-Ttext=0x7c00", "--oformat=binary"]);
    link.args(["-o", "boot.bin", "boot.o"]);
    Process::stdout_of(link, WAIT_TIMEOUT)?;
    Ok(fs::read(dir.join("boot.bin"))?)
}

matrix!(seabios_boots_reads_and_writes(qemu));
fn seabios_boots_reads_and_writes(qemu: &Qemu) {
    boot(qemu, "vhost-user-blk-pci", "blk.vda = { bdev = 'boot', socket = 'vda.sock' }");
    boot(qemu, "vhost-user-scsi-pci", "scsi.vda = { luns = ['boot'], socket = 'vda.sock' }");
}

#[test]
fn a_compressed_qcow2_is_imported_cloned_grown_booted_and_exported() {
    let Some(qemu) = require(Qemu::system()) else { return };
    let Some(qemu_img) = require(program("qemu-img")) else { return };
    let topology = "bdev.store = { kind = 'ram', size = '64M' }\npool.main = { base = 'store' }";
    let daemon = Daemon::start(BINARY, topology).unwrap();
    let Some(mut image) = bootable_image(&daemon) else { return };
    // Noise would be stored as it is.
    image[SECTOR..].iter_mut().for_each(|byte| *byte &= 7);
    fs::write(daemon.path("boot.raw"), &image).unwrap();
    let qemu_img = |line: &str| {
        let mut command = Command::new(&qemu_img);
        command.current_dir(daemon.dir()).args(line.split(' '));
        Process::stdout_of(command, WAIT_TIMEOUT).unwrap()
    };
    let cli = |line: &str| daemon.cli(line.split(' ')).unwrap();

    qemu_img("convert -c -f raw -O qcow2 boot.raw cloud.qcow2");
    assert!(qemu_img("check cloud.qcow2").contains("100.00% compressed clusters"));
    cli("image import cloud.qcow2 cloud --format qcow2 --snapshot");
    cli("lvol clone cloud root");
    cli("lvol resize root 1G");
    cli("create blk vda --bdev root --socket vda.sock");
    run_boot_sector(&qemu, &daemon, "vhost-user-blk-pci", &mut image);

    let mut expected = fs::File::create(daemon.path("expected.raw")).unwrap();
    expected.write_all(&image).and_then(|()| expected.set_len(1 << 30)).unwrap();
    cli("image export root root.qcow2 --format qcow2");
    qemu_img("compare -f raw -F qcow2 expected.raw root.qcow2");
    assert!(qemu_img("info root.qcow2").contains("(1073741824 bytes)"));
    cli("image export cloud again.qcow2 --format qcow2");
    qemu_img("compare -f qcow2 -F qcow2 cloud.qcow2 again.qcow2");
}

#[test]
fn a_luks2_volume_that_the_daemon_has_made_boots() {
    let Some(qemu) = require(Qemu::system()) else { return };
    let mut daemon = Daemon::new(BINARY).unwrap();
    let Some(mut image) = bootable_image(&daemon) else { return };
    fs::write(daemon.path("key"), pattern(2, 0..512)).unwrap();
    let topology = "bdev.image = { kind = 'file', path = 'disk.raw', size = '32M' }
        bdev.root = { kind = 'crypt', base = 'image', format = 'luks2', key_file = 'key' }
        export.install = { bdev = 'root', socket = 'install.sock' }";
    daemon.run(topology).unwrap();
    let mut installer = NbdClient::connect(&daemon.path("install.sock")).unwrap();
    installer.call(0, NbdRequest::Write(&image)).unwrap();
    for line in ["delete export install --force", "create blk vda --bdev root --socket vda.sock"] {
        daemon.cli(line.split(' ')).unwrap();
    }
    run_boot_sector(&qemu, &daemon, "vhost-user-blk-pci", &mut image);
}

fn bootable_image(daemon: &Daemon) -> Option<Vec<u8>> {
    let mut image = pattern(1, 0..4 * MIB);
    image[..SECTOR].copy_from_slice(&require(assemble_boot_sector(daemon.dir()))?);
    Some(image)
}

fn boot(qemu: &Qemu, device: &str, keys: &str) {
    let mut daemon = Daemon::new(BINARY).unwrap();
    let Some(mut image) = bootable_image(&daemon) else { return };
    fs::write(daemon.path("boot.raw"), &image).unwrap();
    daemon.run(&format!("bdev.boot = {{ kind = 'file', path = 'boot.raw' }}\n{keys}")).unwrap();
    run_boot_sector(qemu, &daemon, device, &mut image);
    assert!(fs::read(daemon.path("boot.raw")).unwrap() == image, "a wrong write");
}

/// Boots `vda.sock`, which holds `image`, and changes that as the guest should have changed its disk.
fn run_boot_sector(qemu: &Qemu, daemon: &Daemon, device: &str, image: &mut [u8]) {
    let mut command = qemu.command();
    command.current_dir(daemon.dir()).args(Qemu::shared_memory(64));
    command.args(["-chardev", "socket,id=vda,path=vda.sock"]);
    command.args(["-device", &format!("{device},chardev=vda,bootindex=0")]);
    command.args(["-debugcon", "file:printed", "-device", "isa-debug-exit,iobase=0xf4"]);
    // With nothing to boot from, SeaBIOS then gives up instead of waiting for ever.
    command.args(["-boot", "strict=on,reboot-timeout=0"]);
    let output = Process::output(command, 5 * WAIT_TIMEOUT).unwrap();

    // isa-debug-exit makes QEMU exit with twice the value, plus one.
    let status = output.status.code().and_then(|code| usize::try_from(code).ok());
    assert_eq!(status, Some(2 * SUCCESS + 1), "{}", String::from_utf8_lossy(&output.stderr));
    let source = SOURCE * SECTOR..(SOURCE + SECTORS) * SECTOR;
    assert!(fs::read(daemon.path("printed")).unwrap() == image[source.clone()], "a wrong read");
    image.copy_within(source, DESTINATION * SECTOR);
}
