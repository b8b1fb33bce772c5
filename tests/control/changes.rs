//! `apply`, `create`, `set` and `delete` on a running daemon.

use std::fs;

use serde_json::{Value, json};

use crate::{FILE, Operator, RAM, assert_says, start};

#[test]
fn a_dry_run_tells_what_apply_then_does_and_a_second_apply_does_nothing() {
    let daemon = start(RAM);
    daemon.write("next.toml", FILE);
    let foretold = daemon.ok("apply next.toml --prune --dry-run");
    assert!(!daemon.path("disk.raw").exists() && daemon.path("vda.sock").exists());

    let done = daemon.ok("apply next.toml --prune");
    assert_eq!(done, "delete blk.vda\ndelete bdev.ram\ncreate bdev.image\ncreate blk.vdb\n");
    assert_eq!(foretold.replace("would ", ""), done);
    assert!(!daemon.path("vda.sock").exists());
    daemon.attach("vdb.sock").verify(1, 50).unwrap();
    assert_eq!(daemon.ok("apply next.toml --prune"), "no changes\n");
}

#[test]
fn a_blank_file_prunes_nothing() {
    let daemon = start(RAM);
    for blank in ["\n", "# [bdev.ram]\n", "// nothing\n", "{}"] {
        daemon.write("blank.toml", blank);
        assert_says(&daemon.refused("apply blank.toml --prune"), &["is empty"]);
        assert_eq!(daemon.ok("apply blank.toml"), "no changes\n");
    }
}

#[test]
fn flags_make_the_same_specs_as_a_file() {
    let daemon = start("");
    daemon.ok("create ram ram --size 1m");
    daemon.ok("create bdev image --kind FILE --path disk.raw --size 1048576");
    daemon.ok("create blk vda --bdev ram --socket vda.sock --queues 2 --write-cache false");
    daemon.ok("create blk vdb --bdev image --socket vdb.sock --read-only");
    daemon.ok("set blk vda --unset queues --write-cache");
    daemon.ok("set blk vdb --read-only=false");
    daemon.write("same.toml", [RAM, FILE].concat());
    assert_eq!(daemon.ok("apply same.toml --prune"), "no changes\n");
    assert_says(&daemon.refused("create ram ram --size 1m"), &["bdev.ram: it already exists"]);
}

#[test]
fn config_prints_a_topology_that_changes_nothing_from_any_folder() {
    let daemon = start(&format!("poll = 'Adaptive'\n{RAM}{FILE}"));
    daemon.cli(["create", "null", "a \"b\", 'c'.é", "--size", "1.5G"]).unwrap();
    fs::create_dir(daemon.path("elsewhere")).unwrap();
    for command in ["config", "config --json"] {
        daemon.write("elsewhere/config", daemon.ok(command));
        daemon.ok("check elsewhere/config");
        assert_eq!(daemon.ok("apply elsewhere/config --prune"), "no changes\n");
    }
    assert!(!daemon.ok("config").contains("cores"), "the default cores were pinned");
}

#[test]
fn an_attached_vm_is_disconnected_only_by_force() {
    let daemon = start(FILE);
    let mut vm = daemon.attach("vdb.sock");
    vm.fill(1).unwrap();
    daemon.write("empty.toml", "version = 1");
    for line in [
        "delete blk vdb",
        "set blk vdb --serial other",
        "set bdev image --block-size 4096",
        "apply empty.toml --prune",
    ] {
        assert_says(&daemon.refused(line), &["blk.vdb", "attached VM", "--force"]);
        let dry_run = format!("{line} --dry-run");
        assert_says(&daemon.ok(&dry_run), &["would ", "blk.vdb"]);
        assert_says(&daemon.warned(&dry_run), &["warning: blk.vdb", "--force"]);
    }
    vm.check(1).unwrap();

    daemon.ok("set bdev image --block-size 4096 --force");
    let mut vm = daemon.attach("vdb.sock");
    assert_eq!(vm.block_size(), 4096);
    vm.check(1).unwrap();
}

#[test]
fn a_ram_disk_outlives_its_device_and_once_written_is_replaced_only_by_force() {
    let daemon = start(RAM);
    daemon.ok("set bdev ram --size 2M");
    daemon.attach("vda.sock").fill(1).unwrap();
    daemon.await_connected("vda", false);
    assert_says(&daemon.refused("set bdev ram --size 1M"), &["bdev.ram", "would drop", "written"]);

    daemon.ok("delete blk vda");
    daemon.ok("create blk again --bdev ram --socket again.sock");
    daemon.attach("again.sock").check(1).unwrap();
    daemon.ok("delete blk again --force");
    daemon.write("empty.toml", "version = 1");
    for line in ["apply empty.toml --prune --erase ram --dry-run", "delete bdev ram"] {
        assert_says(&daemon.warned(line), &["warning: bdev.ram: deleting it drops"]);
    }
}

#[test]
fn deleting_names_the_user_and_leaves_the_file_unlocked() {
    let daemon = start(FILE);
    daemon.attach("vdb.sock").fill(1).unwrap();
    assert_says(&daemon.refused("delete bdev image --force"), &["in use by blk.vdb"]);
    assert_says(&daemon.refused("delete blk vbd"), &["did you mean \"vdb\"?"]);
    daemon.ok("delete blk vdb --force");
    daemon.ok("delete bdev image");

    let other = start(&FILE.replace("disk.raw", daemon.path("disk.raw").to_str().unwrap()));
    other.attach("vdb.sock").check(1).unwrap();
}

#[test]
fn a_file_and_a_socket_pass_to_new_names_in_one_apply() {
    let daemon = start(FILE);
    daemon.attach("vdb.sock").fill(1).unwrap();
    daemon.await_connected("vdb", false);
    daemon.write("next.toml", FILE.replace("image", "renamed").replace("blk.vdb", "blk.other"));
    daemon.ok("apply next.toml --prune");
    daemon.attach("vdb.sock").check(1).unwrap();
}

#[test]
fn cores_and_polling_change_under_an_attached_vm() {
    let cpus = rig::cpu::allowed().unwrap();
    let daemon = start(RAM);
    assert_eq!(daemon.status()["cores"][0]["cpu"], *cpus.last().unwrap());
    let mut vm = daemon.attach("vda.sock");
    vm.fill(1).unwrap();

    let changed = daemon.ok(&format!("set daemon --cores {} --poll busy", cpus[0]));
    assert_eq!(changed, "update daemon (cores, poll)\n");
    vm.check(1).unwrap();
    let moved = || Ok((daemon.status()["blk"]["vda"]["queues"][0]["cpu"] == cpus[0]).then_some(()));
    rig::wait_until("the queue to move", rig::WAIT_TIMEOUT, moved).unwrap();
    assert_eq!(daemon.status()["poll"], "busy");
}

#[test]
fn a_core_outside_the_affinity_mask_may_be_named() {
    let cpus = rig::cpu::allowed().unwrap();
    let (first, last) = (cpus[0], cpus[cpus.len() - 1]);
    let mut daemon = crate::stopped();
    daemon.configure(move |command| rig::cpu::confine(command, first));
    daemon.run(RAM).unwrap();
    assert_eq!(daemon.status()["cores"][0]["cpu"], first);
    daemon.ok(&format!("set daemon --cores {last}"));
    assert_eq!(daemon.status()["cores"][0]["cpu"], last);
}

#[test]
fn status_and_stats_show_what_a_vm_did() {
    let daemon = start(RAM);
    let mut vm = daemon.attach("vda.sock");
    vm.fill(1).unwrap();
    let stats: Value = serde_json::from_str(&daemon.ok("stats --json")).unwrap();
    let vda = &stats["blk"]["vda"];
    assert_eq!([&vda["bytes_written"], &vda["reads"]], [&json!(vm.span()), &json!(0)]);
    assert_says(&daemon.ok("stats"), &["vda", "1.0MiB"]);
    assert_says(&daemon.ok("status"), &["vda", "connected", "1 split", "1MiB"]);
}

#[test]
fn spelling_out_a_default_disturbs_no_vm() {
    let daemon = start(
        &FILE
            .replace("bdev = \"image\"", "bdev = 'part'\n")
            .replace("[blk.vdb]", "[bdev.part]\nkind = 'split'\nbase = 'image'\n[blk.vdb]"),
    );
    let mut vm = daemon.attach("vdb.sock");
    vm.fill(1).unwrap();
    for (line, step) in [
        ("set blk vdb --serial vdb --queues 64", "blk.vdb (queues, serial)"),
        ("set bdev image --block-size 512", "bdev.image (block_size)"),
        ("set bdev image --unset size", "bdev.image (size)"),
        ("set bdev part --size 1M", "bdev.part (size)"),
    ] {
        assert_eq!(daemon.ok(line), format!("update {step}\n"));
    }
    assert_says(&daemon.ok("config"), &["serial = \"vdb\""]);
    vm.check(1).unwrap();
}

#[test]
fn a_kind_word_must_be_the_bdevs_own() {
    let daemon = start("bdev.r = { kind = 'ram', size = '1M' }");
    for line in ["delete null r", "set file r --size 2M"] {
        assert_says(&daemon.refused(line), &["its kind is ram, not"]);
    }
    assert_eq!(daemon.ok("set RAM r --kind null --size 2M"), "replace bdev.r (kind, size)\n");
    assert_eq!(daemon.ok("delete Null r"), "delete bdev.r\n");
}
