//! Wrong keys, wrong settings and wrong bases under a `crypt`.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;

use rig::blk::pattern;
use rig::remote::NbdServer;
use rig::{Cryptsetup, Daemon, QemuImg, WAIT_TIMEOUT, program, require, wait_until};

use super::{MIB, export, file, get, put, volume};
use crate::{Operator, assert_says, stopped};

const LUKS: &str = "format = 'luks2', key_file = 'k1'";

fn crypt(name: &str, base: &str, keys: &str) -> String {
    format!("bdev.{name} = {{ kind = 'crypt', base = '{base}', {keys} }}\n")
}

/// The exported crypt `c` on the file `f`.
fn disk(keys: &str) -> String {
    [file("f"), crypt("c", "f", keys), export("c")].concat()
}

fn with_keys() -> Daemon {
    let daemon = stopped();
    daemon.write("k1", pattern(1, 0..64));
    daemon.write("k2", pattern(2, 0..64));
    daemon
}

fn serving(topology: &str) -> Daemon {
    let mut daemon = with_keys();
    daemon.run(topology).unwrap();
    put(&daemon, "c", 1);
    daemon
}

fn blank(daemon: &Daemon, name: &str) -> File {
    let file = File::create(daemon.path(name)).unwrap();
    file.set_len(64 * u64::from(MIB)).unwrap();
    file
}

fn contents(daemon: &Daemon, name: &str) -> Vec<u8> {
    fs::read(daemon.path(name)).unwrap()
}

#[track_caller]
fn assert_restart_fails(daemon: &mut Daemon, words: &str) {
    daemon.run_without_file().unwrap();
    assert_says(&daemon.ok("status"), &["failed", words]);
    assert_eq!(get(daemon, "c"), None);
}

#[test]
fn a_plain_disk_refuses_another_key_or_setting_even_by_force_and_serves_on() {
    let daemon = serving(&disk("key_file = 'k1', sector_size = 4096"));
    daemon.write("short", pattern(1, 0..32));
    for (flags, words) in [
        ("--key-file k2", "another key"),
        ("--key-file short", "another key"),
        ("--key-file short --cipher aes-cbc-essiv:sha256", "give aes-xts-plain64"),
        ("--sector-size 512", "give 4096"),
        ("--iv-offset 8", "iv_offset = 0"),
        ("--iv-large-sectors", "iv_large_sectors = false"),
    ] {
        for how in ["--dry-run", "--force"] {
            let complaint = daemon.refused(&format!("set crypt c {flags} {how}"));
            assert_says(&complaint, &[words]);
            assert!(!complaint.contains("erase"), "{complaint}");
        }
        assert_eq!(get(&daemon, "c"), Some(vec![1]));
    }
    daemon.write("copy", pattern(1, 0..64));
    daemon.ok("set crypt c --key-file copy --discard --force");
    assert_eq!(get(&daemon, "c"), Some(vec![1]));
}

#[test]
fn a_key_file_that_was_overwritten_is_refused_until_it_is_put_back_or_adopted() {
    let mut daemon = serving(&disk("key_file = 'k1'"));
    daemon.write("k1", pattern(2, 0..64));
    assert_says(&daemon.refused("set crypt c --discard --force"), &["another key"]);
    daemon.ok("upgrade --drain-timeout 60s");
    assert_eq!(get(&daemon, "c"), Some(vec![1]));
    daemon.terminate().unwrap();
    assert_restart_fails(&mut daemon, "another key");

    daemon.write("k1", pattern(1, 0..64));
    daemon.ok("apply topology.toml");
    assert_eq!(get(&daemon, "c"), Some(vec![1]));
    daemon.ok("set crypt c --key-file k2 --adopt c --force");
    assert_says(&daemon.refused("set crypt c --key-file k1 --force"), &["another key"]);
    daemon.ok("set crypt c --key-file k1 --adopt c --force");
    assert_eq!(get(&daemon, "c"), Some(vec![1]));
}

#[test]
fn a_plain_disk_is_remembered_under_other_names_and_paths_for_as_long_as_it_holds_data() {
    let daemon = serving(&disk("key_file = 'k1'"));
    let apply = |base: &str, key: &str| {
        let keys = format!("key_file = '{key}'");
        daemon.write("t.toml", [file(base), crypt("d", base, &keys), export("d")].concat());
        "apply t.toml --prune --force"
    };
    assert_says(&daemon.refused(apply("f", "k2")), &["bdev \"c\"", "another key"]);
    daemon.write("none.toml", "version = 1");
    daemon.ok("apply none.toml --prune --force");
    assert_says(&daemon.refused(apply("f", "k2")), &["another key"]);
    fs::rename(daemon.path("f.raw"), daemon.path("g.raw")).unwrap();
    assert_says(&daemon.refused(apply("g", "k2")), &["another key"]);
    daemon.ok(apply("g", "k1"));
    assert_eq!(get(&daemon, "d"), Some(vec![1]));

    daemon.ok("apply none.toml --prune --force");
    blank(&daemon, "g.raw");
    daemon.ok(apply("g", "k2"));
}

#[test]
fn a_plain_disk_whose_base_is_blank_or_another_is_not_served() {
    let other = [file("g"), crypt("d", "g", "key_file = 'k2'"), export("d")].concat();
    let mut daemon = serving(&(disk("key_file = 'k1'") + &other));
    put(&daemon, "d", 2);
    let noted = || {
        let records = fs::read_to_string(daemon.path("state/crypt.json"))?;
        Ok((records.matches("\"data_at\": 0").count() == 2).then_some(()))
    };
    wait_until("the first writes to be noted", WAIT_TIMEOUT, noted).unwrap();
    daemon.kill().unwrap();
    let own = contents(&daemon, "f.raw");

    blank(&daemon, "f.raw");
    assert_restart_fails(&mut daemon, "is now blank");
    daemon.kill().unwrap();
    daemon.write("f.raw", contents(&daemon, "g.raw"));
    assert_restart_fails(&mut daemon, "holds the disk of bdev \"d\"");
    daemon.kill().unwrap();
    daemon.write("f.raw", &own);
    daemon.run_without_file().unwrap();
    assert_eq!(get(&daemon, "c"), Some(vec![1]));
    daemon.terminate().unwrap();
    blank(&daemon, "f.raw").write_all_at(&pattern(3, 0..MIB as usize), 0).unwrap();
    assert_restart_fails(&mut daemon, "holds another disk");
}

#[test]
fn a_new_crypt_leaves_a_filesystem_alone_unless_it_is_erased() {
    for keys in ["key_file = 'k1'", LUKS] {
        let mut daemon = with_keys();
        blank(&daemon, "f.raw");
        let Some(mkfs) = require(program("mkfs.ext4")) else { return };
        assert!(Command::new(mkfs).arg("-q").arg(daemon.path("f.raw")).status().unwrap().success());
        let before = contents(&daemon, "f.raw");
        daemon.run(&file("f")).unwrap();
        daemon.write("t.toml", disk(keys));
        for flags in ["--dry-run", "--force", "--adopt c"] {
            let complaint = daemon.refused(&format!("apply t.toml {flags}"));
            assert_says(&complaint, &["ext4 filesystem", "left untouched"]);
        }
        let lacking = "pool.p = { base = 'c' }\nbdev.v = { kind = 'lvol', pool = 'p' }";
        daemon.write("fails.toml", [&file("f"), &crypt("c", "f", keys), lacking].concat());
        daemon.refused("apply fails.toml --erase c");
        assert!(contents(&daemon, "f.raw") == before);

        daemon.ok("apply t.toml --erase c");
        put(&daemon, "c", 1);
        daemon.kill().unwrap();
        daemon.restart().unwrap();
        assert_eq!(get(&daemon, "c"), Some(vec![1]));
    }
}

#[test]
fn ciphertext_with_a_short_magic_number_is_no_filesystem() {
    let mut daemon = with_keys();
    let mut noise = pattern(3, 0..MIB as usize);
    noise[..4].copy_from_slice(b"XFSB");
    noise[510..512].copy_from_slice(b"\x55\xaa");
    blank(&daemon, "f.raw").write_all_at(&noise, 0).unwrap();
    daemon.run(&disk("key_file = 'k1'")).unwrap();
}

#[test]
fn what_spdk_has_encrypted_is_not_served_as_noise() {
    let mut daemon = stopped();
    daemon.write("k1", Vec::from_iter(0..32));
    // Zeros under that key with 1 in the upper half of the tweak, as computed with OpenSSL.
    let sector = include_bytes!("spdk-sector-1.bin");
    blank(&daemon, "f.raw").write_all_at(sector, 512).unwrap();
    let complaint = daemon.run(&disk("key_file = 'k1'")).unwrap_err().to_string();
    assert_says(&complaint, &["SPDK has encrypted the base"]);
}

#[test]
fn cryptsetup_opens_and_changes_a_new_luks2_volume() {
    let cbc =
        "format = 'luks', key_file = 'k1', cipher = 'aes-cbc-essiv:sha256', sector_size = 4096";
    for (keys, secret, words) in [
        (LUKS, "k1", ["aes-xts-plain64", "sector: 512 ", "PBKDF:      pbkdf2"]),
        (cbc, "k1", ["cipher: aes-cbc-essiv:sha256", "sector: 4096 ", "16777216"]),
        (
            "format = 'luks2', passphrase_file = 'line'",
            "words",
            ["argon2id", "sector: 512 ", "0: "],
        ),
    ] {
        let mut daemon = with_keys();
        let Some(cryptsetup) = require(Cryptsetup::new(daemon.dir())) else { return };
        daemon.write("line", "open sesame\n");
        daemon.write("words", "open sesame");
        daemon.run(&disk(keys)).unwrap();
        put(&daemon, "c", 1);
        let status = daemon.status()["bdev"]["c"].take();
        daemon.terminate().unwrap();
        let dump = cryptsetup.run("luksDump f.raw").unwrap();
        assert_says(&dump, &words);
        assert_says(&dump, &[status["uuid"].as_str().unwrap()]);
        cryptsetup.run(&format!("luksAddKey f.raw k2 -d {secret} {}", Cryptsetup::PBKDF2)).unwrap();
        daemon.run(&disk("format = 'luks2', key_file = 'k2', key_slot = 1")).unwrap();
        assert_eq!(get(&daemon, "c"), Some(vec![1]));
    }
}

#[test]
fn a_luks2_volume_is_never_made_over_data_and_goes_with_a_change_that_fails() {
    let mut daemon = with_keys();
    daemon.run("").unwrap();
    let stack = [&file("f"), &crypt("c", "f", LUKS), "pool.p = { base = 'c' }\n"].concat();
    daemon.write("t.toml", stack.clone() + &volume("v"));
    blank(&daemon, "f.raw").write_all_at(&[1], 33_333_333).unwrap();
    assert_says(&daemon.refused("apply t.toml --force"), &["data at byte 33333333"]);

    blank(&daemon, "f.raw");
    daemon.write("fails.toml", stack + "bdev.v = { kind = 'lvol', pool = 'p' }");
    assert_says(&daemon.refused("apply fails.toml"), &["has no volume"]);
    assert!(contents(&daemon, "f.raw") == vec![0; 64 * MIB as usize]);
    daemon.ok("apply t.toml");
    put(&daemon, "v", 1);
    daemon.kill().unwrap();
    daemon.run_without_file().unwrap();
    assert_eq!(get(&daemon, "v"), Some(vec![1]));
}

#[test]
fn a_known_luks_volume_is_neither_made_afresh_nor_swapped() {
    let mut daemon = serving(&[disk(LUKS), file("g"), crypt("d", "g", LUKS), export("d")].concat());
    put(&daemon, "d", 2);
    daemon.terminate().unwrap();
    blank(&daemon, "f.raw");
    assert_restart_fails(&mut daemon, "which is blank");
    for line in ["apply topology.toml --force", "set crypt c --force", "set crypt c --adopt c"] {
        assert_says(&daemon.refused(line), &["which is blank"]);
    }
    daemon.terminate().unwrap();
    daemon.write("f.raw", contents(&daemon, "g.raw"));
    assert_restart_fails(&mut daemon, "holds the LUKS volume");
    daemon.ok("apply topology.toml --adopt c");
    assert_eq!(get(&daemon, "c"), Some(vec![2]));
}

#[test]
fn a_disk_whose_server_is_away_at_a_start_is_served_once_that_is_back() {
    let Some(_) = require(program("nbdkit")) else { return };
    for keys in ["key_file = 'k1'", LUKS] {
        let mut daemon = with_keys();
        blank(&daemon, "n.raw");
        let serve = |it: &Daemon| NbdServer::nbdkit(&it.path("server"), ["file", "n.raw"]).unwrap();
        let server = serve(&daemon);
        let remote = "bdev.n = { kind = 'nbd', uri = 'nbd+unix:///?socket=server' }\n";
        daemon.run(&[remote, &crypt("c", "n", keys), &export("c")].concat()).unwrap();
        put(&daemon, "c", 1);
        daemon.terminate().unwrap();
        drop(server);
        daemon.run_without_file().unwrap();
        let _server = serve(&daemon);
        let read = wait_until("the disk to start", WAIT_TIMEOUT, || Ok(get(&daemon, "c")));
        assert_eq!(read.unwrap(), [1]);
    }
}

#[test]
fn disks_on_ram_start_afresh_each_time() {
    for keys in ["key_file = 'k1'", LUKS] {
        let ram = "bdev.r = { kind = 'ram', size = '4M' }\n";
        let mut daemon = serving(&[ram, &crypt("c", "r", keys), &export("c")].concat());
        daemon.refused("set crypt c --key-file k2 --force");
        daemon.terminate().unwrap();
        daemon.write("k1", pattern(3, 0..64));
        daemon.run_without_file().unwrap();
        put(&daemon, "c", 2);
    }
}

#[test]
fn luks1_is_exchanged_with_qemu_img() {
    const SECRET: &str = "--object secret,id=s,file=line";
    for (keys, options) in [
        ("format = 'luks1', key_file = 'line'", ""),
        ("format = 'luks', passphrase_file = 'line'", ",cipher-mode=cbc,hash-alg=sha1"),
        ("format = 'luks2', key_file = 'line'", ",cipher-mode=cbc,ivgen-alg=essiv"),
    ] {
        let mut daemon = stopped();
        daemon.write("line", "open sesame\n");
        daemon.write("in.raw", vec![7; MIB as usize]);
        let options = format!("key-secret=s,iter-time=10{options}");
        let Some(qemu_img) = require(QemuImg::new(daemon.dir())) else { return };
        qemu_img.run(&format!("convert {SECRET} -O luks -o {options} in.raw f.raw")).unwrap();
        let topology = |keys| disk(keys).replace(", size = '64M'", "");
        daemon.write("k1", pattern(1, 0..64));
        let complaint = daemon.run(&topology("key_file = 'k1'")).unwrap_err().to_string();
        assert_says(&complaint, &["set format = \"luks1\""]);

        daemon.run(&topology(keys)).unwrap();
        assert_eq!(daemon.status()["bdev"]["c"]["format"], "luks1");
        assert_eq!(get(&daemon, "c"), Some(vec![7]));
        put(&daemon, "c", 8);
        daemon.terminate().unwrap();
        let source = "--image-opts driver=luks,key-secret=s,file.filename=f.raw";
        qemu_img.run(&format!("convert {SECRET} {source} -O raw out.raw")).unwrap();
        assert!(contents(&daemon, "out.raw") == vec![8; MIB as usize]);
    }
}
