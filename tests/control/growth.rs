//! Files that grow under a running VM.

use std::fs::{self, File};

use crate::{FILE, Operator, assert_says, start};

fn sizes(daemon: &rig::Daemon) -> [u64; 2] {
    let on_disk = daemon.path("disk.raw").metadata().unwrap().len();
    [daemon.status()["bdev"]["image"]["size"].as_u64().unwrap(), on_disk].map(|size| size >> 20)
}

#[test]
fn a_larger_size_grows_the_file_and_keeps_the_vm() {
    let mut daemon = start(FILE);
    let mut vm = daemon.attach("vdb.sock");
    vm.fill(1).unwrap();
    daemon.ok("set file image --size 2M --dry-run");
    assert_eq!(sizes(&daemon), [1, 1]);
    assert_eq!(daemon.ok("set file image --size 2M"), "update bdev.image (size)\n");
    assert_says(&daemon.refused("set file image --size 1M"), &["holds 2MiB, not 1MiB"]);
    vm.check(1).unwrap();
    daemon.kill().unwrap();
    daemon.run_without_file().unwrap();
    assert_eq!(sizes(&daemon), [2, 2]);
}

#[test]
fn growth_from_outside_is_taken_up_by_a_bare_set_and_by_the_layers_above() {
    let daemon = start(
        &FILE
            .replace("bdev = \"image\"", "bdev = 'rest'")
            .replace("[blk", "[bdev.rest]\nkind = 'split'\nbase = 'image'\noffset = '512K'\n[blk"),
    );
    daemon.ok("set file image --unset size");
    let mut vm = daemon.attach("vdb.sock");
    vm.fill(1).unwrap();
    File::options().write(true).open(daemon.path("disk.raw")).unwrap().set_len(3 << 20).unwrap();
    assert_eq!(daemon.ok("set file image"), "update bdev.image (size)\n");
    assert_eq!(daemon.status()["bdev"]["rest"]["size"], 5 << 19);
    vm.check(1).unwrap();
}

#[test]
fn one_apply_can_grow_a_file_and_build_on_the_new_part() {
    let daemon = start("bdev.image = { kind = 'file', path = 'disk.raw', size = '1M' }");
    daemon.write(
        "more.toml",
        "bdev.image = { kind = 'file', path = 'disk.raw', size = '2M' }
         bdev.new = { kind = 'split', base = 'image', offset = '1M' }",
    );
    assert_eq!(daemon.ok("apply more.toml"), "update bdev.image (size)\ncreate bdev.new\n");
    assert_eq!(sizes(&daemon), [2, 2]);
}

#[test]
fn a_file_that_grew_in_a_failed_change_is_served_whole_after_a_restart() {
    let mut daemon = start(FILE);
    daemon.attach("vdb.sock").fill(1).unwrap();
    let (saved, aside) = (daemon.path("state/topology.json"), daemon.path("aside.json"));
    fs::rename(&saved, &aside).unwrap();
    fs::create_dir(&saved).unwrap();
    assert_says(&daemon.refused("set file image --size 2M"), &["cannot replace"]);
    fs::remove_dir(&saved).unwrap();
    fs::rename(&aside, &saved).unwrap();

    for restart in [rig::Daemon::run_without_file, rig::Daemon::restart] {
        daemon.kill().unwrap();
        restart(&mut daemon).unwrap();
        assert_eq!(sizes(&daemon), [2, 2]);
    }
    assert_says(&daemon.log(), &["bdev.image: its file has grown to 2MiB"]);
    assert_eq!(daemon.ok("set file image --size 2M"), "update bdev.image (size)\n");
}

#[test]
fn a_split_follows_its_base_only_while_it_has_no_size() {
    let daemon = start(
        "bdev.image = { kind = 'file', path = 'disk.raw', size = '1M' }
         bdev.first = { kind = 'split', base = 'image' }",
    );
    let size = |name: &str| daemon.status()["bdev"][name]["size"].as_u64().unwrap() >> 20;
    daemon.write(
        "more.toml",
        "bdev.image = { kind = 'file', path = 'disk.raw', size = '2M' }
         bdev.first = { kind = 'split', base = 'image', size = '1M' }
         bdev.second = { kind = 'split', base = 'image', offset = '1M', size = '1M' }",
    );
    assert_says(&daemon.ok("apply more.toml"), &["update bdev.first"]);
    assert_eq!(["first", "second"].map(size), [1, 1]);
    assert_says(&daemon.ok("set split second --unset size"), &["update bdev.second"]);
    daemon.ok("set file image --size 4M");
    assert_eq!(["first", "second"].map(size), [1, 3]);
}
