//! Only a command that names a resource destroys its data.

use std::fs;

use rig::remote::NbdClient;

use super::{export, file, get, put, volume};
use crate::{Operator, assert_says, start, stopped};

fn pool() -> String {
    file("f") + "pool.p = { base = 'f' }\n" + &volume("v")
}

fn ext4_image() -> Vec<u8> {
    let mut image = vec![0; 64 << 20];
    image[1080..1082].copy_from_slice(b"\x53\xef");
    image
}

#[test]
fn force_disconnects_a_vm_and_formats_nothing() {
    let daemon = start(&pool());
    put(&daemon, "v", 1);
    daemon.write("other.raw", ext4_image());
    daemon.write("typo.toml", pool().replace("f.raw", "other.raw"));
    daemon.ok("create file other --path other.raw");
    let _vm = NbdClient::connect(&daemon.path("v")).unwrap();
    let refusal = daemon.refused("set pool p --base other --force");
    assert_says(&refusal, &["ext4", "left untouched"]);
    daemon.ok("delete export v --force");
    assert_says(&daemon.refused("set pool p --base other --force"), &["ext4", "left untouched"]);
    daemon.ok("apply topology.toml");
    daemon.ok("delete file other");
    let refusal = refusal + &daemon.refused("apply typo.toml --force");
    assert!(!refusal.contains("erase") && !refusal.contains("force"), "{refusal}");
    assert!(fs::read(daemon.path("other.raw")).unwrap() == ext4_image());
    assert_eq!(get(&daemon, "v"), Some(vec![1]));
}

#[test]
fn erase_formats_only_what_it_names_and_a_dry_run_lists_that() {
    let daemon = start("version = 1");
    let pools = ["a", "b"].map(|it| file(it) + &format!("pool.p{it} = {{ base = '{it}' }}\n"));
    daemon.write("both.toml", pools.concat());
    daemon.write("a.raw", ext4_image());
    daemon.write("b.raw", ext4_image());

    let listed = daemon.warned("apply both.toml --erase pa --erase pool.pb --dry-run");
    assert_says(&listed, &["pool.pa", "pool.pb", "destroys", "a.raw", "b.raw", "ext4"]);
    assert_says(&daemon.refused("apply both.toml --erase pc"), &["\"pc\" names no bdev or pool"]);
    assert_says(&daemon.refused("apply both.toml --erase pa"), &["pool.pb", "ext4"]);
    for name in ["a.raw", "b.raw"] {
        assert!(fs::read(daemon.path(name)).unwrap() == ext4_image(), "{name}");
    }
    daemon.ok("apply both.toml --erase pa --erase pb");
    assert_eq!(daemon.status()["pool"]["pb"]["state"], "running");
}

#[test]
fn an_erased_pool_gets_blank_volumes() {
    let daemon = start(&pool());
    put(&daemon, "v", 1);
    daemon.write("other.raw", ext4_image());
    daemon.write("other.toml", pool().replace("f.raw", "other.raw"));
    daemon.ok("apply other.toml --force --erase p");
    assert_eq!(get(&daemon, "v"), Some(vec![0]));
}

#[test]
fn a_renamed_bdev_does_not_put_a_blank_volume_under_its_device() {
    let daemon = start(&pool());
    put(&daemon, "v", 1);
    let renamed = pool().replace("bdev.v", "bdev.w").replace("bdev = 'v'", "bdev = 'w'");
    daemon.write("renamed.toml", &renamed);
    assert_says(&daemon.refused("apply renamed.toml --prune --force"), &["bdev.w", "`volume`"]);
    daemon.write("renamed.toml", renamed.replace("pool = 'p'", "pool = 'p', volume = 'v'"));
    daemon.ok("apply renamed.toml --prune --force");
    assert_eq!(get(&daemon, "v"), Some(vec![1]));
}

#[test]
fn erase_leaves_a_pool_that_is_intact() {
    let mut daemon = start(&pool());
    put(&daemon, "v", 1);
    daemon.write(
        "direct.toml",
        pool().replace("size = '64M'", "block_size = 512, migratable = false"),
    );
    daemon.terminate().unwrap();
    daemon.restart().unwrap();
    daemon.ok("apply direct.toml --erase p --erase v --erase f");
    assert_eq!(get(&daemon, "v"), Some(vec![1]));
}

#[test]
fn a_file_drops_a_written_ram_disk_only_with_erase() {
    let ram = |size| format!("bdev.r = {{ kind = 'ram', size = '{size}' }}\n{}", export("r"));
    let daemon = start(&ram("2M"));
    put(&daemon, "r", 1);
    daemon.write("larger.toml", ram("4M"));
    daemon.write("other.toml", file("f"));
    for line in ["apply larger.toml --force", "apply other.toml --prune --force"] {
        assert_says(&daemon.refused(line), &["bdev.r", "would drop"]);
        assert_says(&daemon.warned(&format!("{line} --dry-run")), &["bdev.r", "would drop"]);
    }
    assert_eq!(get(&daemon, "r"), Some(vec![1]));
    daemon.ok("apply larger.toml --force --erase r");
    assert_eq!(get(&daemon, "r"), Some(vec![0]));
}

#[test]
fn a_known_file_that_is_absent_fails_alone_and_is_never_made_blank() {
    let (mut daemon, disks) = (stopped(), ["a", "b"].map(|it| file(it) + &export(it)).concat());
    daemon.run(&disks).unwrap();
    put(&daemon, "a", 1);
    daemon.kill().unwrap();
    fs::rename(daemon.path("a.raw"), daemon.path("away")).unwrap();
    daemon.restart().unwrap();
    assert_eq!((get(&daemon, "a"), get(&daemon, "b")), (None, Some(vec![0])));

    daemon.write("typo.toml", disks.replace("a.raw", "typo.raw"));
    daemon.write(
        "renamed.toml",
        disks.replace("bdev.a", "bdev.c").replace("bdev = 'a'", "bdev = 'c'"),
    );
    let lines = [
        "apply topology.toml --force",
        "set file a --size 128M --force",
        "apply typo.toml",
        "apply renamed.toml --prune",
    ];
    for line in lines {
        assert_says(&daemon.refused(line), &["does not exist"]);
    }
    assert!(!daemon.path("a.raw").exists() && !daemon.path("typo.raw").exists());
    fs::rename(daemon.path("away"), daemon.path("a.raw")).unwrap();
    daemon.ok("set file a");
    assert_eq!(get(&daemon, "a"), Some(vec![1]));

    daemon.terminate().unwrap();
    fs::remove_file(daemon.path("a.raw")).unwrap();
    daemon.restart().unwrap();
    daemon.ok("set file a --erase a");
    assert_eq!(get(&daemon, "a"), Some(vec![0]));
}
