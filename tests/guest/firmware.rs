//! SeaBIOS boots from our disk. Its driver is unlike Linux's: it polls, takes
//! few features, and keeps its ring in low memory.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use rig::blk::pattern;
use rig::guest::Qemu;
use rig::{Daemon, PATIENCE, Process, program, require};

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
    Process::stdout_of(assemble, PATIENCE)?;

    let mut link = Command::new(program("ld")?);
    link.current_dir(dir).args(["-melf_i386", "-Ttext=0x7c00", "--oformat=binary"]);
    link.args(["-o", "boot.bin", "boot.o"]);
    Process::stdout_of(link, PATIENCE)?;
    Ok(fs::read(dir.join("boot.bin"))?)
}

matrix!(seabios_boots_reads_and_writes(qemu));
fn seabios_boots_reads_and_writes(qemu: &Qemu) {
    boot(qemu, "vhost-user-blk-pci", "blk.vda = { bdev = 'boot', socket = 'vda.sock' }");
    boot(qemu, "vhost-user-scsi-pci", "scsi.vda = { luns = ['boot'], socket = 'vda.sock' }");
}

fn boot(qemu: &Qemu, device: &str, keys: &str) {
    let mut daemon = Daemon::new(BINARY).unwrap();
    let Some(boot_sector) = require(assemble_boot_sector(daemon.dir())) else { return };
    let mut image = pattern(1, 0..4 * MIB);
    image[..SECTOR].copy_from_slice(&boot_sector);
    fs::write(daemon.path("boot.raw"), &image).unwrap();
    daemon.run(&format!("bdev.boot = {{ kind = 'file', path = 'boot.raw' }}\n{keys}")).unwrap();

    let mut command = qemu.command();
    command.current_dir(daemon.dir()).args(Qemu::shared_memory(64));
    command.args(["-chardev", "socket,id=vda,path=vda.sock"]);
    command.args(["-device", &format!("{device},chardev=vda,bootindex=0")]);
    command.args(["-debugcon", "file:printed", "-device", "isa-debug-exit,iobase=0xf4"]);
    // With nothing to boot from, SeaBIOS then gives up instead of waiting for ever.
    command.args(["-boot", "strict=on,reboot-timeout=0"]);
    let output = Process::output(command, 5 * PATIENCE).unwrap();

    // isa-debug-exit makes QEMU exit with twice the value, plus one.
    let status = output.status.code().and_then(|code| usize::try_from(code).ok());
    assert_eq!(status, Some(2 * SUCCESS + 1), "{}", String::from_utf8_lossy(&output.stderr));
    let source = SOURCE * SECTOR..(SOURCE + SECTORS) * SECTOR;
    assert!(fs::read(daemon.path("printed")).unwrap() == image[source.clone()], "a wrong read");
    image.copy_within(source, DESTINATION * SECTOR);
    assert!(fs::read(daemon.path("boot.raw")).unwrap() == image, "a wrong write");
}
