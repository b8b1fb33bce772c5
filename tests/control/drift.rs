//! Files and sockets that change on the host behind the daemon's back.

use std::fs::{self, File};

use crate::{FILE, Operator, RAM, assert_says, start, stopped};

#[test]
fn a_known_file_that_was_emptied_is_made_anew_only_with_erase() {
    let mut daemon = start(FILE);
    daemon.terminate().unwrap();
    daemon.write("disk.raw", "");
    daemon.restart().unwrap();
    assert_eq!(daemon.status()["bdev"]["image"]["state"], "failed");
    assert_says(&daemon.refused("apply topology.toml"), &["bdev.image.path", "empty"]);
    assert_says(&daemon.warned("apply topology.toml --erase image"), &["made afresh", "disk.raw"]);
    daemon.attach("vdb.sock").verify(1, 10).unwrap();
}

#[test]
fn a_mistyped_path_creates_no_file() {
    let daemon = start(FILE);
    assert_says(&daemon.refused("set bdev image --path typo.raw"), &["does not exist"]);
    assert!(!daemon.path("typo.raw").exists());
    assert_eq!(daemon.warned("set bdev image --path new.raw --size 1M"), "");
}

#[test]
fn the_only_copy_of_a_file_is_closed_only_by_force_or_by_deleting_it() {
    for is_replaced in [false, true] {
        let daemon = start(FILE);
        daemon.attach("vdb.sock").fill(1).unwrap();
        daemon.await_connected("vdb", false);
        fs::remove_file(daemon.path("disk.raw")).unwrap();
        if is_replaced {
            daemon.write("disk.raw", vec![0; 1 << 20]);
        }
        let complaint = daemon.refused("set bdev image --block-size 4096 --size 1M");
        assert_says(&complaint, &[if is_replaced { "the only copy" } else { "does not exist" }]);
        daemon.attach("vdb.sock").check(1).unwrap();
        daemon.ok("delete blk vdb --force");
        assert_says(&daemon.warned("delete bdev image"), &["only copy"]);
    }
}

#[test]
fn a_bdev_follows_its_file_to_a_new_path_or_size() {
    let daemon = start(FILE);
    fs::rename(daemon.path("disk.raw"), daemon.path("moved.raw")).unwrap();
    assert_eq!(daemon.warned("set bdev image --path moved.raw"), "");
    let file = File::options().write(true).open(daemon.path("moved.raw")).unwrap();
    for (size, flags) in [(2 << 20, "--size 2M"), (3 << 20, "--unset size")] {
        file.set_len(size).unwrap();
        daemon.ok(&format!("set bdev image {flags}"));
        assert_eq!(daemon.status()["bdev"]["image"]["size"], size);
    }
}

#[test]
fn a_change_with_no_way_back_needs_force_and_tells_what_it_left_failed() {
    let mut daemon = stopped();
    daemon.write("disk.raw", vec![0; 1 << 20]);
    let reader = FILE.replace("size =", "read_only = true\nsize =");
    daemon.run(&reader).unwrap();
    let _other = start(&reader.replace("disk.raw", daemon.path("disk.raw").to_str().unwrap()));
    File::options().write(true).open(daemon.path("disk.raw")).unwrap().set_len(1 << 19).unwrap();

    let line = "set bdev image --read-only false --unset size";
    assert_says(&daemon.refused(line), &["could not be reopened", "--force"]);
    assert_eq!(daemon.status()["blk"]["vdb"]["state"], "running");
    assert_says(
        &daemon.refused(&format!("{line} --force")),
        &[
            "bdev.image.path: ",
            "in use",
            "blk.vdb: it was stopped for this change and is now failed",
        ],
    );
}

#[test]
fn a_removed_socket_is_reported_and_bound_again_but_not_at_a_vms_cost() {
    let daemon = start(RAM);
    let mut vm = daemon.attach("vda.sock");
    vm.fill(1).unwrap();
    fs::remove_file(daemon.path("vda.sock")).unwrap();
    assert_says(&daemon.warned("apply topology.toml"), &["has been removed", "--force"]);
    vm.check(1).unwrap();
    drop(vm);

    for line in ["set blk vda", "apply topology.toml"] {
        daemon.await_connected("vda", false);
        assert_says(&daemon.ok("status"), &["unreachable", "has been removed"]);
        assert_eq!(daemon.ok(line), "replace blk.vda\n");
        assert!(daemon.status()["blk"]["vda"]["error"].is_null());
        daemon.attach("vda.sock").check(1).unwrap();
        fs::remove_file(daemon.path("vda.sock")).unwrap();
    }
}
