//! Encrypted disks and their key files.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use rig::{Cryptsetup, Daemon};

use crate::{FILE, Operator, assert_says, stopped};

/// Text, so that it would show wherever it leaked.
const KEY: &str = "sesame-0123456789abcdefghijklmno";

fn topology(keys: &str) -> String {
    let device = FILE.replace("bdev = \"image\"", "bdev = 'secret'").replace("size = \"1MiB\"", "");
    format!("{device}[bdev.secret]\nkind = 'crypt'\nbase = 'image'\n{keys}")
}

fn write_secret(daemon: &Daemon, name: &str, contents: &str) {
    daemon.write(name, contents);
    fs::set_permissions(daemon.path(name), Permissions::from_mode(0o600)).unwrap();
}

fn with_files() -> Daemon {
    let daemon = stopped();
    write_secret(&daemon, "key", KEY);
    write_secret(&daemon, "line", &format!("{KEY}\n"));
    daemon.write("disk.raw", vec![0; 1 << 20]);
    daemon
}

#[test]
fn check_finds_mistakes_in_keys_and_key_files() {
    let dir = with_files();
    dir.write("empty", "");
    rustix::fs::mkfifoat(rustix::fs::CWD, dir.path("pipe"), rustix::fs::Mode::RWXU).unwrap();
    for (keys, words) in [
        ("", "\"key_file\" is missing"),
        ("key_file = 'absent'", "absent\" does not exist"),
        ("key_file = 'line'", "has 33 bytes, and aes-xts-plain64 takes 32, 48 or 64"),
        ("key_file = 'empty'", "is empty"),
        ("key_file = 'pipe'", "no regular file"),
        ("key_file = 'key'\ncipher = 'aes-xts-plain'", "did you mean \"aes-xts-plain64\""),
        ("key_file = 'key'\nsector_size = 4096\niv_offset = 1", "multiple of 8"),
        ("passphrase_file = 'line'", "set format = \"luks2\""),
        ("format = 'luks2'\nkey_file = 'key'\npassphrase_file = 'line'", "give one"),
        ("format = 'luks2'\nkey_file = 'key'\niv_large_sectors = true", "header settles this"),
        ("format = 'luks2'\nkey_file = 'key'\nkey_slot = 32", "give 0 to 31"),
    ] {
        dir.write("t.toml", topology(keys));
        let complaint = dir.refused("check t.toml");
        assert_says(&complaint, &["bdev.secret", words]);
        assert!(!complaint.contains("sesame"), "{complaint}");
    }
}

#[test]
fn a_key_file_that_others_can_read_gets_a_warning() {
    let mut daemon = with_files();
    daemon.run("").unwrap();
    daemon.write("t.toml", topology("key_file = 'key'"));
    assert_eq!(daemon.warned("check t.toml"), "");
    fs::set_permissions(daemon.path("key"), Permissions::from_mode(0o644)).unwrap();
    let warnings = [daemon.warned("check t.toml"), daemon.warned("apply t.toml")];
    for said in warnings.into_iter().chain([daemon.ok("status")]) {
        assert_says(&said, &["key\" can be read by other users", "chmod go="]);
    }
}

#[test]
fn a_plain_disk_grows_and_survives_a_restart_and_its_key_shows_nowhere() {
    let mut daemon = with_files();
    daemon.run(&topology("key_file = 'key'")).unwrap();
    let mut vm = daemon.attach("vdb.sock");
    vm.fill(1).unwrap();
    let respelled = daemon.ok("set crypt secret --cipher aes-xts-plain64 --sector-size 512");
    assert_eq!(respelled, "update bdev.secret (cipher, sector_size)\n");
    daemon.ok("set file image --size 2M");
    let status = &daemon.status()["bdev"]["secret"];
    assert_eq!(
        (&status["size"], &status["cipher"]),
        (&(2 << 20).into(), &"aes-xts-plain64".into())
    );
    vm.check(1).unwrap();
    drop(vm);
    daemon.await_connected("vdb", false);
    daemon.attach("vdb.sock").fill(2).unwrap();

    daemon.kill().unwrap();
    daemon.run_without_file().unwrap();
    daemon.attach("vdb.sock").check(2).unwrap();
    let mut said =
        ["config", "status", "status --json", "stats"].map(|line| daemon.ok(line)).concat();
    let mut paths = vec![daemon.state_dir()];
    while let Some(path) = paths.pop() {
        match fs::read_dir(&path) {
            Ok(entries) => paths.extend(entries.map(|entry| entry.unwrap().path())),
            Err(_) => said += &fs::read_to_string(path).unwrap(),
        }
    }
    assert!(!(said + &daemon.log()).contains("sesame"));

    daemon.kill().unwrap();
    fs::remove_file(daemon.path("key")).unwrap();
    daemon.run_without_file().unwrap();
    assert_says(&daemon.ok("status"), &["failed", "key\" does not exist"]);
}

#[test]
fn a_luks2_volume_opens_with_the_right_secret_alone_and_never_as_plain() {
    let mut daemon = with_files();
    let Some(cryptsetup) = rig::require(Cryptsetup::new(daemon.dir())) else { return };
    cryptsetup.format("disk.raw", 1 << 20, &format!("-d key {}", Cryptsetup::PBKDF2)).unwrap();
    let before = fs::read(daemon.path("disk.raw")).unwrap();
    write_secret(&daemon, "wrong", "sesame");
    write_secret(&daemon, "crlf", &format!("{KEY}\r\n"));
    daemon.run("").unwrap();
    let luks2 = |keys| format!("format = 'luks2'\n{keys}");
    for (keys, words) in [
        ("key_file = 'key'".into(), "set format = \"luks2\""),
        (luks2("key_file = 'wrong'"), "opens no keyslot; check"),
        (luks2("key_file = 'line'"), "give it as passphrase_file"),
        (luks2("passphrase_file = 'crlf'"), "CRLF"),
        (luks2("key_file = 'key'\nkey_slot = 3"), "no keyslot to try"),
        (luks2("key_file = 'key'\ncipher = 'aes-cbc-essiv:sha256'"), "says aes-xts-plain64"),
    ] {
        daemon.write("t.toml", topology(&keys));
        let complaint = daemon.refused("apply t.toml --force");
        assert_says(&complaint, &[words]);
        assert!(!complaint.contains("sesame"), "{complaint}");
    }
    assert!(fs::read(daemon.path("disk.raw")).unwrap() == before);

    daemon.write("t.toml", topology(&luks2("passphrase_file = 'line'")));
    daemon.ok("apply t.toml");
    let mut vm = daemon.attach("vdb.sock");
    vm.fill(1).unwrap();
    daemon.refused("set crypt secret --passphrase-file wrong --force");
    vm.check(1).unwrap();

    daemon.kill().unwrap();
    let mut image = fs::read(daemon.path("disk.raw")).unwrap();
    image[..4096].fill(0);
    daemon.write("disk.raw", image);
    daemon.run_without_file().unwrap();
    daemon.attach("vdb.sock").check(1).unwrap();
    assert_says(&daemon.ok("status"), &["one copy of the LUKS2 header is damaged"]);
}
