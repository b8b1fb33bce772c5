//! `image import` and `image export`, against qemu-img.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::{Command, Stdio};

use rig::blk::pattern;
use rig::{Daemon, Process, WAIT_TIMEOUT, program, require, wait_until};
use rustix::process::Signal;
use serde_json::Value;

use crate::{Operator, assert_says, start};

const MIB: usize = 1 << 20;
const POOL: &str = "
    bdev.store = { kind = 'file', path = 'store.raw', size = '8MiB' }
    pool.main = { base = 'store', cluster_size = '64K' }";

/// A daemon with a pool, and `disk.raw`: a sparse gibibyte with a little data, some of it in text.
fn prepared() -> Option<Daemon> {
    require(program("qemu-img"))?;
    let daemon = start(POOL);
    let disk = File::create(daemon.path("disk.raw")).unwrap();
    disk.write_all_at(&pattern(1, 0..MIB / 8), 512).unwrap();
    disk.write_all_at(&b"compressible".repeat(10_000), (2 * MIB - 4096) as u64).unwrap();
    disk.write_all_at(&vec![0; MIB], 100 << 20).unwrap();
    disk.write_all_at(&pattern(2, 0..512), (1 << 30) - 512).unwrap();
    Some(daemon)
}

/// Runs one of QEMU's tools for each line.
fn qemu(daemon: &Daemon, lines: &str) {
    for line in lines.lines() {
        let mut words = line.split_whitespace().map(|word| word.replace('+', " "));
        let mut command = Command::new(program(&words.next().unwrap()).unwrap());
        command.args(words).current_dir(daemon.dir());
        Process::stdout_of(command, WAIT_TIMEOUT).expect(line);
    }
}

fn volumes(daemon: &Daemon) -> Vec<String> {
    let listed: Vec<Value> = serde_json::from_str(&daemon.ok("lvol list --json")).unwrap();
    listed.iter().map(|volume| volume["name"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn each_layout_comes_back_the_same_and_sparse() {
    let Some(daemon) = prepared() else { return };
    qemu(
        &daemon,
        "qemu-img convert -f raw -O qcow2 -c disk.raw zlib
        qemu-img convert -f raw -O qcow2 -c -o compat=0.10,cluster_size=512 disk.raw old
        qemu-img convert -f raw -O qcow2 -c -o compression_type=zstd disk.raw zstd
        qemu-img create -f qcow2 -b old -F qcow2 -o compat=0.10 older
        qemu-img create -f qcow2 -b zlib -F qcow2 middle 2G
        qemu-io -f qcow2 -c write+-z+0+64k -c write+-P7+1500M+4k middle
        qemu-img create -f qcow2 -b middle -F qcow2 -o data_file=data top
        qemu-io -f qcow2 -c write+-P9+2M+512 top",
    );
    for (name, format, flags) in [
        ("disk.raw", "raw", ""),
        ("zlib", "qcow2", " --snapshot"),
        ("old", "qcow2", " --pool main"),
        ("zstd", "qcow2", ""),
        ("older", "qcow2", " --allow-backing"),
        ("top", "qcow2", " --allow-backing --allow-data-file"),
    ] {
        daemon.ok(&format!("image import {name} {name} --format {format}{flags}"));
        for out in ["raw", "qcow2"] {
            daemon.ok(&format!("image export {name} {name}.{out} -f {out}"));
            qemu(&daemon, &format!("qemu-img compare -f {format} -F {out} {name} {name}.{out}"));
            assert!(daemon.path(format!("{name}.{out}")).metadata().unwrap().blocks() < 4096);
        }
        qemu(&daemon, &format!("qemu-img check -f qcow2 {name}.qcow2"));
    }
    assert_eq!(volumes(&daemon), ["disk.raw", "old", "older", "top", "zlib", "zstd"]);
    assert_says(&daemon.refused("image import old zlib -f qcow2"), &["already has a volume"]);
    assert_says(&daemon.refused("image export old zlib -f raw"), &["\"zlib\" exists"]);

    daemon.write("odd", [7; 513]);
    daemon.ok("image import odd odd -f raw");
    daemon.ok("image export odd even -f raw");
    assert_eq!(fs::read(daemon.path("even")).unwrap(), [&[7; 513][..], &[0; 511]].concat());
}

#[test]
fn random_chains_of_subclusters_and_compression_read_as_qemu_reads_them() {
    let Some(daemon) = prepared() else { return };
    let mut rng = fastrand::Rng::with_seed(1);
    for round in 0..4 {
        qemu(
            &daemon,
            "qemu-img convert -f raw -O raw disk.raw layer0\nqemu-img resize -f raw --shrink layer0 100k",
        );
        for layer in 1..=3 {
            let (cluster, kib) = ([16, 64, 256][rng.usize(..3)], 768 + 256 * rng.usize(..3));
            let options = format!(
                "cluster_size={cluster}k,extended_l2={},compression_type={}",
                ["on", "on", "off"][(round + layer) % 3],
                ["zstd", "zlib"][rng.usize(..2)],
            );
            let compressed = cluster * rng.usize(..768 / cluster);
            let mut writes = format!("-c write+-c+-P{layer}+{compressed}k+{cluster}k");
            for _ in 0..20 {
                let how = if rng.bool() { "-z".into() } else { format!("-P{}", rng.u8(1..)) };
                let (offset, len) = (512 * rng.usize(..1400), 512 * rng.usize(1..40));
                writes += &format!(" -c write+{how}+{offset}+{len}");
            }
            let (below, format) = (layer - 1, if layer == 1 { "raw" } else { "qcow2" });
            qemu(&daemon, &format!(
                "qemu-img create -f qcow2 -b layer{below} -F {format} -o {options} layer{layer} {kib}k
                qemu-io -f qcow2 -t unsafe {writes} layer{layer}"
            ));
        }
        daemon.ok(&format!("image import layer3 v{round} -f qcow2 --allow-backing"));
        daemon.ok(&format!("image export v{round} back{round} -f raw"));
        qemu(&daemon, &format!("qemu-img compare -f qcow2 -F raw layer3 back{round}"));
    }
}

#[test]
fn an_image_that_cannot_be_trusted_or_read_is_refused_and_leaves_nothing() {
    let Some(daemon) = prepared() else { return };
    daemon.write("noise", pattern(3, 0..8 * MIB));
    qemu(&daemon, "qemu-img create -f qcow2 -b disk.raw -F raw backed
        qemu-img create -f qcow2 -u -b pool -F qcow2 loop 1M
        qemu-img create -f qcow2 -u -b loop -F qcow2 pool 1M
        qemu-img create -f qcow2 -u -b disk.raw -F vmdk unknown 1M
        qemu-img create -f qcow2 -o data_file=data apart 1M
        qemu-img convert -f raw -O qcow2 -c -o compression_type=zstd disk.raw zstd
        qemu-img create -f qcow2 --object secret,id=s,data=x -o encrypt.format=aes,encrypt.key-secret=s secret 1M
        qemu-img convert -f raw -O qcow2 disk.raw whole");
    let whole = fs::read(daemon.path("whole")).unwrap();
    daemon.write("short", &whole[..whole.len() - 512]);
    let zstd = fs::read(daemon.path("zstd")).unwrap();
    daemon.write("zstd", &zstd[..zstd.len() - 1024]);
    daemon.write("shorter", &whole[..4 << 16]);
    for (arguments, words) in [
        ("backed", "has the backing file \"disk.raw\"; if you trust"),
        ("loop --allow-backing", "in a loop"),
        ("unknown --allow-backing", "never guessed"),
        ("apart --allow-backing", "--allow-data-file"),
        ("zstd", "cut short"),
        ("secret", "is encrypted"),
        ("short", "cut short"),
        ("shorter", "cut short"),
        ("disk.raw", "no qcow2 image"),
        ("state", "no regular file"),
        ("store.raw", "is open for writing"),
    ] {
        assert_says(&daemon.refused(&format!("image import -f qcow2 {arguments} new")), &[words]);
    }
    assert_says(&daemon.refused("image import -f raw noise new"), &["does not fit"]);
    assert_eq!(daemon.try_cli(["image", "import", "whole", "new"]).unwrap().status.code(), Some(2));
    assert_eq!(volumes(&daemon), [""; 0]);
}

#[test]
fn damage_anywhere_in_an_images_tables_ends_in_a_verdict() {
    let Some(daemon) = prepared() else { return };
    qemu(
        &daemon,
        "qemu-img create -f qcow2 -o cluster_size=512 sound 64k
        qemu-io -f qcow2 -c write+-c+0+512 -c write+512+512 -c write+-z+40k+1k sound",
    );
    let (sound, mut rng) = (fs::read(daemon.path("sound")).unwrap(), fastrand::Rng::with_seed(1));
    let has_data = |at: &usize| sound[at / 8 * 8..].iter().take(8).any(|&byte| byte != 0);
    let places: Vec<_> =
        (0..sound.len()).filter(|at| *at < 112 || at % 512 < 16 && has_data(at)).collect();
    for round in 0..40 {
        let mut damaged = sound.clone();
        for _ in 0..2 {
            damaged[places[rng.usize(..places.len())]] = [0, 1, 0x40, 0x80, 0xff][rng.usize(..5)];
        }
        daemon.write("damaged", damaged);
        let output = daemon.try_cli(["image", "import", "-fqcow2", "damaged", "new"]).unwrap();
        match output.status.code() {
            Some(0) => drop(daemon.ok("lvol delete new")),
            code => {
                assert_eq!(code, Some(1), "{round}: {}", String::from_utf8_lossy(&output.stderr))
            }
        }
    }
    assert_eq!(volumes(&daemon), [""; 0]);
}

#[test]
fn an_interrupted_import_never_has_the_volumes_name() {
    let Some(daemon) = prepared() else { return };
    // A tebibyte to look through: its tables refer to a file of holes.
    qemu(&daemon, "qemu-img create -f qcow2 -u -b holes -F raw endless 1T");
    File::create(daemon.path("holes")).unwrap().set_len(1 << 40).unwrap();
    for (signal, job, end) in [(Signal::INT, 1, "was cancelled"), (Signal::KILL, 2, "has failed")] {
        let mut command =
            daemon.command("image import endless new -f qcow2 --allow-backing".split(' '));
        command.stderr(Stdio::null());
        let mut import = Process::spawn(command).unwrap();
        let name = wait_until("the import", WAIT_TIMEOUT, || Ok(volumes(&daemon).pop())).unwrap();
        assert!(name.starts_with("new.partial-"), "{name}");
        import.signal(signal).unwrap();
        assert!(!import.wait(WAIT_TIMEOUT).unwrap().success());
        assert_says(&daemon.refused(&format!("job wait {job}")), &[end]);
        assert_eq!(volumes(&daemon), [""; 0]);
    }
    daemon.ok("image import disk.raw new -f raw");
    assert_eq!(volumes(&daemon), ["new"]);
}

#[test]
fn a_disk_in_use_is_exported_only_through_a_snapshot() {
    let daemon = start(&format!(
        "{POOL}{}
        [bdev.root]\nkind = 'lvol'\npool = 'main'\nsize = '1M'
        [blk.vdb]\nbdev = 'root'\nsocket = 'vdb.sock'",
        crate::RAM
    ));
    let (mut ram, mut volume) = (daemon.attach("vda.sock"), daemon.attach("vdb.sock"));
    ram.fill(1).unwrap();
    volume.fill(2).unwrap();
    assert_says(&daemon.refused("image export ram ram.raw -f raw"), &["through blk.vda"]);
    assert_says(&daemon.refused("image export store pool.raw -f raw"), &["may change"]);
    drop(ram);
    daemon.await_connected("vda", false);
    for (name, seed) in [("ram", 1), ("root", 2)] {
        daemon.ok(&format!("image export {name} {name}.raw -f raw"));
        assert!(fs::read(daemon.path(format!("{name}.raw"))).unwrap() == pattern(seed, 0..MIB));
    }
    assert_eq!(volumes(&daemon), ["root"]);
}
