//! `image import` and `image export`, against qemu-img.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::{Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use rig::blk::pattern;
use rig::{Daemon, Process, WAIT_TIMEOUT, program, require, wait_until};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::process::Signal;
use serde_json::{Value, json};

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

/// Writes `endless`: a qcow2 image of a tebibyte, in which each 4 KiB is the same cluster of zeros.
/// Only reading them all shows that they are zeros, so no test sees its import end.
pub(crate) fn write_endless(daemon: &Daemon) {
    let [data, l2, l1] = [1_u64, 2, 3].map(|cluster| (cluster << 12).to_be_bytes());
    let mut image = [&b"QFI\xfb\0\0\0\x02"[..], &[0; 8184]].concat();
    image[20..24].copy_from_slice(&12_u32.to_be_bytes());
    image[24..32].copy_from_slice(&(1_u64 << 40).to_be_bytes());
    image[36..40].copy_from_slice(&(1_u32 << 19).to_be_bytes());
    image[40..48].copy_from_slice(&l1);
    daemon.write("endless", [image, data.repeat(512), l2.repeat(1 << 19)].concat());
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
    write_endless(&daemon);
    for (signal, job, end) in [(Signal::INT, 1, "was cancelled"), (Signal::KILL, 2, "has failed")] {
        let mut command = daemon.command("image import endless new -f qcow2".split(' '));
        command.stderr(Stdio::null());
        let mut import = Process::spawn_nicely(command).unwrap();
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

#[test]
fn many_batches_keep_their_places_and_holes_in_any_file_are_not_read() {
    let Some(_) = require(program("qemu-img")) else { return };
    let daemon = start(&POOL.replace("8MiB", "128MiB"));
    let disk = File::create(daemon.path("disk.raw")).unwrap();
    disk.write_all_at(&pattern(1, 0..9 * MIB), (509 << 20) + 512).unwrap();
    for index in 0..300 {
        disk.write_all_at(&pattern(2, 0..512), index * 41 * 512).unwrap();
    }
    disk.set_len(1 << 40).unwrap();
    qemu(
        &daemon,
        "qemu-img create -f qcow2 -b disk.raw -F raw backed
        qemu-img create -f qcow2 -o preallocation=metadata allocated 1G
        qemu-io -f qcow2 -c write+-P5+700M+4k allocated",
    );
    for name in ["backed", "allocated"] {
        daemon.ok(&format!("image import {name} {name} -f qcow2 --allow-backing"));
        daemon.ok(&format!("image export {name} {name}.out -f qcow2"));
        qemu(&daemon, &format!("qemu-img check -f qcow2 {name}.out"));
        qemu(&daemon, &format!("qemu-img compare -f qcow2 -F qcow2 {name} {name}.out"));
    }
}

fn memfd(len: u64, seals: SealFlags) -> File {
    let file = File::from(memfd_create("buffer", MemfdFlags::ALLOW_SEALING).unwrap());
    file.set_len(len).unwrap();
    fcntl_add_seals(&file, seals).unwrap();
    file
}

#[test]
fn a_program_moves_pieces_in_base64_or_in_a_sealed_buffer() {
    let daemon = start(POOL);
    let mut client = rpc::Client::connect(daemon.control_socket()).unwrap();
    let mut call = |method: &str, params: Value, buffer: Option<&File>| {
        let result = client.call_with::<Value>(method, params, buffer.map(AsFd::as_fd));
        result.map_err(|error| error.to_string())
    };
    let begun = call("image_begin_import", json!({ "name": "new", "size": MIB }), None).unwrap();
    let write =
        |pieces: Value| json!({ "transfer": begun["transfer"], "pieces": pieces, "flush": true });
    let shared =
        |start: u64, end: u64| json!({ "offset": 4096, "shared": { "start": start, "end": end } });
    let inline = json!({ "offset": 0, "data": BASE64_STANDARD.encode([1; 4096]) });
    let buffer = memfd(1 << 16, SealFlags::SHRINK);
    buffer.write_all_at(&[2; 4096], 512).unwrap();
    call("image_write", write(json!([inline])), None).unwrap();
    call("image_write", write(json!([shared(512, 4608)])), Some(&buffer)).unwrap();

    let (unsealed, huge) = (memfd(1 << 16, SealFlags::empty()), memfd(17 << 20, SealFlags::SHRINK));
    for (pieces, buffer, words) in [
        (json!([shared(0, 512)]), None, "none has come"),
        (json!([shared(0, 512)]), Some(&unsealed), "F_SEAL_SHRINK"),
        (json!([shared(0, 512)]), Some(&huge), "to 16MiB"),
        (json!([shared(512, 0)]), Some(&buffer), "not within"),
        (json!([shared(0, u64::MAX)]), Some(&buffer), "not within"),
        (json!(vec![shared(0, 1 << 16); 2]), Some(&buffer), "too much"),
        (json!(vec![shared(0, 0); 1025]), Some(&buffer), "too much"),
        (json!([{ "offset": 0 }]), None, "does not say"),
    ] {
        assert_says(&call("image_write", write(pieces), buffer).unwrap_err(), &[words]);
    }
    call("image_finish_import", json!({ "transfer": begun["transfer"] }), None).unwrap();

    let begun = call("image_begin_export", json!({ "name": "new" }), None).unwrap();
    let read = json!({ "transfer": begun["transfer"], "offset": 0 });
    let expected = [[1; 4096], [2; 4096]].concat();
    let pieces = json!([{ "offset": 0, "data": BASE64_STANDARD.encode(&expected) }]);
    assert_eq!(
        call("image_read", read.clone(), None),
        Ok(json!({ "pieces": pieces, "next": MIB }))
    );
    let piece = call("image_read", read, Some(&buffer)).unwrap()["pieces"][0].take();
    let mut bytes = vec![0; 8192];
    buffer.read_exact_at(&mut bytes, piece["shared"]["start"].as_u64().unwrap()).unwrap();
    assert!(piece["offset"] == 0 && bytes == expected);
}

#[test]
fn an_export_goes_on_through_an_upgrade() {
    let daemon = start(&POOL.replace("8MiB", "64MiB"));
    let data = pattern(3, 0..MIB).repeat(32);
    daemon.write("disk.raw", &data);
    daemon.ok("image import disk.raw disk -f raw");
    let mut command = daemon.command("image export disk copy.raw -f raw".split(' '));
    command.stdout(Stdio::null());
    let mut export = Process::spawn(command).unwrap();
    let has_begun =
        || Ok((volumes(&daemon).len() > 1 || daemon.path("copy.raw").exists()).then_some(()));
    wait_until("the export", WAIT_TIMEOUT, has_begun).unwrap();
    daemon.ok("upgrade --drain-timeout 60s");
    assert!(export.wait(WAIT_TIMEOUT).unwrap().success());
    assert!(fs::read(daemon.path("copy.raw")).unwrap() == data);
    assert_eq!(volumes(&daemon), ["disk"]);
}

#[test]
fn an_import_whose_writes_were_lost_with_the_journal_is_never_finished() {
    let mut daemon = start(POOL);
    let call = |daemon: &Daemon, method: &str, params: Value| {
        rpc::Client::connect(daemon.control_socket()).unwrap().call::<Value>(method, params)
    };
    let begun = call(&daemon, "image_begin_import", json!({ "name": "new", "size": MIB })).unwrap();
    let (transfer, data) = (&begun["transfer"], BASE64_STANDARD.encode([1; 4096]));
    let pieces = json!([{ "offset": 0, "data": data }]);
    call(&daemon, "image_write", json!({ "transfer": transfer, "pieces": pieces })).unwrap();
    daemon.kill().unwrap();
    for file in fs::read_dir(daemon.state_dir()).unwrap().map(|file| file.unwrap().path()) {
        if file.extension().is_some_and(|it| it == "journal") {
            fs::remove_file(file).unwrap();
        }
    }
    daemon.restart().unwrap();
    assert!(call(&daemon, "image_finish_import", json!({ "transfer": transfer })).is_err());
    assert_says(&daemon.refused("job wait 1"), &["without its last writes"]);
    assert_eq!(volumes(&daemon), [""; 0]);
}
